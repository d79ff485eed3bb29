"""Summarizes a study's runs as a table, and plots that table as the paper does."""

import importlib.util
from pathlib import Path
from statistics import mean
from typing import Any, NamedTuple

from kgfast.errors import log
from kgfast.experiments import Experiment, Record, Study, Variant
from kgfast.io.atomic import write_atomically

Rows = list[tuple[str, dict[str, Any]]]  # each row is a heading, and its values by column
_RANKING_METRICS = ("mrr", "hits@1", "hits@3", "hits@10")
_ALIGNMENT_COLUMNS = ("hits@1", "spread", "published", "hits@10", "mrr", "unseen")
_COLUMN_TITLES = {"mrr": "MRR", "lan": "LAN", "neighbor-t": "With T"}  # any other title is the capitalized key


class Trial(NamedTuple):
    """The runs of one variant on one experiment."""

    experiment: Experiment
    heading: str
    variant: Variant
    runs: list[Record]  # one for each seed

    @property
    def published_metrics(self) -> dict[str, float]:
        return self.experiment.published.get(self.variant.published_as, {})


def build_table(study: Study, trials: list[Trial]) -> Record:
    """Returns the "columns" (titles by key) and "rows" of the study's record."""
    rows = ROW_BUILDERS[study.rows](study, trials)
    columns = study.columns
    if not columns:
        columns = [key for key in _ALIGNMENT_COLUMNS if any(values.get(key) is not None for _, values in rows)]
    return {"columns": {key: _get_column_title(key) for key in columns}, "rows": rows}


def _get_column_title(key: str) -> str:
    return _COLUMN_TITLES.get(key, key.capitalize())


def _average_metrics(results: list[dict[str, Any]]) -> dict[str, Any]:
    """Returns the means over `results`, one per seed, and as "spread" the highest Hits@1 minus the lowest."""
    means = {key: mean(result[key] for result in results) for key in ("hits@1", "hits@10", "mrr")}
    hits = [result["hits@1"] for result in results]
    spread = max(hits) - min(hits) if len(hits) > 1 else None
    return means | {"spread": spread}


def _build_mean_rows(study: Study, trials: list[Trial]) -> Rows:
    """Returns each trial's mean CSLS metrics, followed by the published results of systems that are not run."""
    rows = []
    for trial in trials:
        subset = trial.experiment.subset
        results = [run["result"]["csls"] for run in trial.runs]
        values = _average_metrics(results)
        if trial.experiment.is_open:
            values["unseen"] = mean(result["unseen"]["hits@1"] for result in results)
        published_metrics = study.published.get(subset, {}).get(trial.heading, {})
        values["published"] = published_metrics.get("hits@1")
        rows.append((f"{subset}, {trial.heading}", values))
    for subset in dict.fromkeys(trial.experiment.subset for trial in trials):
        for system, published_metrics in study.published.get(subset, {}).items():
            if system not in study.variants:
                rows.append((f"{subset}, {system} (quoted)", published_metrics))
    return rows


def _build_layer_rows(_: Study, trials: list[Trial]) -> Rows:
    """Returns each trial's mean metrics for the input embedding, for each layer, and for their concatenation."""
    rows = []
    for trial in trials:
        num_layers = trial.runs[0]["settings"]["layers"]
        results = [run["result"] for run in trial.runs]
        # Transpose from `[seed][block]` to `[block][seed]`. The blocks are the layers' outputs, and then the input
        # embedding if the model's output includes it.
        results_by_block = [list(block) for block in zip(*(result["layers"] for result in results), strict=True)]
        results_by_name = {}
        if len(results_by_block) > num_layers:
            results_by_name["input"] = results_by_block[num_layers]
        for layer, layer_results in enumerate(results_by_block[:num_layers], 1):
            results_by_name[f"layer {layer}"] = layer_results
        results_by_name["joined"] = [result["csls"] for result in results]
        for name, seed_results in results_by_name.items():
            values = _average_metrics(seed_results) | {"published": None}
            rows.append((f"{trial.experiment.subset}, {name}", values))
    return rows


def _build_result_rows(study: Study, trials: list[Trial]) -> Rows:
    """Returns each trial's metrics, and the published value of the metric in the study's first column."""
    rows = []
    for trial in trials:
        values = {key: value for key, value in trial.runs[0]["result"].items() if key in study.columns}
        values["published"] = trial.published_metrics.get(study.columns[0])
        rows.append((f"{trial.experiment.name}, {trial.heading}", values))
    return rows


def _build_gain_rows(_: Study, trials: list[Trial]) -> Rows:
    """Returns, for each experiment, the relative gain in accuracy of the second variant over the first."""
    rows = []
    for baseline, proposed in zip(trials[::2], trials[1::2], strict=True):
        entity_counts = baseline.runs[0]["entities"]
        baseline_accuracy = baseline.runs[0]["result"]["accuracy"]
        proposed_accuracy = proposed.runs[0]["result"]["accuracy"]
        values = {
            "unseen": entity_counts["added"] / sum(entity_counts.values()),
            baseline.heading: baseline_accuracy,
            proposed.heading: proposed_accuracy,
            "gain": proposed_accuracy / baseline_accuracy - 1,
            "published": proposed.published_metrics["accuracy"] / baseline.published_metrics["accuracy"] - 1,
        }
        rows.append((baseline.experiment.name, values))
    return rows


def _build_dropout_rows(_: Study, trials: list[Trial]) -> Rows:
    """Returns each trial's dropout rate, final masked-entity accuracy and ranking metrics."""
    rows = []
    for trial in trials:
        run = trial.runs[0]
        masked_accuracies = [epoch["masked_accuracy"] for epoch in run["history"] if "masked_accuracy" in epoch]
        values = {
            "dropout": run["settings"]["dropout"],
            "masked": masked_accuracies[-1] if masked_accuracies else None,
            **{key: run["result"][key] for key in _RANKING_METRICS},
        }
        rows.append((trial.experiment.name, values))
    return rows


def _plot_gain_by_unseen_fraction(axes: Any, rows: Rows) -> None:
    for subset_type, color in (("tail", "C0"), ("both", "C1")):
        subset_rows = [values for heading, values in rows if subset_type in heading]
        unseen_percentages = [100 * values["unseen"] for values in subset_rows]
        for column, source, style in (("gain", "kgfast", "o-"), ("published", "published", "s--")):
            gain_percentages = [100 * values[column] for values in subset_rows]
            label = f"{subset_type.title()} sets, {source}"
            axes.plot(unseen_percentages, gain_percentages, style, color=color, label=label)
    axes.axhline(0, color="grey", linewidth=0.5)
    axes.set(xlabel="Entities added after training (%)", ylabel="Relative gain in accuracy (%)")
    axes.set_title("Neighbor-T over LAN on WN11")


def _plot_metrics_by_dropout(axes: Any, rows: Rows) -> None:
    dropout_rates = [values["dropout"] for _, values in rows]
    for column in ("hits@10", "hits@3", "mrr", "hits@1"):
        axes.plot(dropout_rates, [values[column] for _, values in rows], "o-", label=_get_column_title(column))
    masked_accuracies = [values["masked"] for _, values in rows]
    axes.plot(dropout_rates, masked_accuracies, "ks--", label="Masked-entity accuracy in stage 2")
    axes.set(xlabel="Dropout in the transformer", title="Neighbor-T on FB15K Head-10")


def _plot_open_and_closed_world(axes: Any, rows: Rows) -> None:
    values_by_heading = dict(rows)
    # The open-world counterpart of the row HEADING is the row "HEADING, open".
    headings = [heading for heading in values_by_heading if f"{heading}, open" in values_by_heading]
    closed_hits = [values_by_heading[heading]["hits@1"] for heading in headings]
    open_rows = [values_by_heading[f"{heading}, open"] for heading in headings]
    open_hits = [values["hits@1"] for values in open_rows]
    unseen_hits = [values["unseen"] for values in open_rows]
    tick_labels = [heading.replace(", ", "\n") for heading in headings]
    bars = axes.bar(tick_labels, open_hits, 0.6, color="lightblue", label="Open, all pairs")
    axes.bar_label(bars, fmt="%.3f", label_type="center")
    axes.bar(tick_labels, closed_hits, 0.6, fill=False, linestyle=":", label="Closed")
    axes.plot(tick_labels, unseen_hits, "D", color="C1", label="Open, unseen pairs only")
    axes.set(ylabel="Hits@1 with CSLS", title="Open alignment on DBP15K")


def _plot_hits_by_layer(axes: Any, rows: Rows) -> None:
    hits_by_language_pair: dict[str, dict[str, float]] = {}
    for heading, values in rows:
        language_pair, layer = heading.split(", ")
        hits_by_language_pair.setdefault(language_pair, {})[layer] = values["hits@1"]
    for language_pair, hits_by_layer in hits_by_language_pair.items():
        axes.plot(list(hits_by_layer), list(hits_by_layer.values()), "o-", label=language_pair)
    axes.set(ylabel="Hits@1 with CSLS", ylim=(0, 1.1 * axes.get_ylim()[1]), title="Each of decentRL's layers on DBP15K")


ROW_BUILDERS = {
    "means": _build_mean_rows,
    "layers": _build_layer_rows,
    "results": _build_result_rows,
    "gains": _build_gain_rows,
    "dropouts": _build_dropout_rows,
}
PLOT_FUNCTIONS = {
    "gain_by_unseen_fraction": _plot_gain_by_unseen_fraction,
    "metrics_by_dropout": _plot_metrics_by_dropout,
    "open_and_closed_world": _plot_open_and_closed_world,
    "hits_by_layer": _plot_hits_by_layer,
}


def save_plot(study: Study, rows: Rows, path: Path, overwrite: bool) -> None:
    """Writes the study's plot of `rows` to `path` as a PNG, or logs a warning if matplotlib is not installed."""
    if importlib.util.find_spec("matplotlib") is None:
        log.warning("Writing %s requires matplotlib. Install it, and repeat the command with --resume", path)
        return
    from matplotlib.figure import Figure

    figure = Figure(figsize=(6.4, 4.4), layout="constrained")
    PLOT_FUNCTIONS[study.plot](figure.subplots(), rows)
    figure.legend(loc="outside lower center", ncols=2, frameon=False)
    with write_atomically(path, overwrite=overwrite) as staged_path:
        figure.savefig(staged_path, format="png", dpi=150)
