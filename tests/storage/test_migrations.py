"""A run of an older format is converted to the current layout as it is loaded."""

import hashlib
import json
import shutil
from pathlib import Path

import torch
from safetensors.torch import load_file

import kgfast
from kgfast.storage import manifest, saved_run

FORMAT_1 = Path(__file__).parents[1] / "released" / "format-1"
FORMAT_2 = Path(__file__).parents[1] / "released" / "format-2"


def compute_digest(name):
    return hashlib.sha256(name.encode()).digest()[:8]


def list_tails(model, head, relation):
    return {row.tail for row in model.predict(head, relation, top=100, keep_known=True)}


def test_a_predictor_of_format_1_gets_the_current_layout():
    run = saved_run.read_run(FORMAT_1 / "dan-default")
    assert run.names["values"] == run.names["removed"] == []
    assert run.tensors["learned"] == len(run.tensors["triples"])
    assert len(run.tensors["thresholds.guess"]) == len(run.names["relations"])


def test_a_predictor_of_format_1_gives_the_same_results_after_it_is_saved_again(tmp_path):
    model = kgfast.load(FORMAT_1 / "dan-default").extend([("new", "r0", "e1")])
    model.save(tmp_path)
    loaded = kgfast.load(tmp_path)
    assert loaded.predict("new", "r1") == model.predict("new", "r1", raw=True)
    assert loaded.extend(refresh=True).embed().equal(model.extend(refresh=True).embed())


def test_a_released_removal_holds_after_loading_and_saving(tmp_path):
    loaded = kgfast.load(FORMAT_2 / "auto-removed")
    loaded.save(tmp_path)
    assert json.loads((tmp_path / "model.json").read_text())["format_version"] == 3
    for model in (loaded, kgfast.load(tmp_path)):
        assert list_tails(model, "e0", "r0") == set(model.entities) - {"e11"}
        assert model.extend([("e0", "r0", "e11")]).extension.restored == 1


def test_a_base_of_format_2_is_replaced_by_an_in_place_save(tmp_path):
    shutil.copytree(FORMAT_2 / "dan-changes", tmp_path, dirs_exist_ok=True)
    model = kgfast.load(tmp_path).extend([("new", "r0", "e1")])
    model.save(tmp_path, overwrite=True)
    (tensor_file,) = tmp_path.glob("*.safetensors")
    assert not any(key.startswith("removed.") for key in load_file(tensor_file))
    assert kgfast.load(tmp_path).embed().equal(model.embed())


def test_digests_are_resolved_by_the_names_that_the_run_still_has(tmp_path, monkeypatch, caplog):
    run = saved_run.read_run(FORMAT_2 / "lan-peers")
    names = run.names | {"waiting": ["pending", "r9", "e1"]}
    del names["removed"]
    triples = [("pending", "r0", "e0"), ("departed", "r0", "e0"), ("e0", "r9", "e1")]
    digests = bytearray(b"".join(compute_digest(name) for triple in triples for name in triple))
    tensors = run.tensors | {
        "removed.triples": torch.tensor([[-1, 0, 0], [-1, 0, 0], [0, -1, 1]]),
        "removed.digests": torch.frombuffer(digests, dtype=torch.int64).view(3, 3),
    }
    with monkeypatch.context() as patch:
        patch.setattr(manifest, "FORMAT_VERSION", 2)
        saved_run.write_run(saved_run.SavedRun(run.kind, run.details, names, tensors), tmp_path, overwrite=False)

    model = kgfast.load(tmp_path)
    assert "Removed triples with a name that has left this run: 1." in caplog.text
    assert model._metadata.removed_triples == [triples[0], triples[2]]
    assert "e0" not in list_tails(model.extend([("pending", "r1", "e1")]), "pending", "r0")
    model.save(tmp_path, overwrite=True)
    assert not any(compute_digest("departed") in path.read_bytes() for path in tmp_path.iterdir())
