"""The path model. It has no weight for any entity or relation, so its pretrained weights apply to any graph.

For a query `(h, q, ?)`, with the features of rules/features.py and the evidence of ops/rule_evidence.py:

    vector(r, layer) = MLP(features of r, given q)
    state(t)         = relu(W [features of t, evidence for t] + b(q))
    each layer:        m(t) = sum of state(s) * sigmoid(gate . state(s) + 2) * vector(r, layer), over edges s -r-> t
                       state(t) += relu(norm(U [state(t), m(t)]))
    score(t)         = prior . first state(t), plus MLP(last state(t), q) if a path from h reached t

A layer follows only the edges of the entities with the highest gates (ops/follow_paths.py). A score is explained by
triples on short paths to the target: each one's attribution is the decrease of the score when it is masked.
"""

import copy
import dataclasses
import math
from collections.abc import Iterable
from functools import cached_property
from typing import Annotated

import torch
from torch import Tensor, nn

from kgfast._index_ops import rank_within_group
from kgfast.data import KnowledgeGraph
from kgfast.data.edges import Adjacency, Edges
from kgfast.data.splits import estimate_pair_masking_fraction
from kgfast.ops.reference.relation_lists import Queries
from kgfast.prediction.model import (
    FULL_MEMORY_FRACTION,
    InitialWeights,
    MemoryFraction,
    Model,
    PredictionRecipe,
    PredictionTask,
    Scorer,
    Validation,
    WeightedEdges,
)
from kgfast.prediction.models.path_episode import Episode
from kgfast.prediction.models.path_network import PathNetwork
from kgfast.prediction.models.path_scorer import PathScorer
from kgfast.rules.path_search import search_paths
from kgfast.rules.relation_statistics import RelationStatistics
from kgfast.storage.saved_run import SavedRun, add_key_prefix, select_by_prefix
from kgfast.train.recipes import Count, Positive, make_range_validator
from kgfast.train.task import EpochMetrics
from kgfast.train.workers import SINGLE_WORKER, Workers

PathEdgeCount = Annotated[
    int, make_range_validator(16, 1 << 16)
]  # the number of edges that each layer follows for a query

_MAX_HELD_OUT_FRACTION = 1 / 14  # of the triples, in an episode of fine-tuning
_BASELINE_STEPS = 8  # batches that give the loss of an epoch without updates
_WARMUP_STEPS = 30
_MAX_GRADIENT_NORM = 1.0
_MAX_QUERY_ENTITY_EDGES = 64  # that are candidates for an explanation
# The memory of training.
_BYTES_PER_ENTITY = 600
_BYTES_PER_TRIPLE = 250


@dataclasses.dataclass(frozen=True, eq=False, kw_only=True)
class PathModel(Model):
    """The path model on one graph. It scores in canonical ids, so the order in which triples came has no effect."""

    accepts_any_triple = True

    network: PathNetwork
    max_edges: int

    @cached_property
    def _scorer(self) -> PathScorer:
        return PathScorer(self.network, self.name_ordered_graph.statistics, self.max_edges)

    def compute_scores(self, entity: Tensor, relation: Tensor) -> Tensor:
        return self.name_ordered_graph.compute_scores(self._scorer.compute_scores, entity, relation)

    def estimate_cost(self, triples: Tensor, is_ranked: bool) -> Tensor:
        return self._scorer.estimate_cost(triples, is_ranked)

    def add_triples(self, graph: KnowledgeGraph, refresh: bool) -> "PathModel":
        return dataclasses.replace(self, graph=graph)

    def mask_triples(self, is_hidden: Tensor) -> "PathModel":
        visible_graph = dataclasses.replace(self.graph, triples=self.graph.triples[~is_hidden])
        return dataclasses.replace(self, graph=visible_graph)

    def get_inductive_component(self) -> "PathModel":
        return self

    def find_paths(self, entity: int, relation: int, target: int) -> list[Edges]:
        canonical = self.name_ordered_graph
        source_id, target_id = canonical.entity.canonical_ids[[entity, target]].tolist()
        paths = search_paths(
            canonical.statistics, source_id, int(canonical.relation.canonical_ids[relation]), target_id
        )
        return [canonical.restore_graph_ids(path) for path in paths]

    def explain_edges(self, entity: int, relation: int, targets: list[int]) -> list[WeightedEdges]:
        if not targets:
            return []
        candidate_edges = [self.find_candidate_edges(entity, relation, target) for target in targets]
        attributions = self.compute_leave_one_out_drops(entity, relation, targets, candidate_edges)
        return list(zip(candidate_edges, attributions, strict=True))

    def find_candidate_edges(self, entity: int, relation: int, target: int) -> Edges:
        """Returns the edges on short paths from `entity` to `target`, then some of `entity`'s. No triple repeats."""
        paths = self.find_paths(entity, relation, target)
        entity_edges = self.adjacency.subsample_edges(
            self.adjacency.degree.new_tensor([entity]), _MAX_QUERY_ENTITY_EDGES
        )
        edges = Edges(*map(torch.cat, zip(*paths, entity_edges, strict=True)))
        is_first_occurrence = rank_within_group(edges.triple) == 0
        return edges.select_edges(is_first_occurrence)

    def compute_leave_one_out_drops(
        self, entity: int, relation: int, targets: list[int], candidate_edges: list[Edges]
    ) -> list[Tensor]:
        """Returns, for each of `targets`, the decrease of its score when each of its `candidate_edges` is masked.

        If `(entity, relation, target)` is in the graph, it is masked throughout, and so explained as if it were absent.
        """
        canonical = self.name_ordered_graph
        query_entity = canonical.entity.canonical_ids[[entity]]
        query_relation = canonical.relation.canonical_ids[[relation]]
        target_ids = canonical.entity.canonical_ids[targets]
        known = canonical.statistics.adjacency.get_target_edges(query_entity, query_relation)

        # A mask is a pair of triple indices, with -1 for none: a candidate, and the target's own triple. Each target
        # has `[1 + candidates, 2]` masks, of which the first masks no candidate.
        no_triple = target_ids.new_tensor([-1])
        masks_by_target = []
        for target_id, edges in zip(target_ids, candidate_edges, strict=True):
            target_triple = torch.cat([known.triple[known.neighbor == target_id], no_triple])[0]
            candidate_triples = torch.cat([no_triple, canonical.get_canonical_triple_index(edges.triple)])
            masks_by_target.append(torch.stack([candidate_triples, target_triple.expand_as(candidate_triples)], 1))

        # Repeat the query once for each distinct mask. `scores` is `[targets, distinct masks]`.
        masks, mask_index = torch.cat(masks_by_target).unique(dim=0, return_inverse=True)
        queries = Queries(query_entity.expand(len(masks)), query_relation.expand(len(masks)), masks)
        scores = torch.cat([search.scores[:, target_ids] for search in self._scorer.run_searches(queries)]).T

        mask_index_by_target = mask_index.split([len(target_masks) for target_masks in masks_by_target])
        return [
            target_scores[index[0]] - target_scores[index[1:]]
            for target_scores, index in zip(scores, mask_index_by_target, strict=True)
        ]

    def export_tensors(self) -> dict[str, Tensor]:
        return add_key_prefix("paths", self.network.state_dict()) | {"trained": torch.tensor(self.num_trained_entities)}


@dataclasses.dataclass(frozen=True, kw_only=True)
class PathRecipe(PredictionRecipe):
    """The settings for fine-tuning the pretrained path model."""

    path_edges: PathEdgeCount = 1024
    held_out: Count = 12288  # triples in an episode, at most
    batch_size: Count = 32
    learning_rate: Positive = 0.002
    max_epochs: Count = 9
    patience: Count = 4  # epochs without a better validation metric before training stops

    def estimate_training_bytes(
        self,
        num_entities: int,
        num_relations: int,
        num_triples: int,
        memory_fraction: MemoryFraction = FULL_MEMORY_FRACTION,
    ) -> int:
        return _BYTES_PER_ENTITY * num_entities + _BYTES_PER_TRIPLE * num_triples

    def build_task(self, adjacency: Adjacency, validation: Validation, workers: Workers = SINGLE_WORKER) -> "PathTask":
        return PathTask(adjacency, validation, self)

    def build_model(
        self, graph: KnowledgeGraph, network: PathNetwork, num_trained_entities: int | None = None
    ) -> PathModel:
        """Returns the model with `network` on `graph`. By default, all entities count as trained."""
        return PathModel(
            graph=graph,
            num_trained_entities=num_trained_entities or len(graph.entities),
            device=network.for_goal.weight.device,
            network=network,
            max_edges=self.path_edges,
        )

    def restore_model(self, graph: KnowledgeGraph, run: SavedRun, device: torch.device) -> PathModel:
        network = PathNetwork.load_weights(select_by_prefix("paths", run.tensors), device)
        return self.build_model(graph, network, int(run.tensors["trained"]))


class PathTask(PredictionTask):
    """Fine-tunes the pretrained weights, with one episode in each epoch.

    Unless `epochs` is 1, the first epoch is a *baseline epoch*, which validates the initial weights without updating
    them. The best epoch is therefore never worse on the validation triples than those weights.
    """

    def __init__(self, adjacency: Adjacency, validation: Validation, recipe: PathRecipe) -> None:
        self._statistics = RelationStatistics(adjacency)
        self._validation = validation
        self._recipe = recipe
        self._parallel_drop_fraction = estimate_pair_masking_fraction(adjacency, validation.true_triples)
        self._held_out_count = min(recipe.held_out, math.ceil(_MAX_HELD_OUT_FRACTION * len(adjacency.triples)))
        self._num_baseline_epochs = 0 if recipe.epochs == 1 else 1

        self._best_network = PathNetwork.load_weights(None, adjacency.degree.device)
        self._live_network = copy.deepcopy(self._best_network).requires_grad_()
        self.module = nn.ModuleDict({"live": self._live_network, "best": self._best_network})
        self.optimizer = torch.optim.Adam(self._live_network.parameters(), fused=True)
        self.epochs = recipe.epochs or (recipe.max_epochs if len(validation.true_triples) else 1)
        self.max_epochs_without_improvement = None if recipe.epochs else recipe.patience
        self.steps_per_epoch = math.ceil(2 * self._held_out_count / recipe.batch_size)

    def load_initial_weights(self, initial_weights: InitialWeights) -> None:
        state_dict = select_by_prefix("paths", initial_weights.tensors)
        if state_dict:
            self._live_network.load_state_dict(state_dict)
            self.store_best_weights()

    def begin_epoch(self, epoch: int) -> None:
        self._is_baseline_epoch = epoch <= self._num_baseline_epochs

    def sample_batches(self) -> Iterable[Tensor]:
        self._episode = Episode(
            self._live_network,
            self._statistics.adjacency,
            self._held_out_count,
            self._recipe.path_edges,
            self._parallel_drop_fraction,
        )
        batch_count = max(min(self.steps_per_epoch, len(self._episode)), 1)
        batches = self._episode.shuffle_examples().tensor_split(batch_count)
        return batches[:_BASELINE_STEPS] if self._is_baseline_epoch else batches

    def loss(self, batch: Tensor) -> Tensor:
        if not len(batch):
            return 0 * self._live_network.for_goal.bias.sum()  # a zero that supports `backward`
        return self._episode.loss(batch)

    def update_weights(self, step: int) -> None:
        if self._is_baseline_epoch:
            return
        # The learning rate has a linear warm-up, and decays linearly to 0 over the steps after the baseline epoch.
        skipped_steps = self._num_baseline_epochs * self.steps_per_epoch
        completed_steps = step - skipped_steps
        total_steps = self.epochs * self.steps_per_epoch - skipped_steps
        warmup_factor = min((completed_steps + 1) / _WARMUP_STEPS, 1)
        decay_factor = 1 - completed_steps / total_steps
        self.optimizer.param_groups[0]["lr"] = self._recipe.learning_rate * warmup_factor * decay_factor
        nn.utils.clip_grad_norm_(self._live_network.parameters(), _MAX_GRADIENT_NORM)
        self.optimizer.step()

    def compute_validation_metrics(self) -> EpochMetrics:
        return self._validation(PathScorer(self._live_network, self._statistics, self._recipe.path_edges))

    def store_best_weights(self) -> None:
        self._best_network.load_state_dict(self._live_network.state_dict())

    def build_best_scorer(self) -> Scorer:
        return PathScorer(self._best_network, self._statistics, self._recipe.path_edges)

    def build_model(self, graph: KnowledgeGraph) -> PathModel:
        return self._recipe.build_model(graph, self._best_network)
