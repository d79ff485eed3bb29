"""Saving and loading a run: its files, overwriting, interrupted saves and damage."""

import hashlib
import json
import pickle
from pathlib import Path

import pytest
import safetensors.torch
import torch

import kgfast
from kgfast import InputError
from support.alignment import (
    FAST_SETTINGS,
    SYNTHETIC_GRAPH_PAIR,
    align_synthetic_graphs,
    get_trained_aligner,
    read_directory_files,
)

FILES = ["model.json", "names-1.json", "tensors-1.safetensors"]


@pytest.fixture
def run_directory(tmp_path):
    get_trained_aligner().save(tmp_path / "runs" / "a")
    return tmp_path / "runs" / "a"


def edit_manifest(run_directory, **changes):
    (run_directory / "model.json").write_text(
        json.dumps(json.loads((run_directory / "model.json").read_text()) | changes)
    )


def test_a_moved_run_gives_the_same_results_without_pickle(run_directory, tmp_path, monkeypatch):
    for module, name in ((pickle, "load"), (pickle, "loads"), (pickle, "Unpickler"), (torch, "load")):
        monkeypatch.delattr(module, name)
    loaded = kgfast.load(str(run_directory.rename(tmp_path / "moved")))
    original = get_trained_aligner()
    assert loaded.match(top=3) == original.match(top=3)
    assert loaded.evaluate(SYNTHETIC_GRAPH_PAIR.test) == original.evaluate(SYNTHETIC_GRAPH_PAIR.test)
    assert (loaded.recipe, loaded.seed, loaded.history) == (original.recipe, original.seed, original.history)


def test_saving_a_loaded_run_loses_nothing(run_directory, tmp_path):
    kgfast.load(run_directory).save(tmp_path / "copy")
    assert read_directory_files(tmp_path / "copy") == read_directory_files(run_directory)


def test_the_directory_has_the_documented_layout(run_directory):
    assert sorted(read_directory_files(run_directory)) == FILES
    manifest = json.loads((run_directory / "model.json").read_bytes())
    names = json.loads((run_directory / "names-1.json").read_bytes())
    tensors = safetensors.torch.load_file(run_directory / FILES[2])
    assert (manifest["format_version"], manifest["kind"], manifest["generation"]) == (3, "aligner", 1)
    assert manifest["sha256"]["tensors"] == hashlib.sha256((run_directory / FILES[2]).read_bytes()).hexdigest()
    for side, triples in (("left", SYNTHETIC_GRAPH_PAIR.left), ("right", SYNTHETIC_GRAPH_PAIR.right)):
        entities = names[f"{side}.entities"]
        relations = names[f"{side}.relations"]
        assert {(entities[h], relations[r], entities[t]) for h, r, t in tensors[f"{side}.triples"]} == set(triples)
        assert (len(tensors[f"{side}.vectors"]), tensors[f"{side}.vectors"].dtype) == (len(entities), torch.float32)
    pairs = {(names["left.entities"][left], names["right.entities"][right]) for left, right in tensors["pairs"]}
    assert pairs == set(SYNTHETIC_GRAPH_PAIR.known)
    assert any(name.startswith("encoder.") for name in tensors)


def test_the_files_have_the_default_permissions(run_directory):
    (run_directory / "other").touch()
    assert len({path.stat().st_mode for path in run_directory.iterdir()}) == 1


def test_a_private_run_stays_private_when_it_is_replaced(run_directory):
    for name in FILES:
        (run_directory / name).chmod(0o600)
    get_trained_aligner().save(run_directory, overwrite=True)
    assert {(run_directory / name).stat().st_mode & 0o777 for name in read_directory_files(run_directory)} == {0o600}


def test_names_are_saved_exactly(tmp_path):
    names = ["007", "7", "NA", "null", '"a"', "=1", "東\u2028京", "back\\slash"]
    triples = [("hub", "r", name) for name in names]
    kgfast.align(triples, triples, [("hub", "hub")], out=tmp_path, **FAST_SETTINGS)
    assert [match.left for match in kgfast.load(tmp_path).match()] == sorted(names)


def test_a_run_is_replaced_only_with_overwrite(run_directory):
    (run_directory / "notes.txt").write_text("user data")
    before = read_directory_files(run_directory)
    earlier = kgfast.load(run_directory)
    for attempt in (
        lambda: align_synthetic_graphs(out=run_directory),
        lambda: get_trained_aligner().save(run_directory),
    ):
        with pytest.raises(InputError, match=r"already holds a run.*overwrite"):
            attempt()
    assert read_directory_files(run_directory) == before

    replacement = align_synthetic_graphs(out=run_directory, overwrite=True)
    assert kgfast.load(run_directory).match() == replacement.match()
    assert sorted(read_directory_files(run_directory)) == [
        "model.json",
        "names-2.json",
        "notes.txt",
        "tensors-2.safetensors",
    ]
    assert earlier.match() == get_trained_aligner().match()


def test_another_programs_model_json_is_never_replaced(tmp_path):
    (tmp_path / "model.json").write_text('{"format_version": 1}')
    with pytest.raises(InputError, match="was not written by kgfast"):
        get_trained_aligner().save(tmp_path, overwrite=True)
    assert read_directory_files(tmp_path) == {"model.json": b'{"format_version": 1}'}


@pytest.mark.parametrize("stop_at", ["tensors-2.safetensors", "names-2.json", "model.json"])
def test_an_interrupted_save_leaves_the_old_run_intact(run_directory, monkeypatch, stop_at):
    replacement = align_synthetic_graphs()
    replace = Path.replace

    def replace_or_interrupt(staged, target):
        if target.name == stop_at:
            raise KeyboardInterrupt
        return replace(staged, target)

    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        patch.setattr(Path, "replace", replace_or_interrupt)
        replacement.save(run_directory, overwrite=True)
    assert kgfast.load(run_directory).match() == get_trained_aligner().match()

    replacement.save(run_directory, overwrite=True)
    assert kgfast.load(run_directory).match() == replacement.match()
    assert len(read_directory_files(run_directory)) == 3


@pytest.mark.parametrize("name", FILES)
def test_the_error_names_a_truncated_or_missing_file(run_directory, name):
    content = (run_directory / name).read_bytes()
    (run_directory / name).write_bytes(content[: len(content) // 2])
    with pytest.raises(InputError, match=f"{name} is damaged"):
        kgfast.load(run_directory)
    (run_directory / name).unlink()
    with pytest.raises(InputError, match=f"it has no {name}"):
        kgfast.load(run_directory)


def test_one_flipped_bit_is_detected(run_directory):
    content = bytearray((run_directory / FILES[2]).read_bytes())
    content[-100] ^= 1
    (run_directory / FILES[2]).write_bytes(content)
    with pytest.raises(InputError, match="is damaged"):
        kgfast.load(run_directory)


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"format_version": 4, "generation": None}, "has format version 4.*upgrade kgfast"),
        ({"kind": "oracle"}, "kind 'oracle'.*upgrade kgfast"),
        ({"kind": []}, "damaged: 'kind'"),
        ({"generation": "../1"}, "damaged: 'generation'"),
        ({"recipe": {"dim": -1}}, "damaged"),
        ({"recipe": None}, "damaged"),
    ],
)
def test_an_invalid_manifest_is_rejected(run_directory, changes, message):
    edit_manifest(run_directory, **changes)
    with pytest.raises(InputError, match=message):
        kgfast.load(run_directory)


def test_a_missing_directory_is_rejected(tmp_path):
    with pytest.raises(InputError, match="no such file or directory"):
        kgfast.load(tmp_path / "nothing")
