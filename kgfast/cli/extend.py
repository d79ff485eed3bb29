"""The `extend` command."""

import time
from contextlib import nullcontext
from pathlib import Path
from typing import Annotated

import typer
from typer import Argument, Option

from kgfast import Extension, Predictor
from kgfast.cli import options
from kgfast.cli.loading import load_model, reject_flags
from kgfast.storage.saved_run import check_destination, has_run, lock_for_writing


def extend(
    run: options.RunOrTriples,
    out: options.OutputDirectory,
    triples: Annotated[Path | None, Argument(metavar="[TRIPLES]", help="New triples, for a run from `train`.")] = None,
    remove: Annotated[
        Path | None, Option(help="Triples or values to remove. With a verdict column, only the rows marked wrong.")
    ] = None,
    values: options.Values = None,
    left: Annotated[Path | None, Option(help="New triples of the left graph, for a run from `align`.")] = None,
    right: Annotated[Path | None, Option(help="New triples of the right graph.")] = None,
    left_values: options.LeftValues = None,
    right_values: options.RightValues = None,
    text_model: options.TextModel = None,
    refresh: Annotated[bool, Option("--refresh", help="Also re-encode trained entities from all their edges.")] = False,
    overwrite: options.OverwriteRun = False,
    device: options.Device = "cpu",
) -> None:
    """Add new triples and entities to a run, or remove some, with no training."""
    check_destination(out, overwrite)
    start_time = time.perf_counter()
    # An in-place update locks the run before reading it, so that concurrent commands keep each other's changes.
    is_in_place = has_run(run) and run.resolve() == out.resolve()
    with lock_for_writing(out) if is_in_place else nullcontext():
        model = load_model(run, device)
        if isinstance(model, Predictor):
            reject_flags(model, {"--left": left, "--right": right, "--text-model": text_model})
            reject_flags(model, {"--left-values": left_values, "--right-values": right_values})
            model = model.extend(triples, remove=remove, values=values, refresh=refresh)
            report_by_prefix = {"": model.extension}
        else:
            reject_flags(model, {"TRIPLES without --left or --right": triples, "--remove": remove, "--values": values})
            model = model.extend(
                left, right, left_values=left_values, right_values=right_values, text_model=text_model, refresh=refresh
            )
            has_input = {"left": bool(left or left_values), "right": bool(right or right_values)}
            report_by_side = model.extension or {}
            report_by_prefix = {f"{side}: ": report for side, report in report_by_side.items() if has_input[side]}
        model.save(out, overwrite=overwrite)
    for prefix, report in report_by_prefix.items():
        if report is not None:
            typer.echo(prefix + _format_report(report))
    typer.echo(f"Saved {model} to {out} after {time.perf_counter() - start_time:.1f} s")


def _format_report(report: Extension) -> str:
    relations = f", {len(report.relations):,} relations" if report.relations else ""
    summary = f"Added {len(report.entities):,} entities{relations} and {report.triples:,} triples"
    if report.removed:
        triple_count = report.removed - report.removed_values
        summary += f", and removed {len(report.removed_entities):,} entities and {triple_count:,} triples"
    counts = {
        "values removed": report.removed_values,
        "removed triples that were added back": report.restored,
        "triples that were already there": report.repeated,
        "pending triples with an unknown relation": sum(report.unknown_relations.values()),
        "unreachable entities": len(report.unreachable),
        "triples to remove that were not there": report.absent,
    }
    return summary + "".join(f"; {description}: {count:,}" for description, count in counts.items() if count)
