import json

import numpy as np
import pytest

import kgfast
from support.alignment import write_rows
from support.prediction import ECONOMY, fit_economy, generate_labelled_triples, is_same_model

FIRM, _, CITY = ECONOMY.test[0]
KNOWN = list(generate_labelled_triples(ECONOMY.test[:14]))
LABELLED = list(generate_labelled_triples(ECONOMY.test[14:]))


@pytest.fixture(autouse=True)
def graph_files_and_saved_predictors(command, tmp_path, predictor, live):
    for name, rows in {"train": ECONOMY.train, "today": ECONOMY.new_triples, "test": ECONOMY.test}.items():
        write_rows(tmp_path / f"{name}.tsv", rows)
    write_rows(tmp_path / "known.tsv", KNOWN)
    write_rows(tmp_path / "labelled.tsv", [*LABELLED, ("=1+1", "based_in", "x", "0")])
    predictor.save("run")
    live.save("live")


def test_train_saves_what_the_function_returns(command, tmp_path, few_steps):
    (tmp_path / "settings.toml").write_text("copy = false\n")
    result = command("train train.tsv --out b --dim 8 --epochs 2 --seed 3 --decoder DistMult --config settings.toml")
    assert result.status == 0 and "with validation MRR" in result.out and "valid MRR" in result.err
    assert is_same_model(kgfast.load("b"), fit_economy(model="auto", seed=3, decoder="distmult", copy=False))


def test_extend_reports_what_it_added_and_may_replace_its_own_run(command, tmp_path, live):
    write_rows(tmp_path / "today.tsv", [*ECONOMY.new_triples, ("a", "sells", "b"), ECONOMY.train[0]])
    added, _ = command("extend run today.tsv --out run --overwrite").out.splitlines()
    assert added == (
        f"Added 45 entities and {len(set(ECONOMY.new_triples))} triples; triples that were already there: 1; "
        "pending triples with an unknown relation: 1; unreachable entities: 2"
    )
    assert is_same_model(kgfast.load("run"), live)
    assert command("extend run --refresh --out fresh").status == 0
    assert is_same_model(kgfast.load("fresh"), live.extend(refresh=True))


def test_predict_prints_only_the_table_and_forwards_its_options(command, tmp_path, live):
    live.predict(head=FIRM, relation="based_in").save("expected.tsv")
    assert command("predict live --relation based_in --head", FIRM).out == (tmp_path / "expected.tsv").read_text()
    write_rows(tmp_path / "q.tsv", [("?", "based_in", CITY)])
    live.predict(tail=CITY, relation="based_in", top=3, keep_known=True, explain=True).save("expected.csv")
    assert command("predict live --queries q.tsv --top 3 --keep-known --explain --out actual.csv").out == ""
    assert (tmp_path / "actual.csv").read_bytes() == (tmp_path / "expected.csv").read_bytes()


def test_embed_opens_without_pickle_and_keeps_names_exact(command, tmp_path, predictor):
    names = ["007", "7", "NA", "null", 'a"b', "=1"]
    write_rows(tmp_path / "odd.tsv", [(name, "based_in", CITY) for name in names])
    assert command("extend run odd.tsv --out odd").status == command("embed odd --out v.npz").status == 0
    with np.load(tmp_path / "v.npz", allow_pickle=False) as arrays:
        assert arrays["names"].tolist() == [*predictor.entities, *sorted(names)]
        assert (arrays["vectors"] == kgfast.load("odd").embed().numpy()).all()


def test_evaluate_prints_the_baselines_for_every_group(command, live):
    result = live.evaluate(ECONOMY.test)
    assert json.loads(command("evaluate live test.tsv --json").out) == result
    printed = command("evaluate live test.tsv").out
    assert printed.count("  kgfast") == printed.count("  frequency") == printed.count("  one-hop rule") == 3
    assert f"{result['unseen_question']['mrr']:.3f}" in printed.partition("Unseen query entity")[2].splitlines()[1]


def test_classify_prints_a_row_per_triple_and_its_table_reads_back_as_labels(command, tmp_path, live):
    live.calibrate(KNOWN).classify("labelled.tsv").save("expected.tsv")
    assert command("classify live labelled.tsv --calibrate known.tsv").out == (tmp_path / "expected.tsv").read_text()
    assert json.loads(command("evaluate live expected.tsv --calibrate known.tsv --json").out)["accuracy"] == 1
    assert command("classify live labelled.tsv --calibrate known.tsv --out actual.csv").status == 0
    assert (tmp_path / "actual.csv").read_text().splitlines()[-1].startswith('"\'=1+1"')


def test_split_train_extend_classify_and_evaluate(command, few_steps):
    assert "rows in test.tsv" in command("split train.tsv --out parts --task classification --unseen 0.2 --seed 4").out
    options = "--task classification --model Neighbor-T --dim 8 --epochs 3"
    trained = command(f"train parts/train.tsv --valid parts/valid.tsv {options} --out checker")
    assert "with validation accuracy" in trained.out and "Epoch 2/3 (stage 2)" in trained.err
    assert command("extend checker parts/new.tsv --out more").status == 0
    result = kgfast.load("more").evaluate("parts/test.tsv")
    assert len(command("classify more parts/test.tsv").out.splitlines()) == result["triples"] + 1
    assert command("evaluate more parts/test.tsv").out.splitlines()[1].split()[1] == f"{result['accuracy']:.3f}"


@pytest.mark.parametrize(
    ("line", "message"),
    [
        ("train missing.tsv --out b", "missing.tsv: No such file"),
        ("train train.tsv --out run", "already holds a run"),
        ("train train.tsv --out run --model dan --resume", "dim was 8 and is now 128"),
        ("train train.tsv --out b --model gat", "model must be one of"),
        ("extend run today.tsv --out live", "already holds a run"),
        ("extend run --out b", "extend needs triples"),
        ("extend run --left today.tsv --out b", "--left does not apply to a run from `kgfast train`"),
        ("predict run --head nobody --relation based_in", "no entity 'nobody'"),
        ("predict run --relation based_in", "predict needs"),
        ("predict run --queries test.tsv", "test.tsv, line 1: a query has ?"),
        ("predict run --queries test.tsv --out test.tsv", "is also an input"),
        ("embed run --out v.tsv", "must end in .npz"),
        ("evaluate run test.tsv", "test.tsv, line 1: the model has no entity"),
        ("evaluate live test.tsv --decoder csls", "--decoder does not apply"),
        ("evaluate live test.tsv --candidates test", "candidates must be 'all' or 'trained'"),
        ("match run", "needs a run from `kgfast align`"),
        ("classify live labelled.tsv", "give it labelled triples with --calibrate"),
        ("classify live labelled.tsv --calibrate train.tsv", "train.tsv, line 1: there is no label"),
        ("classify live labelled.tsv --calibrate known.tsv --out known.tsv", "is also an input"),
        ("split kg.tsv --out .", "train.tsv exists"),
        ("split test.tsv --out . --overwrite", "is also an input"),
    ],
)
def test_bad_input_gives_a_one_line_error_and_changes_nothing(command, tmp_path, line, message):
    write_rows(tmp_path / "kg.tsv", ECONOMY.train)

    def read_all_files():
        return {path: path.is_file() and path.read_bytes() for path in tmp_path.rglob("*")}

    before = read_all_files()
    status = command(line).status
    assert status.startswith("Error: ") and message in status and "\n" not in status
    assert read_all_files() == before


def test_a_file_of_triples_can_be_given_instead_of_a_run(command, tmp_path):
    model = kgfast.from_triples(ECONOMY.train)
    firm = ECONOMY.train[0][0]
    model.predict(firm, "buys_from", explain=True).save("expected.tsv")
    printed = command("predict train.tsv --relation buys_from --explain --head", firm).out
    assert printed == (tmp_path / "expected.tsv").read_text() and "-buys_from->" in printed
    write_rows(tmp_path / "today.tsv", [*ECONOMY.new_triples, ("a", "sells", "b")])
    assert command("extend train.tsv today.tsv --out grown").out.startswith("Added 47 entities, 1 relations and")
    assert is_same_model(kgfast.load("grown"), model.extend("today.tsv"))
    write_rows(tmp_path / "whole.tsv", [*ECONOMY.train, *ECONOMY.new_triples])
    assert "counted rules" in command("evaluate whole.tsv test.tsv").out
    assert command("classify whole.tsv labelled.tsv --calibrate known.tsv").status == 0
    assert command("report whole.tsv test.tsv").status == 0
    assert "was not trained" in (tmp_path / "whole-report.html").read_text()


@pytest.mark.parametrize(
    ("line", "message"),
    [
        ("predict train.tsv --head a --relation b --out train.tsv --overwrite", "is also an input"),
        ("classify train.tsv known.tsv --out train.tsv --overwrite", "is also an input"),
        ("extend train.tsv today.tsv --out train.tsv --overwrite", "is a file"),
        ("embed train.tsv --out vectors.npz", "vectors need a run"),
        ("match train.tsv", "needs a run from `kgfast align`"),
        ("predict run/model.json --head a --relation b", "give its directory"),
        ("predict missing.tsv --head a --relation b", "no such file or directory"),
    ],
)
def test_invalid_uses_of_a_file_of_triples(command, tmp_path, line, message):
    before = (tmp_path / "train.tsv").read_bytes()
    assert message in command(line).status and (tmp_path / "train.tsv").read_bytes() == before
