"""A large run that is saved in place writes only a delta. In these tests every run counts as large."""

import functools
import json

import pytest
import torch

import kgfast
from kgfast import InputError
from kgfast.storage import copy_on_write, delta, generations, saved_run
from support.alignment import SYNTHETIC_GRAPH_PAIR, get_trained_aligner, read_directory_files
from support.prediction import ECONOMY, fit_economy

CITY = ECONOMY.train[0][2]
BASE_FILES = ["names-1.json", "tensors-1.safetensors"]


@functools.cache
def get_predictor():
    return fit_economy(epochs=1, dim=32).extend([("early", "based_in", CITY)], values=[("early", "label", "Early")])


@pytest.fixture
def run_directory(tmp_path, monkeypatch):
    monkeypatch.setattr(generations, "_MAX_SMALL_RUN_BYTES", 0)
    get_predictor().save(tmp_path / "run")
    return tmp_path / "run"


def update_in_place(run_directory, *triples, **options):
    model = kgfast.load(run_directory).extend(triples or None, **options)
    model.save(run_directory, overwrite=True)
    return model


def list_data_files(run_directory):
    return sorted(read_directory_files(run_directory).keys() - {"model.json"})


def is_run_equal_to_model(run_directory, model, tmp_path):
    """Compares the bytes of a full save of each."""
    kgfast.load(run_directory, verify=True).save(tmp_path / "loaded", overwrite=True)
    model.save(tmp_path / "in_memory", overwrite=True)
    return read_directory_files(tmp_path / "loaded") == read_directory_files(tmp_path / "in_memory")


def test_each_update_replaces_only_a_small_delta(run_directory, tmp_path):
    before = read_directory_files(run_directory)
    update_in_place(run_directory, ("a", "based_in", CITY), values=[("a", "label", "A")])
    model = update_in_place(run_directory, ("b", "buys_from", "a"), ("early", "buys_from", ECONOMY.train[0][0]))
    after = read_directory_files(run_directory)
    assert list_data_files(run_directory) == sorted([*BASE_FILES, "names-3.json", "tensors-3.safetensors"])
    assert all(after[name] == before[name] for name in BASE_FILES)
    assert json.loads(after["names-3.json"])["entities"] == ["a", "b"]
    assert len(after["tensors-3.safetensors"]) < len(before["tensors-1.safetensors"]) / 10
    assert not torch.equal(model.embed("early"), get_predictor().embed("early"))
    assert torch.equal(kgfast.load(run_directory).embed(["b"]), model.embed(["b"])) and is_run_equal_to_model(
        run_directory, model, tmp_path
    )


@pytest.mark.parametrize(
    "options",
    [
        {"remove": [ECONOMY.train[0]]},
        {"remove": [ECONOMY.train[0]], "triples": [("b", "based_in", CITY), ("c", "based_in", CITY)]},
        {"values": [("early", "label", "Renamed")]},
        {"triples": ECONOMY.new_triples},
    ],
    ids=["removed", "replaced", "relabelled", "many"],
)
def test_a_removal_or_a_large_update_replaces_the_base(run_directory, tmp_path, options):
    update_in_place(run_directory, ("a", "based_in", CITY))
    model = kgfast.load(run_directory).extend(**options)
    model.save(run_directory, overwrite=True)
    assert list_data_files(run_directory) == ["names-3.json", "tensors-3.safetensors"] and is_run_equal_to_model(
        run_directory, model, tmp_path
    )


def test_models_derived_from_one_mapped_run_do_not_modify_each_other(run_directory, monkeypatch):
    monkeypatch.setattr(saved_run, "_MAX_SMALL_TENSOR_BYTES", 0)
    updates = [("a", "based_in", CITY)], [("b", "buys_from", "early"), ("early", "buys_from", ECONOMY.train[0][0])]
    loaded = kgfast.load(run_directory)
    before = read_directory_files(run_directory)
    models = [loaded, *map(loaded.extend, updates)]
    assert read_directory_files(run_directory) == before
    get_trained_aligner().save(run_directory, overwrite=True)  # which deletes their file
    models += [models[2].extend(updates[0]), models[2].extend(refresh=True)]
    expected_models = [get_predictor(), *map(get_predictor().extend, updates)]
    expected_models += [expected_models[2].extend(updates[0]), expected_models[2].extend(refresh=True)]
    for model, expected in zip(models, expected_models, strict=True):
        torch.testing.assert_close(model._model.export_tensors(), expected._model.export_tensors())
        assert model._graph.triples.equal(expected._graph.triples)
        for tensor in (model._model.table, model._model.vectors, model._graph.triples):
            assert tensor in copy_on_write._region_by_tensor


def test_an_unrelated_model_replaces_the_base_and_the_delta(run_directory):
    update_in_place(run_directory, ("a", "based_in", CITY))
    get_trained_aligner().save(run_directory, overwrite=True)
    assert list_data_files(run_directory) == ["names-3.json", "tensors-3.safetensors"]


def test_an_aligner_is_restored_exactly_from_a_delta(run_directory, tmp_path, monkeypatch):
    monkeypatch.setattr(delta, "_MAX_DELTA_FRACTION", 9)
    get_trained_aligner().save(run_directory, overwrite=True)
    model = kgfast.load(run_directory).extend(left=[("new", *SYNTHETIC_GRAPH_PAIR.left[0][1:])])
    model.save(run_directory, overwrite=True)
    assert is_run_equal_to_model(run_directory, model, tmp_path)


@pytest.mark.parametrize("name", [*BASE_FILES, "names-2.json", "tensors-2.safetensors"])
def test_the_error_names_the_damaged_or_missing_file(run_directory, name):
    update_in_place(run_directory, ("a", "based_in", CITY))
    content = bytearray((run_directory / name).read_bytes())
    content[len(content) * 2 // 3] ^= 1
    (run_directory / name).write_bytes(content)
    with pytest.raises(InputError, match=f"{name} is damaged"):
        kgfast.load(run_directory, verify=True)
    (run_directory / name).unlink()
    with pytest.raises(InputError, match=f"it has no {name}"):
        kgfast.load(run_directory)


def test_saving_an_intact_model_replaces_a_damaged_base(run_directory, tmp_path):
    content = bytearray((run_directory / BASE_FILES[1]).read_bytes())
    content[len(content) * 2 // 3] ^= 1
    (run_directory / BASE_FILES[1]).write_bytes(content)
    get_predictor().save(run_directory, overwrite=True)
    assert list_data_files(run_directory) == ["names-2.json", "tensors-2.safetensors"] and is_run_equal_to_model(
        run_directory, get_predictor(), tmp_path
    )
