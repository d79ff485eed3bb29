"""A large run is verified on first use. In these tests every run counts as large."""

import copy
import functools
import json
import pickle

import pytest
import safetensors.torch
import torch

import kgfast
from kgfast import InputError
from kgfast.storage import generations, integrity, saved_run
from support.alignment import SYNTHETIC_GRAPH_PAIR, get_trained_aligner, read_directory_files
from support.prediction import ECONOMY, fit_economy, generate_labelled_triples

TRIPLE = ECONOMY.test[0]
LABELLED = list(generate_labelled_triples(ECONOMY.test))
READING_CALLS = {
    "predictor": {
        "embed": lambda model, _: model.embed().tolist(),
        "suggest": lambda model, _: model.suggest("active_in", top=2),
        "audit": lambda model, _: model.audit(top=2),
        "similar": lambda model, _: model.similar(TRIPLE[0]),
        "predict": lambda model, _: model.predict(*TRIPLE[:2]),
        "explain": lambda model, _: model.explain(TRIPLE),
        "calibrate": lambda model, _: model.calibrate(LABELLED).classify([TRIPLE]),
        "classify": lambda model, _: model.classify([TRIPLE]),
        "evaluate": lambda model, _: model.evaluate([TRIPLE]),
        "report": lambda model, directory: model.report(directory / "page.html", overwrite=True),
    },
    "aligner": {
        "embed": lambda model, _: [model.embed(side=side).tolist() for side in ("left", "right")],
        "match": lambda model, _: model.match(explain=True),
        "explain": lambda model, _: model.explain(SYNTHETIC_GRAPH_PAIR.test[0]),
        "evaluate": lambda model, _: model.evaluate(SYNTHETIC_GRAPH_PAIR.test),
        "report": lambda model, directory: model.report(
            directory / "page.html", SYNTHETIC_GRAPH_PAIR.test, overwrite=True
        ),
    },
}
COPYING_CALLS = {
    "extend": lambda model, _: model.extend(refresh=True),
    "save": lambda model, directory: model.save(directory / "copy"),
    "pickle": lambda model, _: pickle.dumps(model),
    "deepcopy": lambda model, _: copy.deepcopy(model),
}


@functools.cache
def get_predictor():
    return fit_economy(epochs=1).extend(ECONOMY.new_triples)


@pytest.fixture(autouse=True)
def treat_every_run_as_large(monkeypatch):
    monkeypatch.setattr(generations, "_MAX_SMALL_RUN_BYTES", 0)
    monkeypatch.setattr(saved_run, "_MAX_SMALL_TENSOR_BYTES", 64)
    monkeypatch.setattr(integrity, "_BLOCK_BYTES", 4000)


def flip_bit(run_directory, key, byte_index=-1):
    path = run_directory / "tensors-1.safetensors"
    content = bytearray(path.read_bytes())
    data_offset = 8 + int.from_bytes(content[:8], "little")
    tensor_offsets = range(*json.loads(content[8:data_offset])[key]["data_offsets"])
    content[data_offset + tensor_offsets[byte_index]] ^= 0x40
    path.write_bytes(content)


def must_detect_damage(kind, method, key):
    if method in COPYING_CALLS or method == "similar":
        return True
    if method == "embed":
        return key.endswith("vectors")
    return not key.startswith("vectors" if kind == "predictor" else "encoder.")


@pytest.mark.parametrize("kind", READING_CALLS)
def test_no_result_or_copy_comes_from_a_damaged_tensor(kind, tmp_path):
    model = get_predictor().calibrate(LABELLED) if kind == "predictor" else get_trained_aligner()
    methods = {name for name in dir(model) if name[0] != "_" and callable(getattr(model, name))}
    assert methods <= {*READING_CALLS[kind], *COPYING_CALLS, "labelled"}  # which reads no tensor
    model.save(tmp_path)
    intact = kgfast.load(tmp_path)
    expected = {method: call(intact, tmp_path) for method, call in READING_CALLS[kind].items()}
    tensors = safetensors.torch.load_file(tmp_path / "tensors-1.safetensors")
    keys = [key for key, tensor in tensors.items() if tensor.numel()]
    keys.remove("spare")  # padding, which nothing reads
    for key in keys:
        flip_bit(tmp_path, key)
        load_once = functools.cache(lambda: kgfast.load(tmp_path))
        for method, call in (READING_CALLS[kind] | COPYING_CALLS).items():
            if must_detect_damage(kind, method, key):
                with pytest.raises(InputError, match=r"tensors-1\.safetensors is damaged"):
                    call(load_once(), tmp_path)
        flip_bit(tmp_path, key)
    assert not (tmp_path / "copy").exists()

    flip_bit(tmp_path, "vectors" if kind == "predictor" else "encoder.entities")
    for method in READING_CALLS[kind].keys() - {"embed", "similar"}:
        assert READING_CALLS[kind][method](kgfast.load(tmp_path), tmp_path) == expected[method]


@pytest.mark.parametrize("key", ["table", "vectors", "triples"])
def test_a_warm_start_detects_a_damaged_tensor(key, tmp_path):
    get_predictor().save(tmp_path)
    flip_bit(tmp_path, key)
    for start in (tmp_path, kgfast.load(tmp_path)):
        with pytest.raises(InputError, match="is damaged"):
            kgfast.fit(start=start, epochs=1)


def test_names_need_no_matrix_and_one_dimensional_tensors_are_verified_at_load(tmp_path):
    model = get_predictor()
    model.save(tmp_path)
    flip_bit(tmp_path, "table")
    loaded = kgfast.load(tmp_path)
    for attribute in ("entities", "relations", "labels", "mix"):
        assert getattr(loaded, attribute) == getattr(model, attribute)
    assert repr(loaded) == repr(model)
    flip_bit(tmp_path, "ring")
    with pytest.raises(InputError, match="is damaged"):
        kgfast.load(tmp_path)


def test_embed_verifies_only_the_blocks_of_its_rows(tmp_path):
    model = get_predictor()
    model.save(tmp_path)
    flip_bit(tmp_path, "table")
    flip_bit(tmp_path, "vectors", byte_index=4000)
    loaded = kgfast.load(tmp_path)
    boundary_row = 4000 // model.embed()[0].nbytes  # the first row with a byte in the damaged block
    assert torch.equal(loaded.embed(model.entities[:boundary_row]), model.embed()[:boundary_row])
    for call in (lambda: loaded.embed(model.entities[boundary_row]), lambda: kgfast.load(tmp_path, verify=True)):
        with pytest.raises(InputError, match="is damaged"):
            call()


def test_a_large_run_without_block_checksums_is_verified_at_load(tmp_path):
    get_predictor().save(tmp_path)
    manifest = json.loads((tmp_path / "model.json").read_bytes())
    without_blocks = {key: value for key, value in manifest.items() if key not in ("blocks", "checksum", "since")}
    (tmp_path / "model.json").write_text(json.dumps(without_blocks))
    kgfast.load(tmp_path).save(tmp_path / "again")
    assert json.loads(read_directory_files(tmp_path / "again")["model.json"]) == manifest
    flip_bit(tmp_path, "vectors")
    with pytest.raises(InputError, match="is damaged"):
        kgfast.load(tmp_path)


@pytest.mark.parametrize(
    ("name", "old", "new"),
    [
        ("model.json", b'"csls_neighbors": 10', b'"csls_neighbors": 11'),
        ("tensors-1.safetensors", b'"left.vectors":{"dtype":"F32"', b'"left.vectors":{"dtype":"I32"'),
        ("tensors-1.safetensors", b'"left.vectors"', b'"left.vectorz"'),
    ],
)
def test_damage_that_still_parses_is_detected(tmp_path, name, old, new):
    get_trained_aligner().save(tmp_path)
    (tmp_path / name).write_bytes((tmp_path / name).read_bytes().replace(old, new))
    with pytest.raises(InputError, match=f"{name} is damaged"):
        kgfast.load(tmp_path).match()


@pytest.mark.parametrize("error", [torch.OutOfMemoryError("CUDA out of memory"), RuntimeError("can't allocate memory")])
def test_running_out_of_memory_is_not_reported_as_damage(tmp_path, monkeypatch, error):
    def raise_error(*_):
        raise error

    get_predictor().save(tmp_path)
    monkeypatch.setattr("kgfast.prediction.embedding_model.move_to_device", raise_error)
    with pytest.raises(type(error), match="memory"):
        kgfast.load(tmp_path)
