"""The registry of link prediction models."""

from collections.abc import Callable, Mapping

import torch

from kgfast.data import KnowledgeGraph
from kgfast.prediction.model import Model, PredictionRecipe
from kgfast.prediction.models import auto, dan, decentrl, lan, neighbor_t, path_network, paths
from kgfast.train.resources import require_memory

# Maps a model's name to a function that takes "prediction" or "classification" and returns the recipes by name.
MODELS: dict[str, Callable[[str], Mapping[str, PredictionRecipe]]] = {
    "auto": lambda task: {"default": auto.AutoRecipe()},
    "dan": lambda task: {"default": dan.DANRecipe(), "paper": decentrl.DecentRLRecipe(log_uniform=True)},
    "paths": lambda task: {"default": paths.PathRecipe()},
    "lan": lan.LANRecipe.build_presets,
    "neighbor-t": neighbor_t.NeighborTRecipe.build_presets,
    "mean": lan.MeanRecipe.build_presets,
    "lstm": lan.LSTMRecipe.build_presets,
}


def build_recipes(model: str, task: str) -> dict[str, PredictionRecipe]:
    """Returns the recipes of `model` for `task`, by name."""
    return dict(MODELS[model](task))


def load_pretrained_model(graph: KnowledgeGraph, device: torch.device) -> Model:
    """Returns the path model on `graph`, with the pretrained weights."""
    recipe = paths.PathRecipe()
    required_bytes = recipe.estimate_training_bytes(len(graph.entities), len(graph.relations), len(graph.triples))
    require_memory(required_bytes, device, "use fewer triples or a larger machine")
    return recipe.build_model(graph, path_network.PathNetwork.load_weights(None, device))
