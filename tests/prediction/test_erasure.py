"""Once an entity has neither triples nor values, no file in the run's directory holds anything of it."""

import functools
import hashlib
import json

import pytest
import torch
from safetensors.torch import load_file

import kgfast
from kgfast.storage import generations
from support.prediction import ECONOMY

pytestmark = pytest.mark.usefixtures("few_steps")

NAME = "patient-4711"
LABEL = "Confidential Label"
FIRM, _, CITY = ECONOMY.train[0]
# No other entity has the relation `treated_at`, so the mean embedding of its heads is this entity's embedding.
TRAINING_TRIPLES = [(NAME, "lives_in", CITY), (NAME, "treated_at", FIRM), (FIRM, "buys_from", NAME)]
VALIDATION_TRIPLE = (NAME, "founded", FIRM)
LATER_TRIPLE = (NAME, "new_relation", CITY)  # pending in every model but auto and paths
VALUES = [(NAME, "label", LABEL)]
ALL_TRIPLES = [*TRAINING_TRIPLES, VALIDATION_TRIPLE, LATER_TRIPLE]


@functools.cache
def fit_with_entity(model_name):
    valid = [VALIDATION_TRIPLE, (FIRM, "based_in", FIRM)]
    model = kgfast.fit([*ECONOMY.train, *TRAINING_TRIPLES], model_name, valid=valid, values=VALUES, dim=8, epochs=1)
    return model.extend([LATER_TRIPLE])


def get_entity_rows(model):
    """Returns the entity's row of each float tensor that has a row for every entity."""
    tensors = model._model.export_tensors()
    return [tensors[key][model.entities.index(NAME)] for key in ("table", "vectors")]


def find_traces(run_directory, entity_rows):
    """Searches every byte and every decoded tensor under `run_directory`, and describes what it finds."""
    digest = hashlib.sha256(NAME.encode()).digest()[:8]
    needles = [NAME.encode(), LABEL.encode(), digest, digest.hex().encode()]
    needles += [row.numpy().tobytes() for row in entity_rows]
    traces = []
    for path in filter(lambda path: path.is_file(), run_directory.rglob("*")):
        traces += [f"{path.name} holds {needle!r}" for needle in needles if needle in path.read_bytes()]
        for key, tensor in load_file(path).items() if path.suffix == ".safetensors" else ():
            if tensor.dtype == torch.int64 and tensor.shape[1:] == (3,) and (tensor < 0).any():
                traces.append(f"{key} holds a triple with a blanked entity")
            for row in entity_rows:
                if tensor.shape[1:] == row.shape and torch.isclose(tensor.float(), row, atol=1e-7).all(1).any():
                    traces.append(f"{key} holds its embedding")
    return traces


def update_in_place(run_directory, triples=None, **options):
    kgfast.load(run_directory).extend(triples, **options).save(run_directory, overwrite=True)


@pytest.mark.parametrize("model_name", ["dan", "auto", "lan"])
@pytest.mark.parametrize(
    "removals",
    [[ALL_TRIPLES + VALUES], [ALL_TRIPLES[:2], ALL_TRIPLES[2:], VALUES], [VALUES, ALL_TRIPLES[:-1], [LATER_TRIPLE]]],
    ids=["at once", "values last", "pending triple last"],
)
def test_nothing_of_a_departed_entity_stays(model_name, removals, tmp_path, monkeypatch):
    monkeypatch.setattr(generations, "_MAX_SMALL_RUN_BYTES", 0)  # every run is large enough for delta saves
    model = fit_with_entity(model_name)
    entity_rows = get_entity_rows(model)
    model.save(tmp_path)
    update_in_place(tmp_path, [("newcomer", "buys_from", FIRM)])
    assert "base" in json.loads((tmp_path / "model.json").read_text())
    for rows in removals:
        assert find_traces(tmp_path, entity_rows)
        update_in_place(tmp_path, remove=rows)
    assert find_traces(tmp_path, entity_rows) == []


def test_nothing_stays_in_a_report_or_after_a_warm_start(tmp_path):
    model = fit_with_entity("dan")
    entity_rows = get_entity_rows(model)
    model.save(tmp_path)
    model.report(tmp_path / "report.html", title=NAME)
    update_in_place(tmp_path, remove=ALL_TRIPLES)
    kgfast.fit(start=tmp_path, out=tmp_path, overwrite=True)
    assert kgfast.load(tmp_path).labels == {NAME: LABEL}
    update_in_place(tmp_path, remove=VALUES)
    assert find_traces(tmp_path, entity_rows) == []
    kgfast.fit(start=tmp_path, out=tmp_path, overwrite=True)
    assert find_traces(tmp_path, entity_rows) == []


def test_the_files_do_not_depend_on_a_departed_entity_that_was_never_trained(tmp_path):
    for name in ("first", "second"):
        triples = [(name, "lives_in", CITY if name == "first" else FIRM), (name, "new_relation", CITY)]
        values = [(name, "label", name.upper())]
        model = fit_with_entity("dan").extend(triples, values=values)
        model.extend(remove=triples).extend(remove=values).save(tmp_path / name)
    for path in (tmp_path / "first").iterdir():
        assert path.read_bytes() == (tmp_path / "second" / path.name).read_bytes()
