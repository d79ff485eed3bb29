import dataclasses
import functools
import json
import shutil

import pytest

import kgfast
from kgfast.experiments import load_catalogue
from kgfast.experiments.datasets import DATASETS, read_split
from support.alignment import collect_entity_names, write_rows
from support.prediction import ECONOMY, is_same_model

VALID = ECONOMY.train[::40]
TEST = ECONOMY.train[1::40]
TRAIN = [row for row in ECONOMY.train if row not in VALID + TEST]
SMALL_MODEL_FLAGS = "--dim 8 --epochs 1"

pytestmark = pytest.mark.usefixtures("few_steps")


@pytest.fixture
def data(tmp_path, monkeypatch):
    monkeypatch.delenv("KGFAST_DATA", raising=False)
    directory = tmp_path / "data" / "FB15K-237"
    directory.mkdir(parents=True)
    for name, rows in {"train": TRAIN, "valid": VALID, "test": TEST}.items():
        write_rows(directory / f"{name}.txt", rows)
    return directory.parent


def test_metrics_are_printed_with_published_results_and_settings_are_recorded(command, data, tmp_path):
    stdout = command("reproduce fb15k-237 --quick --epochs 1 --decoder transe --out run").out
    record = json.loads((tmp_path / "run" / "record.json").read_text())
    assert (record["recipe"], record["size"], record["changed"]) == ("paper", "quick", {"epochs": 1})
    assert record["settings"].items() > {("dim", 128), ("dropout", 0.32), ("negatives", 8192), ("log_uniform", True)}
    assert record["result"] == kgfast.load("run").evaluate(TEST)
    values_by_heading = {line[:42].strip(): line[42:].split() for line in stdout.splitlines()[:9]}
    assert values_by_heading["published: decentRL + transe"] == ["0.334", "0.241", "0.362", "0.521", "159.0"]
    assert values_by_heading["kgfast"][0] == f"{record['result']['mrr']:.3f}"
    assert "quick size" in stdout


def test_an_archive_gives_the_same_result_as_a_directory(command, data):
    expected = json.loads(command(f"reproduce fb15k-237 {SMALL_MODEL_FLAGS} --json").out)
    archive = shutil.make_archive(data / "fb15k-237", "gztar", data / "FB15K-237")
    shutil.rmtree(data / "FB15K-237")
    assert json.loads(command(f"reproduce fb15k-237 {SMALL_MODEL_FLAGS} --json").out)["result"] == expected["result"]
    with (data / archive).open("r+b") as file:
        file.truncate(2000)
    assert "is truncated or not a tar archive" in command("reproduce fb15k-237").status


def test_the_open_split_trains_on_no_unseen_entity(command, data):
    assert "FB15k-237-open-entities.txt is missing" in command("reproduce open-fb15k-237").status
    unseen = sorted({head for head, _, _ in TEST[:10]})
    write_rows(data / "FB15k-237-open-entities.txt", zip(unseen))
    result = json.loads(command(f"reproduce open-fb15k-237 --recipe default {SMALL_MODEL_FLAGS} --out run --json").out)[
        "result"
    ]
    assert not set(unseen) & set(kgfast.load("run").entities)
    assert result["unseen_question"]["queries"] >= 10
    assert result["candidates"] == len(collect_entity_names(TRAIN))


def get_data_path(experiment, role, data):
    return data / experiment.data / DATASETS[experiment.data].files[role].format(subset=experiment.subset)


@functools.cache
def make_small_split(task, seed):
    return kgfast.split(ECONOMY.train[::2], task=task, seed=seed)._asdict()


@pytest.fixture
def ookb_datasets(data, monkeypatch):
    """Writes small substitutes for the OOKB data sets, and limits the WN11 studies to their last two experiments."""
    for name in ("wn11", "unseen-share"):
        study = load_catalogue()[name]
        monkeypatch.setitem(load_catalogue(), name, dataclasses.replace(study, experiments=study.experiments[-2:]))
    for seed, experiment in enumerate(
        [*load_catalogue()["wn11"].experiments, *load_catalogue()["fb15k-ookb"].experiments]
    ):
        for role, rows in make_small_split(experiment.task, seed).items():
            path = get_data_path(experiment, role, data)
            path.parent.mkdir(parents=True, exist_ok=True)
            write_rows(path, ([*map(str, row)] for row in rows))


@pytest.mark.parametrize("name", ["wn11-both-5000", "fb15k-ookb-tail-10"])
def test_auxiliary_and_test_triples_do_not_leak_into_training(command, data, ookb_datasets, name):
    """Changing those two files does not change the trained model, including its rules."""
    first = command(f"reproduce {name} --dim 8 --epochs 3 --out first")
    assert "published: Neighbor-T" in first.out
    assert "Recipe paper at the full size" in first.out
    for role in ("new", "test"):
        path = get_data_path(load_catalogue()[name], role, data)
        path.write_text("".join(path.read_text().splitlines(keepends=True)[::2]))
    assert command(f"reproduce {name} --dim 8 --epochs 3 --out second").out != first.out
    assert is_same_model(kgfast.load("first"), kgfast.load("second"))


def test_a_study_can_be_limited_to_one_model(command, ookb_datasets):
    record = json.loads(command(f"reproduce fb15k-ookb --model mean {SMALL_MODEL_FLAGS} --json").out)
    assert [(heading, row["published"]) for heading, row in record["rows"]] == [
        ("fb15k-ookb-head-10, mean", 0.31),
        ("fb15k-ookb-tail-10, mean", 0.25),
    ]
    assert record["rows"][1][1]["mrr"] == record["runs"][1]["result"]["mrr"]


def test_the_gain_study_reuses_the_runs_of_the_wn11_study(command, ookb_datasets, tmp_path):
    assert len(command(f"reproduce wn11 --model lan {SMALL_MODEL_FLAGS} --out study").out.splitlines()) == 2 + 2
    assert (
        command(f"reproduce unseen-share {SMALL_MODEL_FLAGS} --out study --resume").err.count("nothing to resume") == 2
    )
    record = json.loads((tmp_path / "study" / "unseen-share.json").read_text())
    name, row = record["rows"][-1]
    lan_accuracy, neighbor_t_accuracy = (run["result"]["accuracy"] for run in record["runs"][-2:])
    assert name == "wn11-both-5000"
    assert row["gain"] == neighbor_t_accuracy / lan_accuracy - 1
    assert row["published"] == 0.751 / 0.691 - 1
    split = make_small_split("classification", 1)
    trained_entities = collect_entity_names(split["train"])
    new_entities = collect_entity_names(split["new"])
    assert row["unseen"] == len(new_entities - trained_entities) / len(new_entities | trained_entities)
    assert (tmp_path / "study" / "unseen-share.png").read_bytes().startswith(b"\x89PNG")


def test_the_dropout_study_writes_its_rows_and_plot(command, ookb_datasets, tmp_path, monkeypatch):
    study = load_catalogue()["dropout"]
    first_and_last_variants = dict(list(study.variants.items())[::4])
    monkeypatch.setitem(load_catalogue(), "dropout", dataclasses.replace(study, variants=first_and_last_variants))
    assert command("reproduce dropout --dim 8 --epochs 3 --out study").status == 0
    rows = [row for _, row in json.loads((tmp_path / "study" / "dropout.json").read_text())["rows"]]
    assert [row["dropout"] for row in rows] == [0, 0.8]
    assert rows[0]["mrr"] != rows[1]["mrr"]
    assert all(0 <= row["masked"] <= 1 for row in rows)
    assert (tmp_path / "study" / "dropout.png").exists()


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ("table-9", "there is no experiment 'table-9'; the experiments are dbp15k-zh-en"),
        (
            "fb15k",
            "data has no FB15k; expected a directory or a tar archive with train.txt, valid.txt, test.txt. "
            "Download it from http",
        ),
        ("wn18rr --data nowhere", "nowhere has no WN18RR"),
        ("fb15k-237", "FB15K-237 has no valid.txt. Download it from http"),
        ("fb15k-ookb-head-10 --model dan --recipe paper", "recipe must be 'default'"),
        ("wn11", "data has no WN11-OOKB"),
        ("dropout --model lan", "--model does not apply"),
    ],
)
def test_the_error_names_the_missing_input(command, data, arguments, message):
    (data / "FB15K-237" / "valid.txt").unlink()
    assert message in command(f"reproduce {arguments}").status


@pytest.mark.slow
@pytest.mark.parametrize(
    ("name", "train_count", "test_count"),
    [
        ("open-fb15k-237", 170_463, 20_466),
        ("wn18", 141_442, 5000),
        ("fb15k-ookb-head-10", 108_854, 2731),
        ("wn11-both-5000", 57_601, 4196),
    ],
)
def test_the_public_splits_have_their_published_sizes(real_data, name, train_count, test_count):
    experiment = load_catalogue()[name]
    split = read_split(DATASETS[experiment.data], real_data, experiment.subset, experiment.is_open)
    assert (len(split.train), len(split.test)) == (train_count, test_count)
