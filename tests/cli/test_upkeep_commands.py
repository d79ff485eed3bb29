"""The commands `suggest`, `audit` and `similar`, removals, warm starts, and labels."""

import os
import sys
from pathlib import Path

import pytest

import kgfast
from support.alignment import read_directory_files, write_rows
from support.pages import Page
from support.prediction import ECONOMY

FIRM, _, CITY = HOME = ECONOMY.train[0]
OTHER = ECONOMY.train[-1][0]
VALUES = [(FIRM, "label", "Acme"), (CITY, "name", "Paris"), ("based_in", "rdfs:label", "<seat>"), (FIRM, "staff", "12")]


@pytest.fixture(autouse=True)
def save_labelled_run(command, tmp_path, predictor):
    for name, rows in (("train", ECONOMY.train), ("values", VALUES), ("home", [HOME]), ("names", [("Paris",)])):
        write_rows(tmp_path / f"{name}.tsv", rows)
    predictor.extend(values=VALUES).save("run")


@pytest.mark.parametrize(
    ("line", "call"),
    [
        (
            "suggest run --relation <seat> --top 3 --candidates names.tsv --explain",
            lambda model: model.suggest("based_in", top=3, candidates=[CITY], explain=True),
        ),
        ("audit run --top 3 --explain", lambda model: model.audit(top=3, explain=True)),
        ("audit train.tsv --all", lambda model: model.audit(top=None)),
        ("similar run acme --top 3 --labels", lambda model: model.labelled(model.similar(FIRM, top=3))),
        (
            "predict run --head Acme --relation has_office_in --raw --candidates names.tsv --keep-known",
            lambda model: model.predict(FIRM, "has_office_in", raw=True, candidates=[CITY], keep_known=True),
        ),
    ],
)
def test_a_command_prints_what_its_method_returns(command, line, call):
    call(kgfast.load("run")).save("expected.tsv")
    assert command(line).out == Path("expected.tsv").read_text()


def test_labels_follow_ids_on_a_terminal_and_in_columns_on_request(command, monkeypatch):
    line = "predict train.tsv --values values.tsv --head Acme --relation based_in --keep-known --top 1"
    assert command(line).out.splitlines()[1].startswith("\t".join(HOME))
    header, row = command(f"{line} --labels").out.splitlines()
    assert header.endswith("rank\thead_label\trelation_label\ttail_label") and row.endswith("Acme\t<seat>\tParis")
    monkeypatch.setattr(sys.stdout, "isatty", lambda: True)
    assert f"{FIRM} (Acme)\tbased_in (<seat>)\t{CITY} (Paris)\t" in command(line).out
    assert command(f"{line} --out result.tsv").status == 0 and "Acme" not in Path("result.tsv").read_text()


def test_labels_are_in_explanations_and_the_report(command):
    assert f"{FIRM} (Acme)" in command("predict run --head Acme --relation buys_from --explain").out
    assert command("report run").status == 0
    page = Page(Path("run/report.html"))
    assert "based_in (<seat>)" in page.get_rows("relation") and "one triple for every ten" in page.text


def test_a_name_takes_precedence_over_a_label_and_an_ambiguous_label_is_rejected(predictor):
    model = predictor.extend(values=[*VALUES, (OTHER, "label", "Acme"), (FIRM, "name", CITY)])
    assert model.similar(CITY) == predictor.similar(CITY) == model.similar("paris")
    with pytest.raises(kgfast.InputError, match=f"'Acme' is the label of .*{OTHER}"):
        model.similar("Acme")
    with pytest.raises(kgfast.InputError, match="no entity 'Pariss'; did you mean 'Paris'"):
        model.similar("Pariss")


def test_rdf_literals_are_kept_through_training_and_can_be_corrected(command, caplog):
    label = "<http://www.w3.org/2000/01/rdf-schema#label>"
    Path("kg.nt").write_text(f'<x:1> <x:r> <x:2> .\n<x:1> {label} "One"@en .\n<x:2> {label} "Tow" .\n')
    Path("fix.nt").write_text(f'<x:2> {label} "Two" .\n')
    Path("old.nt").write_text(f'<x:2> {label} "Tow" .\n')
    assert command("train kg.nt --model dan --dim 8 --epochs 1 --out a").status == 0 and not caplog.text
    assert kgfast.load("a").labels == {"x:1": "One", "x:2": "Tow"}
    for change in ("--values fix.nt", "fix.nt --remove old.nt"):
        assert command(f"extend a {change} --out b --overwrite").status == 0 and kgfast.load("b").labels["x:2"] == "Two"
    assert len(kgfast.load("a").extend("fix.nt")._metadata.values) == 3
    assert kgfast.load("run").extend(remove=VALUES[:1], values=[]).labels.keys() == {CITY, "based_in"}
    assert "no triple that links two entities" in command("suggest fix.nt").status


@pytest.mark.parametrize("extension", ["tsv", "csv", "parquet"])
def test_results_can_be_added_and_removed_as_they_are(command, extension, few_steps):
    assert command(f"suggest run --top 4 --explain --labels --out new.{extension}").status == 0
    assert command(f"audit run --top 3 --explain --labels --out old.{extension}").status == 0
    output = command(f"extend run new.{extension} --remove old.{extension} --out b").out
    assert output.startswith("Added 0 entities and 4 triples, and removed 0 entities and 3 triples\n")
    assert command("train --from b --out c").status == 0
    assert f"{len({*ECONOMY.train}) + 1:,} triples" in repr(kgfast.load("c"))
    assert kgfast.load("c").labels[FIRM] == "Acme"


def test_suggest_keeps_an_existing_file(command):
    write_rows(Path("existing.tsv"), [("head", "relation", "tail", "score"), (*HOME, "0.9")])
    assert "existing.tsv exists" in command("suggest run --out existing.tsv").status


@pytest.mark.parametrize(
    ("line", "message"),
    [
        ("suggest run --top 0", "top must be"),
        ("suggest run --relation nothing", "no relation 'nothing'"),
        ("audit run --top 3 --all", "not both"),
        ("audit run --top -1", "top must be"),
        ("similar run nobody", "no entity 'nobody'"),
        ("suggest run --candidates names.tsv --out names.tsv --overwrite", "is also an input"),
        ("extend run --remove train.tsv --out run --overwrite", "would remove every entity"),
        ("extend run home.tsv --remove home.tsv --out run --overwrite", "both added and removed"),
        ("extend run --values gone.tsv --out run --overwrite", os.strerror(2)),
        ("train --out run --overwrite", "needs triples"),
        ("train --from train.tsv --out run --overwrite", "is not a saved run"),
        ("train --from run --dim 12 --out run --overwrite", "another model, recipe or width"),
    ],
)
def test_invalid_input_gets_a_message_and_changes_no_run(command, line, message):
    before = read_directory_files(Path("run"))
    assert message in command(line).status and read_directory_files(Path("run")) == before
