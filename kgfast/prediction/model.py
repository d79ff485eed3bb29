"""The interface between the predictor and a link prediction model.

A *query* is `(entity, relation, ?)`, and its *target* is the entity that completes it. Relation ids are *directed*:
`r + num_relations` is the inverse of `r`, so a query with an inverse relation predicts the head of a triple.

A model has three classes: a `PredictionRecipe` (settings), a `PredictionTask` (training) and a `Model` (inference).
It needs no embedding table. Models that have one build on `embedding_model.py` and `embedding_training.py`.
"""

import math
from abc import ABC, abstractmethod
from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from typing import ClassVar, NamedTuple, Self

import torch
from torch import Tensor

from kgfast.data import KnowledgeGraph
from kgfast.data.edges import Adjacency, Edges, add_inverse_triples
from kgfast.data.removal import IdMapping, RemovalResult
from kgfast.errors import InputError
from kgfast.rules.missing_link_rates import MissingLinkEstimator
from kgfast.rules.name_order import NameOrderedGraph
from kgfast.storage.saved_run import SavedRun
from kgfast.train.recipes import Count, Recipe
from kgfast.train.task import EpochMetrics, Task
from kgfast.train.workers import SINGLE_WORKER, Workers

# Edges and their attributions: by how much a score decreases when each edge is left out.
WeightedEdges = tuple[Edges, Tensor]


def check_scores(scores: Tensor) -> Tensor:
    """Returns `scores` `[queries, entities]`, or raises `FloatingPointError` if one is not finite."""
    # A row's sum is finite only if all its scores are, and summing is faster than testing each score.
    if not scores.sum(1).isfinite().all():
        raise FloatingPointError("a score is NaN or infinite, so it cannot be ranked")
    return scores


class Scorer(ABC):
    """Scores queries and triples on one graph."""

    adjacency: Adjacency

    @cached_property
    def missing_link_rates(self) -> MissingLinkEstimator:
        """The estimated rate of missing links for each entity and relation."""
        return MissingLinkEstimator(self.adjacency)

    @abstractmethod
    def compute_scores(self, entity: Tensor, relation: Tensor) -> Tensor:
        """Returns a new `[queries, entities]` tensor. It is fastest if queries with the same relation are adjacent."""

    def score_triples(self, triples: Tensor) -> Tensor:
        """Returns a score for each of `triples` `[T, 3]`. Scores of triples with the same relation are comparable.

        Logits of different queries are not comparable, so the default is the mean of the filtered log-probabilities
        of the tail and of the head.
        """
        adjacency = self.adjacency
        entity, relation, target = add_inverse_triples(triples, adjacency.num_relations).T
        log_probabilities = torch.empty(len(entity), device=entity.device)
        order = relation.argsort(stable=True)
        for tile in adjacency.split_into_query_tiles(entity[order]):
            rows = order[tile]
            scores = self.compute_scores(entity[rows], relation[rows])
            known = adjacency.get_target_edges(entity[rows], relation[rows])
            other_targets = known.select_edges(known.neighbor != target[rows][known.row])
            other_targets.mask_scores(scores)
            log_probabilities[rows] = scores.log_softmax(1).gather(1, target[rows][:, None])[:, 0]
        return log_probabilities.view(2, len(triples)).mean(0)

    def estimate_cost(self, triples: Tensor, is_ranked: bool) -> Tensor:
        """Estimates the cost, in dot products, that each triple adds when `triples` are evaluated in order.

        `is_ranked` selects ranking against all entities, as opposed to classification.
        """
        return torch.full((len(triples),), 2 * self.adjacency.num_entities)


@dataclass(frozen=True, eq=False, kw_only=True)
class Model(Scorer):
    """A trained model and the graph that it predicts on. It is immutable: an update returns a new model."""

    # If false, an added triple must have a trained relation and be connected to a trained entity.
    accepts_any_triple: ClassVar[bool] = False

    graph: KnowledgeGraph
    num_trained_entities: int  # entities with a lower id were in the training graph
    device: torch.device
    vectors: Tensor | None = None  # [entities, width], for `Predictor.embed`; scoring does not use them
    mix: dict[str, float] | None = None  # for an ensemble; see `Predictor.mix`

    @cached_property
    def adjacency(self) -> Adjacency:  # type: ignore[override]
        return Adjacency(self.graph.triples.to(self.device), len(self.graph.entities), len(self.graph.relations))

    @cached_property
    def name_ordered_graph(self) -> NameOrderedGraph:
        """The graph with ids in name order, so that its statistics do not depend on the order of insertion."""
        return NameOrderedGraph(self.graph, self.adjacency)

    @abstractmethod
    def add_triples(self, graph: KnowledgeGraph, refresh: bool) -> "Model":
        """Returns a model on `graph`, whose entities, relations and triples start with those of `self.graph`.

        With `refresh`, trained entities are encoded from their new edges too.
        """

    @abstractmethod
    def mask_triples(self, is_hidden: Tensor) -> "Model":
        """Returns a model with the same ids that does not see the triples where `is_hidden` `[triples]` is true.

        Use it to score triples of the graph, whose own edges would otherwise leak the label.
        """

    @abstractmethod
    def explain_edges(self, entity: int, relation: int, targets: list[int]) -> list[WeightedEdges]:
        """Returns the edge attributions of each of `targets` for the query `(entity, relation, ?)`."""

    @abstractmethod
    def export_tensors(self) -> dict[str, Tensor]:
        """Returns the tensors that the recipe restores the model from. `vectors` must have the key "vectors"."""

    def remove_triples(self, removal: RemovalResult) -> Self:
        """Returns a model on `removal.graph`, without the embeddings of entities that `removal` deleted.

        Entity ids change. To hide triples during evaluation and keep the ids, use `mask_triples`.
        """
        return replace(
            self,
            graph=removal.graph,
            num_trained_entities=int(removal.is_entity_kept[: self.num_trained_entities].sum()),
        )

    def get_inductive_component(self) -> "Model | None":
        """Returns the component, if any, whose weights memorise no triple, so that masking one hides it entirely."""
        return None

    def find_paths(self, entity: int, relation: int, target: int) -> list[Edges]:
        """Returns the paths from `entity` to `target` that explain its score. `Edges.row` is each step's source."""
        return []

    def has_vectors(self, entities: Tensor) -> Tensor:
        """Returns whether each entity's row of `vectors` is valid."""
        return torch.ones_like(entities, dtype=torch.bool)

    def has_neighbors(self, entities: Tensor) -> Tensor:
        """Returns whether each entity has an edge that the model can use."""
        return self.adjacency.degree[entities] > 0


class Validation(ABC):
    """Computes the validation metric between epochs."""

    true_triples: Tensor  # [V, 3]: the validation triples that are labelled true
    candidates: Tensor | None = None  # entity ids; a scorer with costly candidates may rank all other entities last

    @abstractmethod
    def __call__(self, scorer: Scorer) -> EpochMetrics: ...

    @abstractmethod
    def evaluate_mixtures(self, first: Scorer, second: Scorer, weights: Sequence[float]) -> list[float]:
        """Returns the metric of `(1 - weight) * first + weight * second` for each of `weights`.

        The list is empty if there are no validation triples.
        """


class InitialWeights(NamedTuple):
    """The weights of a previous run, for a warm start."""

    tensors: dict[str, Tensor]  # under the keys of a saved run
    previous_ids: IdMapping  # the previous id, or -1, of each entity and relation of the training graph


class MemoryFraction(NamedTuple):
    """The fractions of the sharded embedding tables and of the memory-mapped graph that one worker holds."""

    tables: float
    graph: float


FULL_MEMORY_FRACTION = MemoryFraction(tables=1, graph=1)


class PredictionTask(Task):
    """The training of one model. After the last epoch, `fit` calls the last three methods in order."""

    def load_initial_weights(self, initial_weights: InitialWeights) -> None:
        """Initialises the weights from a previous run, before the first epoch."""
        raise InputError("this model does not support a warm start from an earlier run")

    def finish_training(self, epoch_count: int, progress: bool | None) -> None:
        """Does any short work after `epoch_count` epochs. It is not checkpointed, so a resumed run repeats it."""

    @abstractmethod
    def build_best_scorer(self) -> Scorer:
        """Returns a scorer with the best epoch's weights, on the training graph."""

    @abstractmethod
    def build_model(self, graph: KnowledgeGraph) -> Model:
        """Returns the model with the best epoch's weights on `graph`, which includes the held-out triples.

        The task may release its state, so it must not be used afterwards.
        """


@dataclass(frozen=True, kw_only=True)
class PredictionRecipe(Recipe, ABC):
    """A model's settings. It builds the training task, and restores the model from a saved run."""

    max_validation_triples: ClassVar[int] = (
        3000  # validation triples; ranking more would take about as long as an epoch
    )
    # A warm start keeps the previous run's settings if both recipes have the same family.
    family: ClassVar[str | None] = None

    epochs: Count | None = None
    max_epochs: Count = 1

    def is_compatible_with(self, other: "PredictionRecipe") -> bool:
        """Returns whether a warm start with this recipe keeps the settings of a run with the recipe `other`."""
        return type(self) is type(other) or (self.family is not None and self.family == other.family)

    def scale_epochs(self, fraction: float) -> Self:
        """Returns the recipe with `fraction` of the epochs, for a warm start."""
        epochs = None if self.epochs is None else math.ceil(fraction * self.epochs)
        return replace(self, epochs=epochs, max_epochs=max(round(fraction * self.max_epochs), 1))

    @abstractmethod
    def estimate_training_bytes(
        self,
        num_entities: int,
        num_relations: int,
        num_triples: int,
        memory_fraction: MemoryFraction = FULL_MEMORY_FRACTION,
    ) -> int:
        """Returns a low estimate of the memory that one worker needs for training."""

    @abstractmethod
    def build_task(
        self, adjacency: Adjacency, validation: Validation, workers: Workers = SINGLE_WORKER
    ) -> PredictionTask:
        """Returns the task that trains on `adjacency`. It may shard its weights among `workers`."""

    @abstractmethod
    def restore_model(self, graph: KnowledgeGraph, run: SavedRun, device: torch.device) -> Model:
        """Returns the model that is saved in `run`."""
