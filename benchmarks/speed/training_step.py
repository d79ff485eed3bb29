"""One training step of each model, on the native kernels and on the reference implementations.

A step includes neighbour and negative sampling, and the optimiser's update.
"""

from collections.abc import Iterator, Sequence
from functools import partial
from pathlib import Path

import torch
from common.datasets import build_task_inputs, read_graph
from torch import Tensor

import kgfast
from kgfast.alignment.graph_pair import SIDES, GraphPair
from kgfast.data.synthetic import generate_graph_pair
from kgfast.experiments import load_catalogue
from kgfast.experiments.datasets import read_dbp15k
from kgfast.io import PAIRS, read_rows
from kgfast.prediction.models import MODELS, build_recipes
from kgfast.train.recipes import resolve_recipe
from kgfast.train.task import Task
from speed.graphs import read_public_graph
from speed.harness import KGFAST, Case

NUM_GENERATED_ENTITIES = 15_000


def _build_step_case(name: str, task: Task) -> Case:
    task.begin_epoch(1)
    batch = next(iter(task.sample_batches()))
    weights = [weight for group in task.optimizer.param_groups for weight in group["params"] if weight.requires_grad]

    def compute_loss(backend: str) -> Tensor:
        torch.manual_seed(0)  # both backends must draw the same samples
        with kgfast.use_backend(backend):
            return task.loss(batch)

    def apply_gradients(gradients: Sequence[Tensor | None]) -> None:
        for weight, gradient in zip(weights, gradients, strict=True):
            weight.grad = None if gradient is None else gradient.contiguous()
        task.update_weights(0)
        task.optimizer.zero_grad()

    implementations = {KGFAST: partial(compute_loss, "native"), "eager torch": partial(compute_loss, "reference")}
    return Case(f"step of {name}", (), implementations, weights=weights, update_weights=apply_gradients, tolerance=0.02)


def build_cases(data_directory: Path | None, device: torch.device) -> Iterator[Case]:
    """Yields the alignment models on DBP15K ZH-EN at width 128, and then the prediction models on FB15K-237.

    Without `data_directory`, both use generated graphs.
    """
    split = read_dbp15k(data_directory) if data_directory else generate_graph_pair(entities=NUM_GENERATED_ENTITIES)
    graph_pair = GraphPair(read_graph(split.left), read_graph(split.right))
    known_pairs = graph_pair.lookup_ids(read_rows(split.known, PAIRS, "pairs"), SIDES, None)[0]
    for recipe_name, recipe in load_catalogue()["dbp15k-zh-en"].build_recipes(None, quick=True).items():
        yield _build_step_case(f"align, {recipe_name}", recipe.build_task(graph_pair, known_pairs, device))

    graph = read_public_graph("fb15k-237", data_directory) if data_directory else graph_pair.left
    adjacency, validation = build_task_inputs(graph, device)
    # The `path-model` benchmark times the path model, which "auto" includes.
    configurations = [(model, "default", {}) for model in MODELS if model not in ("auto", "paths")]
    configurations.append(("dan", "paper", {"dim": 128}))
    for model, recipe_name, settings in configurations:
        # With one epoch, Neighbor-T trains only its stage 3, in which both aggregators run.
        recipe = resolve_recipe(build_recipes(model, "prediction"), recipe_name, None, settings | {"epochs": 1})
        yield _build_step_case(f"{model}, {recipe_name}", recipe.build_task(adjacency, validation))
