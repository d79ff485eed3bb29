"""The commands, run inside the test process."""

import json
import re
import tomllib
from functools import partial
from pathlib import Path

import numpy as np
import pytest
from packaging.requirements import Requirement

import kgfast
from support.alignment import (
    SYNTHETIC_GRAPH_PAIR,
    align_synthetic_graphs,
    get_trained_aligner,
    read_directory_files,
    write_rows,
)
from support.prediction import ECONOMY

ALIGN = "align left.tsv right.tsv --pairs known.tsv --dim 8 --epochs 2"


@pytest.fixture(autouse=True)
def graph_files_and_saved_aligner(command, tmp_path):
    for name in ("left", "right", "known", "test"):
        write_rows(tmp_path / f"{name}.tsv", getattr(SYNTHETIC_GRAPH_PAIR, name))
    get_trained_aligner().save("run")


def test_align_saves_what_the_function_returns(command, tmp_path):
    (tmp_path / "settings.toml").write_text("batch_size = 16\nepochs = 50\n")
    result = command(f"{ALIGN} --seed 3 --config settings.toml --recipe default --device cpu --out runs/b")
    assert result.status == 0
    assert "runs/b" in result.out
    assert [line.split(",")[0] for line in result.err.splitlines()] == ["Epoch 1/2", "Epoch 2/2"]
    assert kgfast.load("runs/b").match() == align_synthetic_graphs(seed=3, batch_size=16).match()


def test_align_replaces_a_run_only_with_overwrite(command):
    rejected = command(f"{ALIGN} --out run")
    assert "--overwrite" in rejected.status and "Epoch" not in rejected.err
    assert command(f"{ALIGN} --out run --overwrite").status == 0
    assert kgfast.load("run").recipe.dim == 8


def test_match_prints_only_the_table(command, tmp_path):
    get_trained_aligner().match().save("expected.tsv")
    assert command("match run").out == (tmp_path / "expected.tsv").read_text()


@pytest.mark.parametrize("suffix", ["tsv", "parquet"])
def test_match_forwards_its_options(command, tmp_path, suffix):
    lefts, rights = zip(*SYNTHETIC_GRAPH_PAIR.test[:20], strict=True)
    write_rows(tmp_path / "l.txt", zip(lefts))
    write_rows(tmp_path / "r.txt", zip(rights))
    expected = get_trained_aligner().match(lefts, rights, decoder="sinkhorn", top=3, raw=True, min_score=1e-6)
    expected.save(f"expected.{suffix}")
    result = command(
        f"match run --left l.txt --right r.txt --decoder sinkhorn --top 3 --raw --min-score 1e-6 --out m.{suffix}"
    )
    assert (result.status, result.out, result.err) == (0, "", f"Wrote {len(expected)} matches to m.{suffix}\n")
    assert (tmp_path / f"m.{suffix}").read_bytes() == (tmp_path / f"expected.{suffix}").read_bytes()


def test_evaluate_as_json(command):
    result = command("evaluate run test.tsv --json --decoder nearest --candidates unpaired")
    assert json.loads(result.out) == get_trained_aligner().evaluate(
        SYNTHETIC_GRAPH_PAIR.test, decoder="nearest", candidates="unpaired"
    )


def test_evaluate_names_the_decoder_and_the_misses(command, tmp_path):
    pairs = [*SYNTHETIC_GRAPH_PAIR.test, ("nobody", "nothing")]
    write_rows(tmp_path / "test.tsv", pairs)
    out = command("evaluate run test.tsv").out
    assert "decoder csls" in out and "1 of the pairs name an unknown entity" in out
    assert f"Hits@1  {get_trained_aligner().evaluate(pairs)['hits@1']:.3f}" in out


def test_info(command):
    backend = kgfast.backend_info()
    out = command("info").out
    assert backend["cpu_isa"] in out and (backend["cuda_reason"] or backend["cuda_device"]) in out
    assert json.loads(command("info --json").out) == {"version": kgfast.__version__, **backend}


def test_demo_shows_prediction_and_alignment_with_baselines_and_writes_nothing(command, tmp_path, monkeypatch):
    monkeypatch.setattr("kgfast.cli.demo.generate_graph_pair", lambda seed: SYNTHETIC_GRAPH_PAIR)
    monkeypatch.setattr("kgfast.cli.demo.generate_economy", lambda seed: ECONOMY)
    for function_name, epochs in (("fit", 3), ("align", 15)):
        monkeypatch.setattr(kgfast, function_name, partial(getattr(kgfast, function_name), epochs=epochs))
    before = set(tmp_path.iterdir())
    prediction, alignment = command("demo").out.split("8. Align")
    assert all(step in prediction for step in ("1. Train", "2. Add", "3. Predict", "4. Explain", "7. Remove"))
    prediction, suggestions, audit = re.split(r"5\. Suggest|6\. Audit", prediction)
    assert "(true)" in suggestions and audit.count(" ".join(ECONOMY.train[0][::-1])) == 2
    model_mrr, one_hop_mrr, frequency_mrr = map(float, re.findall(r"\d\.\d\d", prediction.partition("Over all")[2]))
    assert model_mrr > one_hop_mrr > frequency_mrr
    accuracy, random_accuracy = (float(word.rstrip("%.")) for word in alignment.split() if "%" in word)
    assert random_accuracy == pytest.approx(100 / len(SYNTHETIC_GRAPH_PAIR.test), abs=0.01) and accuracy > 50
    assert "  correct" in alignment
    assert set(tmp_path.iterdir()) == before


def test_extend_and_embed_an_aligner(command, tmp_path):
    write_rows(tmp_path / "today.tsv", [("007", *SYNTHETIC_GRAPH_PAIR.left[0][1:])])
    assert command("extend run --left today.tsv --out run2").out.startswith(
        "left: Added 1 entities and 1 triples\nSaved"
    )
    assert "\n007\t" in command("match run2").out
    assert command("embed run2 --out vectors.npz").status == 0
    with np.load(tmp_path / "vectors.npz") as arrays:
        (index,) = np.flatnonzero(arrays["names"] == "007")
        assert arrays["sides"][[index, -1]].tolist() == ["left", "right"]
        assert (arrays["vectors"][index] == kgfast.load("run2").embed("007").numpy()).all()


@pytest.mark.parametrize(
    ("line", "message"),
    [
        ("align missing.tsv right.tsv --pairs known.tsv --out b", "missing.tsv: No such file"),
        ("align run right.tsv --pairs known.tsv --out b", "run: Is a directory"),
        ("align known.tsv right.tsv --pairs known.tsv --out b", "known.tsv, line 1: expected 3"),
        ("align right.tsv left.tsv --pairs known.tsv --out b", "are the two swapped?"),
        (f"{ALIGN} --out b --config missing.toml", "missing.toml: No such file"),
        (f"{ALIGN} --out b --epochs 0", "epochs must be"),
        (f"{ALIGN} --out left.tsv", "left.tsv is a file"),
        (f"{ALIGN} --out b --device cuda:99", "cannot use device 'cuda:99'"),
        ("match run --device gpu", "device must be"),
        ("evaluate run test.tsv --device cuda:99", "cannot use device 'cuda:99'"),
        ("demo --device gpu", "device must be"),
        ("match .", "is not a saved run"),
        ("match run --out m.xlsx", "must end in"),
        ("match run --left test.tsv", "test.tsv, line 1: expected one name a line"),
        ("match run --left test.tsv --out ./test.tsv", "is also an input"),
        ("evaluate run test.tsv --known left.tsv", "--known does not apply to a run from `kgfast align`"),
        ("extend run left.tsv --out b", "TRIPLES without --left or --right does not apply"),
        ("predict run --head a --relation b", "needs a run from `kgfast train`"),
        ("evaluate run left.tsv", "left.tsv, line 1: expected 2"),
    ],
)
def test_bad_input_gives_a_one_line_error_and_changes_nothing(command, tmp_path, line, message):
    before = set(tmp_path.iterdir()), read_directory_files(tmp_path / "run")
    status = command(line).status
    assert status.startswith("Error: ") and message in status and "\n" not in status
    assert (set(tmp_path.iterdir()), read_directory_files(tmp_path / "run")) == before


def test_divergence_saves_nothing(command, tmp_path, monkeypatch):
    # Every layer ends in tanh, so no allowed setting makes this model diverge.
    monkeypatch.setattr("kgfast.alignment.models.reflection.sample_keep_mask", lambda *_: float("inf"))
    assert "lower learning_rate" in command(f"{ALIGN} --out b").status
    assert not (tmp_path / "b" / "model.json").exists()


@pytest.mark.parametrize("line", ["align left.tsv", "match run --top many", "nonsense"])
def test_bad_usage(command, line):
    result = command(line)
    assert result.status == 2 and "Usage" in result.err


def test_help(command):
    help_text = command("--help").out
    names = "demo train extend predict classify align match embed evaluate report split reproduce info"
    for name in (*names.split(), "suggest", "audit", "similar"):
        result = command(f"{name} -h")
        assert name in help_text and result.status == 0 and "Usage" in result.out


def test_typer_versions_that_ignore_required_options_are_excluded(command):
    rejected = command("train missing.tsv")
    assert rejected.status == 2 and "--out" in rejected.err
    dependencies = tomllib.loads((Path(__file__).parents[2] / "pyproject.toml").read_text())["project"]["dependencies"]
    (typer,) = (dependency for dependency in map(Requirement, dependencies) if dependency.name == "typer")
    assert "0.17.4" not in typer.specifier
