"""The recipes of LAN (Wang et al., arXiv:1811.01399) and of its MEAN and LSTM baselines.

They differ only in the aggregator, a layer from `kgfast.nn`. The score and the loss are in translation.py.
"""

import dataclasses
from typing import Annotated, Any

import torch
from torch import Tensor

from kgfast.data.edges import Adjacency
from kgfast.errors import InputError
from kgfast.graph import build_trusted_graph
from kgfast.nn import LAN, Aggregator, LogicRules
from kgfast.nn.aggregator import POOLINGS
from kgfast.prediction.models.translation import TranslationRecipe
from kgfast.train.recipes import Count, make_choice_validator, make_range_validator

DEFAULT_ATTENTION_DIM = 32
PAPER_ATTENTION_DIM = 200
_MAX_COUNTED_EDGES = 1 << 21  # in a larger graph, rule confidences are estimated on a sample of the entities


@dataclasses.dataclass(frozen=True, kw_only=True)
class MeanRecipe(TranslationRecipe):
    pooling: Annotated[str, make_choice_validator(*POOLINGS)] = "mean"

    def build_aggregator(self, adjacency: Adjacency) -> Aggregator:
        return Aggregator(self.dim, 2 * adjacency.num_relations, self.transition, self.pooling)


@dataclasses.dataclass(frozen=True, kw_only=True)
class LSTMRecipe(TranslationRecipe):
    # An LSTM does not generalise to sequences that are much longer than those in training.
    most_neighbors: Annotated[int, make_range_validator(1, 4096)] = 64

    def build_aggregator(self, adjacency: Adjacency) -> Aggregator:
        return Aggregator(self.dim, 2 * adjacency.num_relations, self.transition, "lstm")


@dataclasses.dataclass(frozen=True, kw_only=True)
class LANRecipe(TranslationRecipe):
    family = "lan"

    attention_dim: Count = DEFAULT_ATTENTION_DIM

    @classmethod
    def get_paper_settings(cls, task: str) -> dict[str, Any]:
        return super().get_paper_settings(task) | {"attention_dim": PAPER_ATTENTION_DIM}

    def build_aggregator(self, adjacency: Adjacency) -> LAN:
        return build_lan(adjacency, self, self.attention_dim)


def build_lan(adjacency: Adjacency, recipe: TranslationRecipe, attention_dim: int) -> LAN:
    """Returns an untrained LAN layer, with logic rules counted in `adjacency`."""
    entities = _sample_counted_entities(adjacency)
    edges = adjacency.get_incident_edges(entities)
    size = (adjacency.num_entities, len(entities))
    graph = build_trusted_graph(edges.neighbor, edges.row, size, edges.relation, 2 * adjacency.num_relations)
    try:
        rules = LogicRules(graph, damp_own=not recipe.hide_edge)
    except ValueError as error:
        raise InputError(f"{error}. Are the columns in the order head, relation, tail?") from None
    return LAN(recipe.dim, rules, attention_dim, recipe.transition, recipe.neighbors)


def _sample_counted_entities(adjacency: Adjacency) -> Tensor:
    """Returns the ids of all entities or, in a large graph, of a sample with about `_MAX_COUNTED_EDGES` edges."""
    device = adjacency.degree.device
    if len(adjacency) <= _MAX_COUNTED_EDGES:
        return torch.arange(adjacency.num_entities, device=device)
    is_sampled = (torch.rand(adjacency.num_entities) < _MAX_COUNTED_EDGES / len(adjacency)).to(device)
    # Add both endpoints of one random triple per relation, so that a relation of only a few hubs gets rules too.
    ptr, order = adjacency.by_relation
    triple_counts = ptr.diff()
    offsets = torch.randint(2**62, triple_counts.shape).to(device) % triple_counts.clamp(min=1)
    triple_ids = order[(ptr[:-1] + offsets)[triple_counts > 0]]
    is_sampled[adjacency.triples[triple_ids, ::2]] = True
    return is_sampled.nonzero()[:, 0]
