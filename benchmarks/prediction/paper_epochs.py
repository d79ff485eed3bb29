"""Estimates the time of an epoch of each paper's model at its authors' size, on the native and reference backends.

The estimate is the number of steps times the median time of a few steps. It excludes validation.
"""

import argparse
import statistics
from collections.abc import Iterator
from functools import partial
from pathlib import Path
from typing import NamedTuple

import torch
from common.datasets import add_data_argument, build_task_inputs, read_graph
from common.measurement import CPU, measure_seconds
from common.records import Record, record_measurement

import kgfast
from kgfast.experiments import load_catalogue
from kgfast.experiments.datasets import DATASETS, read_split
from kgfast.train.loop import _run_step
from kgfast.train.task import Task

BACKENDS = ("native", "reference")
# The measurement of a stage ends when it has reached both of these.
MIN_SECONDS = 4
MIN_STEPS = 3


class _Stage(NamedTuple):
    title: str
    model: str
    epoch: int  # the first epoch of this training stage


_DECENTRL_STAGES = [_Stage("decentRL", "dan", 1)]
_NEIGHBOR_T_STAGES = [
    _Stage("LAN", "lan", 1),
    _Stage("stage 2", "neighbor-t", 501),
    _Stage("stage 3", "neighbor-t", 1501),
]
STAGES_BY_EXPERIMENT = {
    "wn18": _DECENTRL_STAGES,
    "wn18rr": _DECENTRL_STAGES,
    "fb15k-237": _DECENTRL_STAGES,
    "wn11-both-5000": _NEIGHBOR_T_STAGES,
    "fb15k-ookb-head-10": _NEIGHBOR_T_STAGES,
}


def _estimate_epoch_seconds(task: Task, epoch: int) -> dict[str, float]:
    """Runs each batch on every backend. The first batch is a warm-up, and is not part of the median."""
    task.begin_epoch(epoch)
    durations: dict[str, list[float]] = {backend: [] for backend in BACKENDS}
    for step_index, batch in enumerate(task.sample_batches()):
        for backend in BACKENDS:
            with kgfast.use_backend(backend):
                durations[backend].append(measure_seconds(partial(_run_step, task, step_index, batch), CPU))
        total_seconds = sum(map(sum, durations.values()))
        if step_index >= MIN_STEPS and total_seconds > MIN_SECONDS:
            break
    return {backend: task.steps_per_epoch * statistics.median(seconds[1:]) for backend, seconds in durations.items()}


def _build_tasks(data_directory: Path) -> Iterator[tuple[str, Task, int]]:
    """Yields the title, the training task and the epoch of each stage of each experiment."""
    for name, stages in STAGES_BY_EXPERIMENT.items():
        experiment = load_catalogue()[name]
        graph = read_graph(read_split(DATASETS[experiment.data], data_directory, experiment.subset).train)
        adjacency, validation = build_task_inputs(graph, CPU)
        for stage in stages:
            torch.manual_seed(0)
            recipe = experiment.build_recipes(stage.model, quick=False)["paper"]
            yield f"{stage.title}, {name}", recipe.build_task(adjacency, validation), stage.epoch


def measure_epochs(data_directory: Path) -> Record:
    record = {}
    for title, task, epoch in _build_tasks(data_directory):
        record[title] = _estimate_epoch_seconds(task, epoch)
        print(title, record[title], flush=True)
    return record


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add_data_argument(parser)


def run_benchmark(arguments: argparse.Namespace) -> None:
    record_measurement("prediction", "paper-epochs", measure_epochs, arguments.data)
