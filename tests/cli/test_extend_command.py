"""`kgfast extend`: the guide's review recipe, its summary line, and in-place updates."""

from pathlib import Path

import pytest

import kgfast
from kgfast.train import loop
from support.alignment import write_rows
from support.prediction import ECONOMY
from support.resuming import interrupt_job

FIRM, _, CITY = HOME = ECONOMY.train[0]


@pytest.fixture(autouse=True)
def save_run(command, predictor):
    predictor.save("run")


def load_triples(run_directory):
    graph = kgfast.load(run_directory)._graph
    return set(graph.lookup_names(graph.triples))


def read_files(run_directory):
    return {path: path.read_bytes() for path in Path(run_directory).rglob("*") if path.is_file()}


def test_a_reviewed_audit_removes_exactly_the_wrong_triples(command):
    assert command("audit run --top 9 --out doubtful.tsv").status == 0
    header, *rows = (line.split("\t") for line in Path("doubtful.tsv").read_text().splitlines())
    expected = load_triples("run") - {tuple(row[:3]) for row in rows[::3]}

    def remove_reviewed(heading, verdicts):
        reviewed_rows = [(*row, verdicts[index % 3], "see the registry") for index, row in enumerate(rows)]
        write_rows(Path("doubtful.tsv"), [(*header, heading, "notes"), *reviewed_rows])
        return command(f"extend run --remove doubtful.tsv --out {heading}")

    for heading, verdicts in {"wrong": ("yes", "no", ""), "correct": "ny ", "label": "01 ", "remove": "x  "}.items():
        assert "and 3 triples\n" in remove_reviewed(heading, verdicts).out
        assert load_triples(heading) == expected
    assert "'x' in the column 'check'" in remove_reviewed("check", "x  ").status
    assert not Path("check").exists()


def test_the_summary_counts_values_and_restored_triples_separately(command):
    write_rows(Path("home.tsv"), [HOME])
    assert command("extend run --values home.tsv --out run --overwrite").status == 0
    output = command("extend run --remove home.tsv --out run --overwrite").out
    assert "removed 0 entities and 1 triples; values removed: 1\n" in output
    assert HOME not in load_triples("run")
    output = command("extend run home.tsv --out run --overwrite").out
    assert output.startswith("Added 0 entities and 1 triples; removed triples that were added back: 1\n")


@pytest.mark.usefixtures("few_steps")
def test_an_in_place_update_keeps_the_checkpoint_of_an_interrupted_warm_start(command, monkeypatch):
    monkeypatch.setattr(loop, "_MAX_CHECKPOINT_TIME_FRACTION", float("inf"))
    interrupt_job(kgfast.fit, "run", start="run", epochs=3, overwrite=True)
    files_before = read_files("run")
    write_rows(Path("new.tsv"), [("newcomer", "based_in", CITY)])
    assert "finish that job with --resume" in command("extend run new.tsv --out run --overwrite").status
    with pytest.raises(kgfast.InputError, match="checkpoint of an interrupted training job"):
        kgfast.load("run").extend(remove=[HOME]).save("run", overwrite=True)
    assert command("extend run new.tsv --out copy").status == 0
    assert read_files("run") == files_before

    assert "Resuming from epoch 2" in command("train --from run --epochs 3 --out run --resume").err
    assert command("extend run new.tsv --out run --overwrite").status == 0
