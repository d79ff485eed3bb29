"""Writes the commands' tables, and prints their metrics."""

import io
import sys
from collections.abc import Iterable, Sequence
from pathlib import Path
from typing import Any

import typer

from kgfast.errors import InputError
from kgfast.io import Table
from kgfast.io.table import describe_omitted_matches, get_table_writer, select_rows_to_save

NamedMetrics = tuple[str, dict[str, Any]]  # a row's title, and its metrics

# Each maps the keys of an evaluation result to their titles.
_RANKING_COLUMNS = {"mrr": "MRR", "hits@1": "Hits@1", "hits@3": "Hits@3", "hits@10": "Hits@10", "mr": "MR"}
_CLASSIFICATION_COLUMNS = {"accuracy": "Accuracy", "precision": "Precision", "recall": "Recall"}
ALIGNMENT_COLUMNS = {key: _RANKING_COLUMNS[key] for key in ("hits@1", "hits@10", "mrr")}
MATCHING_COLUMNS = {"precision": "Precision", "judged_precision": "Of judged", "recall": "Recall", "f1": "F1"}
_BASELINE_TITLES = {"frequency": "frequency", "one_hop": "one-hop rule", "rules": "counted rules"}
_GROUP_TITLES = {
    "seen": "Seen",
    "unseen": "Unseen",
    "unseen_question": "Unseen query entity",
    "unseen_answer": "Unseen target",
}


def check_table_path(
    path: Path | None, overwrite: bool, *input_paths: Path | None, is_match_table: bool = False
) -> None:
    """Raises `InputError` if a table cannot be saved to `path`. Call it before the table is computed."""
    if path is None:
        return
    if path.is_file() and any(input_path and path.samefile(input_path) for input_path in input_paths):
        raise InputError(f"{path} is also an input, which the result would replace; choose another --out")
    get_table_writer(path, overwrite, is_match_table)


def write_table(table: Table[Any], path: Path | None, overwrite: bool, row_noun: str) -> None:
    """Saves `table` to `path`, or prints it if that is None. `row_noun`, such as "matches", is for the message."""
    if path is None:
        if isinstance(sys.stdout, io.TextIOWrapper):
            sys.stdout.reconfigure(encoding="utf-8")  # the same bytes as in a file, in any locale
        table.write_tsv(sys.stdout)
        sys.stdout.flush()  # typer handles a broken pipe here, but not at interpreter exit
        return
    selected = select_rows_to_save(table, path)
    selected.save(path, overwrite=overwrite)
    message = f"Wrote {len(selected):,} {row_noun} to {path}"
    if len(selected) < len(table):
        message += f", and {describe_omitted_matches(len(table) - len(selected))}"
    typer.echo(message, err=True)


def print_metrics(heading: str, rows: Iterable[NamedMetrics], columns: dict[str, str] = _RANKING_COLUMNS) -> None:
    """Prints a table with a line for each of `rows`. A missing metric is shown as a dash."""
    _print_line(heading, list(columns.values()))
    for title, metrics in rows:
        _print_line(f"  {title}", [_format_metric(metrics, key) for key in columns])


def _print_line(title: str, fields: Sequence[str]) -> None:
    typer.echo(f"{title:42}" + "".join(f"{field:>10}" for field in fields))


def _format_metric(metrics: dict[str, Any], key: str) -> str:
    return "-" if metrics.get(key) is None else format(metrics[key], ",.1f" if key == "mr" else ".3f")


def print_prediction_result(result: dict[str, Any], published: Iterable[NamedMetrics] = ()) -> None:
    """Prints the result of `Predictor.evaluate`: the total, with the `published` rows, and each proper subgroup."""
    if "accuracy" in result:
        _print_classification_result(result, published)
    else:
        _print_ranking_result(result, published)


def _print_ranking_result(result: dict[str, Any], published: Iterable[NamedMetrics]) -> None:
    def print_group(title: str, group: dict[str, Any], extra_rows: Iterable[NamedMetrics] = ()) -> None:
        unscored = f" ({group['unscored']:,} unscored)" if group["unscored"] else ""
        baselines = [(baseline_title, group["baselines"][key]) for key, baseline_title in _BASELINE_TITLES.items()]
        print_metrics(f"{title}: {group['queries']:,} queries{unscored}", [("kgfast", group), *baselines, *extra_rows])

    typer.echo(f"{result['triples']:,} triples, {result['candidates']:,} candidates, filtered ranks")
    print_group("All", result, published)
    for key, title in _GROUP_TITLES.items():
        group = result[key]
        if group and group["unscored"] < group["queries"] < result["queries"]:
            print_group(title, group)
    if result["unscored"]:
        typer.echo("An unscored query contains an unknown name, and counts as a miss. `kgfast extend` adds entities.")


def _print_classification_result(result: dict[str, Any], published: Iterable[NamedMetrics]) -> None:
    def print_group(title: str, group: dict[str, Any], extra_rows: Iterable[NamedMetrics] = ()) -> None:
        guessed = f" ({group['guessed']:,} guessed)" if group["guessed"] else ""
        rows = [("kgfast", group), ("majority label", {"accuracy": group["majority"]}), *extra_rows]
        print_metrics(f"{title}: {group['triples']:,} triples{guessed}", rows, _CLASSIFICATION_COLUMNS)

    print_group("All", result, published)
    for key in ("seen", "unseen"):
        group = result[key]
        if group and group["triples"] < result["triples"]:
            print_group(_GROUP_TITLES[key], group)
    if result["guessed"]:
        typer.echo("A triple's label is guessed if an entity has no usable neighbour or the relation is unknown.")


def print_alignment_result(result: dict[str, Any]) -> None:
    """Prints the result of `Aligner.evaluate`."""
    typer.echo(f"{result['pairs']:,} pairs, {result['candidates']:,} candidates, decoder {result['decoder']}")
    if result["unscored"]:
        typer.echo(f"{result['unscored']:,} of the pairs name an unknown entity and count as misses")
    for key, title in ALIGNMENT_COLUMNS.items():
        typer.echo(f"{title:8}{result[key]:.3f}")
    if result["seen"] and result["unseen"]:
        groups = [(f"{name}: {result[name]['pairs']:,} pairs", result[name]) for name in ("seen", "unseen")]
        print_metrics("By whether both entities were trained", groups, ALIGNMENT_COLUMNS)
    if "matched" in result:
        print_metrics("Matching every unpaired entity", [(f"{result['matched']:,} matches", result)], MATCHING_COLUMNS)
