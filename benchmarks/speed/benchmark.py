"""Times the ops, the layers and a training step of each model, compared with their baselines.

By default, each op is measured at its base shape, and then with one setting varied at a time. With any of --graph,
--width, --heads, --dtype and --threads, it is measured at every combination of their values instead.
"""

import argparse
import functools
import importlib.util
import json
import multiprocessing
import os
import sys
import warnings
from collections.abc import Iterator
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path

import torch
import torch_geometric
from common.measurement import measure_copy_bandwidth
from common.records import Record, describe_environment

from speed import launch_shapes, training_step
from speed.graphs import DEFAULT_GENERATED_GRAPH, GENERATED_GRAPHS, PUBLIC_GRAPHS, load_edges
from speed.harness import Case, measure_case
from speed.layers import dan_layer, pyg_layers, rgcn_layer
from speed.ops import edge_scores, info_nce, neighbor_aggregate, neighbor_attention, segment_softmax
from speed.plots import plot_sweep
from speed.shapes import Shape, build_grid, build_sweep
from speed.summary import format_hardware, format_result

# Each of these modules defines `BASE_SHAPE`; `SWEPT_FIELDS`, the fields of `Shape` that it varies; and
# `build_cases(shape, edges, include_slow)`, where `include_slow` adds the baselines that take long to compile or run.
OPS_AND_LAYERS = {
    "neighbor_attention": neighbor_attention,
    "neighbor_aggregate": neighbor_aggregate,
    "edge_scores": edge_scores,
    "segment_softmax": segment_softmax,
    "info_nce": info_nce,
    "pyg_layers": pyg_layers,
    "rgcn_layer": rgcn_layer,
    "dan_layer": dan_layer,
}
_CASE_MODULES = OPS_AND_LAYERS | {"launch_shapes": launch_shapes}
_ALLOCATORS = {"default": "0", "huge-pages": "1"}  # the value of THP_MEM_ALLOC_ENABLE


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "--only",
        nargs="+",
        choices=[*_CASE_MODULES, "training_step"],
        default=[*OPS_AND_LAYERS, "training_step"],
        help="what to measure; default: all but launch_shapes",
    )
    parser.add_argument(
        "--data",
        type=Path,
        default=os.environ.get("KGFAST_DATA"),
        help="the directory of the public data sets; default: $KGFAST_DATA, or else generated graphs",
    )
    parser.add_argument("--device", type=torch.device, default="cpu")
    parser.add_argument("--graph", nargs="+", choices=PUBLIC_GRAPHS + GENERATED_GRAPHS)
    parser.add_argument("--dtype", nargs="+", choices=["float32", "bfloat16", "float16"])
    parser.add_argument("--width", nargs="+", type=int, help="the channels of all heads together")
    parser.add_argument("--heads", nargs="+", type=int)
    parser.add_argument("--threads", nargs="+", type=int)
    parser.add_argument("--allocator", nargs="+", choices=_ALLOCATORS, help="default: both on a CPU")
    parser.add_argument(
        "--slow-baselines",
        choices=["first", "all", "none"],
        default="first",
        help="the shapes of each op at which torch.compile, index_add_ and linear_cross_entropy also run",
    )
    parser.add_argument("--rounds", type=int, default=15, help="the maximum number of timed calls per implementation")
    parser.add_argument("--seconds", type=float, default=0.5, help="the time budget per implementation and pass")
    parser.add_argument("--out", type=Path, help="the JSON file for the results; their plot gets the suffix .png")


def _build_cases(arguments: argparse.Namespace) -> Iterator[tuple[Case, Record]]:
    """Yields each selected case with its metadata: its shape, and the fields that differ from the base shape.

    It sets torch's thread count for the case that it yields.
    """
    grid_values = {field: getattr(arguments, field) for field in Shape._fields if getattr(arguments, field)}
    get_edges = functools.cache(lambda name: load_edges(name, arguments.data, arguments.device))
    for module in [_CASE_MODULES[name] for name in arguments.only if name in _CASE_MODULES]:
        base = module.BASE_SHAPE
        if not arguments.data:
            base = base._replace(graph=DEFAULT_GENERATED_GRAPH)
        if grid_values:
            shapes = build_grid(base, ("graph", *module.SWEPT_FIELDS), grid_values)
        else:
            shapes = build_sweep(base, module.SWEPT_FIELDS)

        for index, shape in enumerate(shapes):
            if shape.graph in PUBLIC_GRAPHS and not arguments.data:
                continue
            torch.set_num_threads(shape.threads)
            torch.compiler.reset()
            varied = {field: value for field, value in shape._asdict().items() if value != getattr(base, field)}
            include_slow = arguments.slow_baselines == "all" or (arguments.slow_baselines == "first" and index == 0)
            for case in module.build_cases(shape, get_edges(shape.graph), include_slow):
                yield case, {"shape": shape._asdict(), "varied": varied}

    if "training_step" in arguments.only:
        torch.set_num_threads(Shape().threads)
        for case in training_step.build_cases(arguments.data, arguments.device):
            yield case, {"varied": {}}


def _measure_cases(arguments: argparse.Namespace, allocator: str) -> list[Record]:
    warnings.filterwarnings("ignore", "Sparse CSR tensor support")
    torch.manual_seed(0)
    results = []
    for case, metadata in _build_cases(arguments):
        copy_bandwidth = measure_copy_bandwidth(arguments.device, torch.get_num_threads())
        metrics = measure_case(case, arguments.rounds, arguments.seconds)
        result = {"allocator": allocator, **metrics, **metadata, "copy_gb_per_s": round(copy_bandwidth / 1e9, 1)}
        print(format_result(result), flush=True)
        results.append(result)
    return results


def save_results(environment: Record, results: list[Record], path: Path) -> None:
    """Writes the record with one line per result, and its plot if matplotlib is installed."""
    lines = ",\n".join(map(json.dumps, results))
    path.write_text(f'{{"environment": {json.dumps(environment)}, "results": [\n{lines}\n]}}\n')
    if importlib.util.find_spec("matplotlib"):
        plot_sweep(environment, results, path.with_suffix(".png"))


def run_benchmark(arguments: argparse.Namespace) -> None:
    for name in arguments.graph or ():
        if name in PUBLIC_GRAPHS and not arguments.data:
            sys.exit(f"--graph {name} requires --data or KGFAST_DATA")
    environment = {
        "device": str(arguments.device),
        "torch_geometric": torch_geometric.__version__,
        **describe_environment(),
    }
    is_cuda = arguments.device.type == "cuda"
    unavailable_reason = environment["cuda_reason" if is_cuda else "native_reason"]
    if unavailable_reason:
        sys.exit(f"The native kernels cannot run: {unavailable_reason}")

    results = []
    for allocator in arguments.allocator or (["default"] if is_cuda else _ALLOCATORS):
        print(f"{format_hardware(environment)}; {allocator} allocator", flush=True)
        # torch reads this variable only once, so each allocator needs a new process.
        os.environ["THP_MEM_ALLOC_ENABLE"] = _ALLOCATORS[allocator]
        with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as pool:
            results += pool.submit(_measure_cases, arguments, allocator).result()
        if arguments.out:
            save_results(environment, results, arguments.out)
