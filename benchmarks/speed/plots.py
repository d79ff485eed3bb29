"""Redraws the plots in benchmarks/results/speed: speed-ups.png from cpu-headlines.json, and cpu.png from cpu.json."""

import argparse
import json
from pathlib import Path

from common.records import Record, get_record_path

from speed.harness import PASSES
from speed.summary import format_hardware, format_label, get_best_baseline_ratio

# For each caption in speed-ups.png, the case in cpu-headlines.json and the baseline that the caption names.
_HEADLINE_CASES = {
    "RGCNConv\nagainst PyG's": ("RGCNConv", "PyG"),
    "GATv2Conv\nagainst PyG's": ("GATv2Conv", "PyG"),
    "GATConv\nagainst PyG's": ("GATConv", "PyG"),
    "TransformerConv\nagainst PyG's": ("TransformerConv", "PyG"),
    "DANLayer\nagainst GATConv": ("DANLayer", "PyG"),
    "neighbor_attention\nagainst PyG": ("neighbor_attention", "PyG"),
    "segment_softmax\nagainst PyG": ("segment_softmax", "PyG with ptr"),
    "info_nce, own negatives\nagainst eager torch": ("info_nce, own negatives, frozen keys", "eager torch"),
    "info_nce, shared negatives\nagainst eager torch": ("info_nce, shared negatives", "eager torch"),
}


def plot_sweep(environment: Record, results: list[Record], path: Path) -> None:
    """Plots the speed-up over the fastest baseline for every result. Left of the vertical line, kgfast is slower."""
    from matplotlib.figure import Figure

    labels = list(dict.fromkeys(map(format_label, results)))
    figure = Figure(figsize=(10, 1.6 + 0.15 * len(labels)), layout="constrained")
    for axes, pass_name in zip(figure.subplots(1, 2, sharex=True, sharey=True), PASSES, strict=True):
        for allocator, marker in (("default", "o"), ("huge-pages", "x")):
            selected = [result for result in results if result["allocator"] == allocator]
            if selected:
                ratios = [get_best_baseline_ratio(result[pass_name]) for result in selected]
                rows = [labels.index(format_label(result)) for result in selected]
                axes.plot(ratios, rows, marker, markersize=4, label=f"{allocator} allocator")
        axes.axvline(1, color="C3", linewidth=1)
        axes.set(title=pass_name.capitalize(), xlabel="Fastest baseline's time / kgfast's", ylim=(len(labels), -1))
        axes.set_xscale("log", base=2)
        axes.xaxis.set_major_formatter("{x:g}")
        axes.set_yticks(range(len(labels)), labels, fontsize=7)
        axes.grid(alpha=0.3)
    figure.suptitle(f"{format_hardware(environment)}; commit {environment['commit']}", fontsize=10)
    figure.legend(*axes.get_legend_handles_labels(), loc="outside lower center", ncols=2, frameon=False)
    figure.savefig(path, dpi=110)


def read_speed_ups() -> dict[str, tuple[float, float]]:
    """Returns, for each caption, the speed-ups over the named baseline and over the fastest one.

    They are those of forward plus backward, with huge pages.
    """
    results = json.loads(get_record_path("speed", "cpu-headlines").read_text())["results"]
    metrics_by_case = {
        format_label(result): result["forward and backward"]
        for result in results
        if result["allocator"] == "huge-pages"
    }
    speed_ups = {}
    for caption, (case, baseline) in _HEADLINE_CASES.items():
        metrics = metrics_by_case[case]
        speed_ups[caption] = (metrics["implementations"][baseline]["ratio"], get_best_baseline_ratio(metrics))
    return speed_ups


def format_ratio(ratio: float) -> str:
    """Formats `ratio` with two significant digits."""
    return f"{ratio:#.2g}".rstrip(".")


def plot_speed_ups(path: Path) -> None:
    """Draws the README's bar chart. The bars start at a ratio of 1, so they point left where kgfast is slower."""
    from matplotlib.figure import Figure

    speed_ups = read_speed_ups()
    figure = Figure(figsize=(7.5, 5), layout="constrained")
    axes = figure.subplots()
    colors = {"against the named baseline": "#1f5f99", "against the fastest baseline, compiled or not": "#e69f45"}
    for series_index, (label, color) in enumerate(colors.items()):
        ratios = [pair[series_index] for pair in speed_ups.values()]
        positions = [row + 0.38 * (series_index - 0.5) for row in range(len(speed_ups))]
        axes.barh(positions, [ratio - 1 for ratio in ratios], 0.36, left=1, color=color, label=label)
        for position, ratio in zip(positions, ratios, strict=True):
            axes.text(1.04 * max(ratio, 1), position, f"{format_ratio(ratio)}x", va="center", fontsize=8)
    axes.axvline(1, color="black", linewidth=0.8)
    axes.set_xscale("log", base=2)
    axes.set(xlim=(0.85, 60), ylim=(len(speed_ups) - 0.5, -0.5), xlabel="Baseline's time / kgfast's")
    axes.set_title("Forward plus backward on two CPU cores, with huge pages for all", fontsize=11)
    axes.xaxis.set_major_formatter("{x:g}x")
    axes.set_yticks(range(len(speed_ups)), list(speed_ups), fontsize=9)
    axes.spines[["top", "right", "left"]].set_visible(False)
    axes.tick_params(left=False)
    axes.legend(loc="lower right", frameon=False)
    figure.savefig(path, dpi=110)


def add_arguments(parser: argparse.ArgumentParser) -> None:
    """This command has no arguments."""


def run_benchmark(arguments: argparse.Namespace) -> None:
    sweep_path = get_record_path("speed", "cpu")
    sweep = json.loads(sweep_path.read_text())
    plot_sweep(sweep["environment"], sweep["results"], sweep_path.with_suffix(".png"))
    plot_speed_ups(sweep_path.with_name("speed-ups.png"))
