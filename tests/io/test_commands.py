"""Whatever tool wrote a graph, every command that reads facts gives the same result."""

import dataclasses
import functools
import json
import unicodedata

import pytest

import kgfast
from kgfast.storage.saved_run import read_run, write_run
from support.alignment import SYNTHETIC_GRAPH_PAIR, get_trained_aligner, read_directory_files, write_rows

HEADER = ("head", "relation", "tail")
TOWNS = [f"Zürich_{index}" for index in range(150)]
GRAPH = [
    (TOWNS[index], relation, TOWNS[index - step])
    for index in range(150)
    for step, relation in enumerate(["a", "b", "c", "d"], 1)
]
FALSE = [(TOWNS[0], "a", town) for town in (*TOWNS[2:100], "Atlantis")]
TRAIN = "train --dim 4 --epochs 1 --out"


def add_labels(true, false):
    return [*((*row, "0") for row in false), *((*row, "1") for row in true)]


FILES = {
    "false rows": [(*HEADER, "label"), *add_labels(GRAPH, FALSE)],
    "false rows and no header": add_labels(GRAPH, FALSE),
    "stray spaces": [(f"{unicodedata.normalize('NFD', h)} ", f"\xa0{r}", f"\u200b{t}") for h, r, t in GRAPH],
    "SPARQL": [("?s", "?p", "?o"), *([f"<{name}>" for name in row] for row in GRAPH), ("<x>", "<a>", '"y"@en')],
}


@functools.cache
def fit_predictor():
    return kgfast.fit(GRAPH[:400], dim=4, epochs=1)


@pytest.mark.usefixtures("few_steps")
@pytest.mark.parametrize("variant", FILES)
def test_every_command_reads_the_same_facts(variant, command, tmp_path):
    fit_predictor().save(tmp_path / "run")
    write_rows(tmp_path / "test", [(TOWNS[0], "a", TOWNS[1])])

    def run_commands(name, rows):
        write_rows(tmp_path / "kg", rows)
        for line in (f"{TRAIN} {name}1 kg", f"extend run kg --out {name}2", f"split kg --out {name}3"):
            assert command(line).status == 0
        for run_number in "12":  # a literal is no fact, but is kept as a value
            path = tmp_path / f"{name}{run_number}" / "names-1.json"
            names = json.loads(path.read_bytes())
            assert names.pop("values") == (["x", "a@en", "y"] if rows is FILES["SPARQL"] else [])
            path.write_text(json.dumps(names))
        files = [read_directory_files(tmp_path / f"{name}{run_number}").items() for run_number in "123"]
        ranks = command("evaluate run test --known kg")
        assert ranks.status == 0
        return [{file: data for file, data in contents if file != "model.json"} for contents in files], ranks.out

    assert run_commands("odd", FILES[variant]) == run_commands("clean", GRAPH)


@pytest.mark.usefixtures("few_steps")
def test_false_validation_triples_are_not_ranked(tmp_path):
    train = [row for index, row in enumerate(GRAPH) if index % 21]
    valid = GRAPH[::21]
    path = write_rows(tmp_path / "valid", [(*HEADER, "label"), *add_labels(valid, FALSE[:-1])])
    actual, expected = (kgfast.fit(train, valid=source, dim=4, epochs=1).history[-1] for source in (path, valid))
    assert actual | {"seconds": 0} == expected | {"seconds": 0}


def test_extending_by_false_rows_adds_nothing():
    assert fit_predictor().extend(add_labels([], FALSE)).extension.triples == 0


def test_false_pairs_are_neither_known_nor_tested(tmp_path):
    def write_labelled_pairs(name, true):
        false = [
            (left, right)
            for (left, _), (_, right) in zip(SYNTHETIC_GRAPH_PAIR.test, SYNTHETIC_GRAPH_PAIR.test[1:], strict=False)
        ]
        return write_rows(tmp_path / name, [("left", "right", "label"), *add_labels(true, false)])

    kgfast.align(
        SYNTHETIC_GRAPH_PAIR.left,
        SYNTHETIC_GRAPH_PAIR.right,
        write_labelled_pairs("known", SYNTHETIC_GRAPH_PAIR.known),
        dim=4,
        epochs=1,
        out=tmp_path / "run",
    )
    assert len(read_run(tmp_path / "run").tensors["pairs"]) == len(SYNTHETIC_GRAPH_PAIR.known)
    assert get_trained_aligner().evaluate(
        write_labelled_pairs("test", SYNTHETIC_GRAPH_PAIR.test)
    ) == get_trained_aligner().evaluate(SYNTHETIC_GRAPH_PAIR.test)


def test_names_that_an_earlier_version_saved_as_typed_stay_reachable(tmp_path):
    unnormalized_names = dict(zip(TOWNS, [f"{TOWNS[4]} ", " lone", "Cafe\u0301", '"quoted"'], strict=False))
    fit_predictor().save(tmp_path / "run")
    run = read_run(tmp_path / "run")
    names = {
        key: [unnormalized_names.get(name, name) for name in saved_names] for key, saved_names in run.names.items()
    }
    write_run(dataclasses.replace(run, names=names), tmp_path / "old", overwrite=False)
    model = kgfast.load(tmp_path / "old")
    expected_names = {name: name for name in (*unnormalized_names.values(), TOWNS[4])} | {
        "lone": " lone",
        "Café": "Cafe\u0301",
    }
    queries = write_rows(tmp_path / "queries", [(name, "a", "?") for name in expected_names])
    assert [row.head for row in model.predict(queries=queries, top=1)] == list(expected_names.values())
    today = write_rows(tmp_path / "today", [(name, "a", "new") for name in expected_names])
    assert model.extend(today).extension.entities == ["new"]
