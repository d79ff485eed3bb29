"""The commands that query a predictor and output a table."""

import sys
from pathlib import Path
from typing import Annotated, Any

from typer import Argument, Option

from kgfast import InputError, Predictor, Table
from kgfast.cli import options
from kgfast.cli.loading import load_model_as
from kgfast.cli.output import check_table_path, write_table
from kgfast.data.values import inline_labels

_Candidates = Annotated[Path | None, Option(help="A file of candidate entities, one per line. Default: all.")]
_Explain = Annotated[bool, Option("--explain", help="Add the paths or triples that contribute most to each score.")]
_Labels = Annotated[bool, Option("--labels", help="Add a column of readable labels for each column of names.")]
_DEFAULT_AUDIT_ROWS = 100


def _write_result(
    predictor: Predictor, table: Table[Any], add_labels: bool, out: Path | None, overwrite: bool, row_noun: str
) -> None:
    """Labels get their own columns if `add_labels` is true. Otherwise only a terminal shows them, next to the names."""
    if add_labels:
        table = predictor.labelled(table)
    elif out is None and sys.stdout.isatty():
        table = inline_labels(table, predictor.labels)
    write_table(table, out, overwrite, row_noun)


def predict(
    run: options.RunOrTriples,
    head: Annotated[str | None, Option(help="Predict the tails of this entity.")] = None,
    relation: Annotated[str | None, Option(help="The relation of the query.")] = None,
    tail: Annotated[str | None, Option(help="Predict the heads of this entity.")] = None,
    queries: Annotated[Path | None, Option(help="A file of triples with ? for the head or the tail.")] = None,
    top: Annotated[int, Option(help="The number of predictions for each query.")] = 10,
    candidates: _Candidates = None,
    keep_known: Annotated[bool, Option("--keep-known", help="Include triples that are already in the graph.")] = False,
    raw: Annotated[bool, Option("--raw", help="Output the model's raw score instead of the probability.")] = False,
    explain: _Explain = False,
    values: options.Values = None,
    labels: _Labels = False,
    out: options.OutputTable = None,
    overwrite: options.OverwriteFile = False,
    device: options.Device = "cpu",
) -> None:
    """List the most probable missing heads or tails, each with its probability."""
    check_table_path(out, overwrite, run, queries, candidates, values)
    predictor = load_model_as(Predictor, run, device, values)
    table = predictor.predict(
        head,
        relation,
        tail,
        queries=queries,
        top=top,
        candidates=candidates,
        keep_known=keep_known,
        raw=raw,
        explain=explain,
    )
    _write_result(predictor, table, labels, out, overwrite, "predictions")


def suggest(
    run: options.RunOrTriples,
    relation: Annotated[str | None, Option(help="Suggest only triples of this relation. Default: all.")] = None,
    top: Annotated[int, Option(help="The maximum number of triples.")] = 100,
    candidates: Annotated[
        Path | None, Option(help="A file of candidate tail entities, one per line. Default: all.")
    ] = None,
    explain: _Explain = False,
    values: options.Values = None,
    labels: _Labels = False,
    out: options.OutputTable = None,
    overwrite: options.OverwriteFile = False,
    device: options.Device = "cpu",
) -> None:
    """List the most probable missing triples of a relation, or of the whole graph."""
    check_table_path(out, overwrite, run, candidates, values)
    predictor = load_model_as(Predictor, run, device, values)
    table = predictor.suggest(relation, top=top, candidates=candidates, explain=explain)
    _write_result(predictor, table, labels, out, overwrite, "suggestions")


def audit(
    run: options.RunOrTriples,
    top: Annotated[int | None, Option(help=f"The maximum number of triples. Default: {_DEFAULT_AUDIT_ROWS}.")] = None,
    all_triples: Annotated[bool, Option("--all", help="List every triple.")] = False,
    explain: Annotated[bool, Option("--explain", help="Add the paths that support each replacement.")] = False,
    values: options.Values = None,
    labels: _Labels = False,
    out: options.OutputTable = None,
    overwrite: options.OverwriteFile = False,
    device: options.Device = "cpu",
) -> None:
    """List the known triples that the rest of the graph supports least, with more probable replacements."""
    if all_triples and top is not None:
        raise InputError("give --top or --all, not both")
    check_table_path(out, overwrite, run, values)
    predictor = load_model_as(Predictor, run, device, values)
    if top is None and not all_triples:
        top = _DEFAULT_AUDIT_ROWS
    table = predictor.audit(top=top, explain=explain)
    _write_result(predictor, table, labels, out, overwrite, "triples")


def similar(
    run: options.RunOrTriples,
    name: Annotated[str, Argument(metavar="NAME", help="An entity.")],
    top: Annotated[int, Option(help="The maximum number of entities.")] = 10,
    values: options.Values = None,
    labels: _Labels = False,
    out: options.OutputTable = None,
    overwrite: options.OverwriteFile = False,
    device: options.Device = "cpu",
) -> None:
    """List the entities most similar to NAME, such as its duplicates."""
    check_table_path(out, overwrite, run, values)
    predictor = load_model_as(Predictor, run, device, values)
    _write_result(predictor, predictor.similar(name, top=top), labels, out, overwrite, "entities")


def classify(
    run: options.RunOrTriples,
    triples: Annotated[Path, Argument(metavar="TRIPLES", help="The triples to check.")],
    calibrate: options.Calibrate = None,
    values: options.Values = None,
    labels: _Labels = False,
    out: options.OutputTable = None,
    overwrite: options.OverwriteFile = False,
    device: options.Device = "cpu",
) -> None:
    """Classify each triple as true or false."""
    check_table_path(out, overwrite, run, triples, calibrate, values)
    predictor = load_model_as(Predictor, run, device, values)
    if calibrate is not None:
        predictor = predictor.calibrate(calibrate)
    table = predictor.classify(triples)
    _write_result(predictor, table, labels, out, overwrite, "classified triples")
