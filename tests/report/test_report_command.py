import functools

import pytest

import kgfast
from support.alignment import SYNTHETIC_GRAPH_PAIR, align_synthetic_graphs, write_rows
from support.pages import Page
from support.prediction import ECONOMY, generate_labelled_triples


@functools.cache
def train_models():
    return {"run": kgfast.fit(ECONOMY.train[:-40], "mean", dim=8, epochs=1), "twins": align_synthetic_graphs()}


@pytest.fixture(autouse=True)
def files_and_runs(command, tmp_path):
    for name, rows in {
        "test": ECONOMY.train[-40:],
        "labelled": generate_labelled_triples(ECONOMY.train[-40:]),
        "pairs": SYNTHETIC_GRAPH_PAIR.test,
    }.items():
        write_rows(tmp_path / f"{name}.tsv", rows)
    for name, model in train_models().items():
        model.save(name)


def test_the_default_path_is_inside_the_run(command, tmp_path):
    assert command("report run").err == "Wrote the report to run/report.html\n"
    assert "used to select the epoch" in Page(tmp_path / "run/report.html").text
    assert "--overwrite" in command("report run test.tsv").status
    assert command("report run test.tsv --overwrite").status == 0
    assert Page(tmp_path / "run/report.html").text.startswith("run")
    assert "Scored on test.tsv." in Page(tmp_path / "run/report.html").text


@pytest.mark.parametrize(
    ("run", "arguments"),
    [
        ("run", "test.tsv --candidates trained --known test.tsv"),
        ("run", "labelled.tsv --calibrate labelled.tsv"),
        ("twins", "pairs.tsv --decoder sinkhorn --candidates unpaired"),
    ],
)
def test_report_takes_the_options_of_evaluate(command, tmp_path, run, arguments):
    assert command(f"report {run} --test {arguments} --out new/a.html").status == 0
    printed = command(f"evaluate {run} {arguments}").out.split()
    assert all(
        cell in [*printed, "\N{EN DASH}"] for cell in Page(tmp_path / "new/a.html").get_rows("baselines")["kgfast"]
    )


@pytest.mark.parametrize(
    ("line", "message"),
    [
        ("run --out run/model.json", "must end in .html"),
        ("run test.tsv --test test.tsv", "not both"),
        ("run missing.tsv", "missing.tsv"),
        ("run labelled.tsv", "--calibrate"),
        ("run --candidates trained", "none were given"),
        ("run test.tsv --decoder csls", "does not apply"),
        ("twins --decoder nearest", "none were given"),
        ("twins pairs.tsv --known test.tsv", "does not apply"),
        ("nowhere", "not a saved run"),
    ],
)
def test_an_error_keeps_the_existing_page(command, tmp_path, line, message):
    existing_page = "<footer>Written by kgfast 0.1.</footer>"
    (tmp_path / "run/report.html").write_text(existing_page)
    assert message in command(f"report {line} --overwrite").status
    assert [page.read_text() for page in tmp_path.rglob("*.html")] == [existing_page]
