"""Renders the report as one HTML file, with no scripts and no external resources. Its text is in page.html.jinja."""

import base64
import hashlib
import json
import os
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple

from markupsafe import Markup, escape

from kgfast._version import __version__
from kgfast.data import KnowledgeGraph
from kgfast.data.values import format_labelled_name
from kgfast.errors import InputError
from kgfast.io import Source
from kgfast.io.atomic import check_output_path, write_atomically
from kgfast.report.breakdown import Breakdown
from kgfast.report.charts import Chart, make_training_charts
from kgfast.storage.saved_run import create_output_directory
from kgfast.train.task import EpochRecord, find_best_epoch


class GraphSummary(NamedTuple):
    entity_count: int
    added_entity_count: int  # of those, the ones that were added after training
    relation_count: int
    triple_count: int

    @classmethod
    def from_graph(cls, graph: KnowledgeGraph, trained_entity_count: int) -> "GraphSummary":
        entity_count = len(graph.entities)
        return cls(entity_count, entity_count - trained_entity_count, len(graph.relations), len(graph.triples))


@dataclass(frozen=True, kw_only=True)
class RunSummary:
    """What the report says about a model and its training."""

    model_description: str  # such as "auto, for prediction"
    recipe_name: str
    settings: dict[str, Any]
    history: list[EpochRecord]
    graphs: dict[str, GraphSummary]  # by heading
    known_pair_count: int | None = None  # only an aligner has known pairs
    mix: dict[str, float] | None = None  # as `Predictor.mix`
    labels: Mapping[str, str] = field(default_factory=dict)


class CalibrationBin(NamedTuple):
    """Candidates with a similar predicted probability."""

    predicted_probability: float
    observed_frequency: float
    triple_count: int  # the held-out triples among them


class ReportFile(NamedTuple):
    path: Path
    overwrite: bool


def prepare_report_file(path: str | os.PathLike[str], overwrite: bool) -> ReportFile:
    """Checks that a report can be written to `path`, and creates its directory. Call it before the evaluation."""
    path = Path(path)
    if path.suffix.lower() not in (".html", ".htm"):
        raise InputError(f"cannot write {path}: the name must end in .html")
    check_output_path(path, overwrite)
    create_output_directory(path.parent)
    return ReportFile(path, overwrite)


def write_report(
    file: ReportFile,
    run: RunSummary,
    breakdown: Breakdown | None,
    *,
    title: str | None,
    test: Source | None,
    calibration_bins: Sequence[tuple[float, float, int]] | None = None,
) -> None:
    """Writes the page.

    Args:
        file: The destination.
        run: The model and its training.
        breakdown: The results on held-out data, or None if there is none.
        title: The page's heading.
        test: The test data. If it is a file, the page names it.
        calibration_bins: The fields of each `CalibrationBin`, or None for a page with no calibration section.
    """
    import jinja2  # imported here, so that other commands start faster

    template_directory = Path(__file__).parent
    environment = jinja2.Environment(
        loader=jinja2.FileSystemLoader(template_directory),
        autoescape=True,
        undefined=jinja2.StrictUndefined,
        trim_blocks=True,
        lstrip_blocks=True,
    )
    environment.filters |= {"escape_exactly": _escape_exactly, "json": json.dumps, "thousands": "{:,}".format}
    style = (template_directory / "style.css").read_text(encoding="utf-8")
    is_aligner = run.known_pair_count is not None
    selected_epoch = None if is_aligner else find_best_epoch(run.history)  # an aligner keeps its last epoch
    page = environment.get_template("page.html.jinja").render(
        style=Markup(style),
        style_digest=base64.b64encode(hashlib.sha256(style.encode()).digest()).decode(),
        version=__version__,
        title=title,
        run=run,
        is_aligner=is_aligner,
        charts=make_training_charts(run.history),
        best_epoch=selected_epoch["epoch"] if selected_epoch else None,
        # The directory is omitted, because a report is meant to be shared.
        test_name=Path(test).name if isinstance(test, str | os.PathLike) else None,
        breakdown=breakdown,
        calibration_bins=None if calibration_bins is None else list(map(CalibrationBin._make, calibration_bins)),
        unit_chart=Chart("probability", None, {0: 0.0, 1: 1.0}, 0, 1),  # both axes run from 0 to 1
        add_label=partial(format_labelled_name, labels=run.labels),
    )
    with write_atomically(file.path, overwrite=file.overwrite) as staged_path:
        # A file name on the page may contain bytes that are not valid UTF-8.
        staged_path.write_bytes(f"{page}\n".encode(errors="backslashreplace"))


def _escape_exactly(text: str) -> Markup:
    """Escapes HTML, and also the characters that a parser would change: it reads a bare CR as LF, and drops a NUL."""
    return escape(str(text).replace("\0", "\N{SYMBOL FOR NULL}")).replace("\r", Markup("&#13;"))
