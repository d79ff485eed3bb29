import json

import pytest

import kgfast
from kgfast.experiments.datasets import LANGUAGE_PAIRS, read_dbp15k
from support.alignment import SYNTHETIC_GRAPH_PAIR, write_dbp15k

SMALL_MODEL_FLAGS = "--dim 8 --epochs 2"


@pytest.fixture(autouse=True)
def data(tmp_path, monkeypatch):
    monkeypatch.delenv("KGFAST_DATA", raising=False)
    for language_pair in LANGUAGE_PAIRS:
        write_dbp15k(tmp_path / "data" / "DBP15K" / language_pair.replace("-", "_") / "mtranse" / "0_3")
    return tmp_path / "data"


def test_metrics_are_printed_with_the_published_results_of_table_1(command, data, tmp_path):
    stdout = command("reproduce dbp15k-ja-en --quick --epochs 2 --out run").out
    record = json.loads((tmp_path / "run" / "record.json").read_text())
    assert (record["recipe"], record["size"], record["settings"]["dim"]) == ("paper", "quick", 128)
    assert record["result"]["csls"] == kgfast.load("run").evaluate(read_dbp15k(data).test)
    values_by_heading = {line[:42].strip(): line[42:].split() for line in stdout.splitlines()}
    assert values_by_heading["published: decentRL"] == ["0.596", "0.819", "0.678"]
    assert values_by_heading["kgfast, csls"][0] == f"{record['result']['csls']['hits@1']:.3f}"


def test_open_world_entities_are_not_trained_and_are_evaluated_separately(command, data, tmp_path, monkeypatch):
    monkeypatch.setattr("kgfast.alignment.aligner.MIN_CALIBRATION_PAIRS", 30)
    stdout = command(f"reproduce open-dbp15k-zh-en --recipe default --bootstrap {SMALL_MODEL_FLAGS} --out run").out
    result = json.loads((tmp_path / "run" / "record.json").read_text())["result"]
    trained_entities = kgfast.load("run").entities
    unseen = [
        pair
        for pair in read_dbp15k(data).test
        if pair[0] not in trained_entities["left"] or pair[1] not in trained_entities["right"]
    ]
    assert result["csls"]["unseen"]["pairs"] == len(unseen) >= len(SYNTHETIC_GRAPH_PAIR.test) // 5
    assert result["csls"]["pairs"] == len(SYNTHETIC_GRAPH_PAIR.test)
    assert "Unseen" in stdout
    assert "Precision" in stdout


def test_test_pairs_do_not_leak_into_bootstrapping(command, data):
    command_line = f"reproduce dbp15k-zh-en --recipe default --bootstrap {SMALL_MODEL_FLAGS}"
    first_stdout = command(f"{command_line} --out first").out
    path = next(data.glob("*/zh_en/*/*/ref_pairs"))
    path.write_text("".join(path.read_text().splitlines(keepends=True)[::2]))
    assert command(f"{command_line} --out second").out != first_stdout
    assert kgfast.load("first").match() == kgfast.load("second").match()


def test_table_1_has_means_over_seeds_and_labels_the_quoted_rows(command):
    record = json.loads(command(f"reproduce alignment {SMALL_MODEL_FLAGS} --languages fr-en --seeds 2 --json").out)
    rows = dict(record["rows"])
    first_hits, second_hits = (run["result"]["csls"]["hits@1"] for run in record["runs"][-2:])
    assert len(rows) == 5
    assert rows["fr-en, AliNet (quoted)"]["hits@1"] == 0.552
    assert rows["fr-en, GAT"]["published"] == 0.442
    assert len({run["history"][-1]["loss"] for run in record["runs"]}) == 4
    assert rows["fr-en, decentRL"]["hits@1"] == (first_hits + second_hits) / 2
    assert rows["fr-en, decentRL"]["spread"] == abs(first_hits - second_hits)


@pytest.mark.parametrize(("study", "variant_count"), [("open-ablation", 5), ("structure", 6)])
def test_each_variant_trains_a_different_model(command, study, variant_count):
    record = json.loads(command(f"reproduce {study} {SMALL_MODEL_FLAGS} --languages zh-en --json").out)
    assert len(record["rows"]) == len({run["history"][-1]["loss"] for run in record["runs"]}) == variant_count
    assert ("unseen" in record["columns"]) == study.startswith("open")


def test_a_study_reuses_the_runs_of_another_study(command, tmp_path):
    flags = "--dim 8 --epochs 1 --out study --resume"
    assert command(f"reproduce layers {flags}").status == 0
    assert command(f"reproduce open-alignment --languages zh-en {flags}").err.count("nothing to resume") == 1
    for study, row_count in (("layers", 3 * 6), ("open-alignment", 4)):
        assert len(json.loads((tmp_path / "study" / f"{study}.json").read_text())["rows"]) == row_count
        assert (tmp_path / "study" / f"{study}.png").read_bytes().startswith(b"\x89PNG")


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ("alignment --data nowhere", "nowhere has no DBP15K"),
        ("alignment --languages de-en", "languages must be one of zh-en, ja-en, fr-en"),
        ("ablation --seeds 0", "seeds must be"),
        ("ablation --recipe default", "--recipe does not apply to ablation"),
        ("dbp15k-zh-en --model lan", "--model does not apply"),
        ("fb15k-237 --bootstrap", "--bootstrap does not apply"),
    ],
)
def test_the_error_names_the_invalid_flag(command, arguments, message):
    assert message in command(f"reproduce {arguments}").status
