"""The settings, loss and training that the translation models share: `lan`, `neighbor-t`, `mean` and `lstm`.

They aggregate the neighbours of both endpoints, and score with TransE. The equations are numbered as in Neighbor-T's
paper. With `v_h` aggregated for the relation q, and `v_t` for its inverse:

    score(h, q, t) = -|unit(v_h) + unit(r_q) - unit(v_t)|_1                                                (15)
    loss = sum_k softmax_k(hardness * score(negative_k)) relu(margin - score(true) + score(negative_k))    (16)

As in LAN's code, the same loss is added for the raw embeddings.
"""

import dataclasses
from abc import abstractmethod
from collections.abc import Iterator
from typing import Annotated, Any, Self

import torch
from torch import Tensor
from torch.nn.functional import normalize

from kgfast.data import KnowledgeGraph
from kgfast.data.edges import Adjacency
from kgfast.nn import Aggregator, NeighborT
from kgfast.nn.transition import TRANSITIONS
from kgfast.prediction.embedding_model import EmbeddingModel
from kgfast.prediction.embedding_training import (
    EmbeddingTask,
    OptimizerSettings,
    Schedule,
    estimate_embedding_training_bytes,
    restore_embedding_model,
)
from kgfast.prediction.model import FULL_MEMORY_FRACTION, MemoryFraction, PredictionRecipe, Validation
from kgfast.prediction.models.smoothing import smooth_embeddings
from kgfast.prediction.models.translation_batches import (
    QueryGroups,
    sample_group_batches,
    sample_neighborhoods,
    sample_query_groups,
)
from kgfast.prediction.models.translation_network import AggregatorLayer, TranslationNetwork
from kgfast.storage.saved_run import SavedRun
from kgfast.train.recipes import Count, Positive, Switch, Weight, make_choice_validator, make_range_validator
from kgfast.train.tables import TableReader, compact_table
from kgfast.train.task import EpochMetrics
from kgfast.train.workers import SINGLE_WORKER, Workers

_ANNEALED_SCHEDULE = Schedule(
    warm_up_steps=30, has_linear_decay=True, second_moment_decay=0.98, averaging_fraction=1 / 8, min_steps_per_epoch=48
)
_CLASSIFICATION_SETTINGS: dict[str, Any] = {
    "dim": 256,
    "neighbors": 64,
    "margin": 300.0,
    "hardness": 0.3,
    "smoothing": 256,
    "negatives": 8,
    "max_epochs": 6,
    "validate_every": 1,
}
_PAPER_SETTINGS: dict[str, Any] = {
    "dim": 100,
    "neighbors": 64,
    "most_neighbors": 64,
    "reach": False,
    "hide_edge": False,
    "hardness": 0.0,
    "smoothing": 0,
    "learning_rate": 0.001,
    "anneal": False,
    "max_epochs": 500,
    "batch_size": 512,
    "group_size": 1,
    "negatives": 1,
}
_PAPER_SETTINGS_BY_TASK: dict[str, dict[str, Any]] = {
    "prediction": {"margin": 1.0, "validate_every": 50},
    "classification": {"margin": 300.0, "penalty": 0.001, "validate_every": 1},
}


@dataclasses.dataclass(frozen=True, kw_only=True)
class TranslationRecipe(PredictionRecipe):
    """A subclass provides the aggregator. docs/recipes.md describes each setting."""

    max_validation_triples = 1000  # validation encodes every candidate again for each relation among these triples

    max_epochs: Count = 20
    dim: Count = 200
    learning_rate: Positive = 0.01
    weight_decay: Weight = 0.0
    batch_size: Count = 1024
    transition: Annotated[str, make_choice_validator(*TRANSITIONS)] = "projection"
    neighbors: Annotated[int, make_range_validator(1, 1024)] = 32
    most_neighbors: Annotated[int, make_range_validator(1, 4096)] = 1024
    reach: Switch = True
    hide_edge: Switch = True
    margin: Positive = 8.0
    hardness: Weight = 1.0
    penalty: Weight = 0.0
    smoothing: Annotated[int, make_range_validator(0, 10_000)] = 8
    anneal: Switch = True
    group_size: Count = 32
    negatives: Count = 32
    corrupt: Annotated[str, make_choice_validator("either", "head", "tail")] = "either"
    validate_every: Count = 5

    @classmethod
    def build_presets(cls, task: str) -> dict[str, Self]:
        """Returns the recipes "default" and "paper" for `task`."""
        default_settings = _CLASSIFICATION_SETTINGS if task == "classification" else {}
        return {"default": cls(**default_settings), "paper": cls(**cls.get_paper_settings(task))}

    @classmethod
    def get_paper_settings(cls, task: str) -> dict[str, Any]:
        """Returns the settings of the authors' code for `task`."""
        return _PAPER_SETTINGS | _PAPER_SETTINGS_BY_TASK[task]

    @abstractmethod
    def build_aggregator(self, adjacency: Adjacency) -> AggregatorLayer: ...

    def build_network(self, adjacency: Adjacency) -> TranslationNetwork:
        return TranslationNetwork(
            adjacency.num_relations,
            self.build_aggregator(adjacency),
            dim=self.dim,
            max_neighbors=self.most_neighbors,
            uses_new_neighbors=self.reach,
        )

    def build_task(
        self, adjacency: Adjacency, validation: Validation, workers: Workers = SINGLE_WORKER
    ) -> "TranslationTask":
        return TranslationTask(adjacency, validation, self, workers)

    def restore_model(self, graph: KnowledgeGraph, run: SavedRun, device: torch.device) -> EmbeddingModel:
        return restore_embedding_model(self.build_network, graph, run, device)

    def estimate_training_bytes(
        self,
        num_entities: int,
        num_relations: int,
        num_triples: int,
        memory_fraction: MemoryFraction = FULL_MEMORY_FRACTION,
    ) -> int:
        # The transitions "tanh" and "relu" have a matrix for each directed relation.
        vectors_per_relation = 2 * self.dim if self.transition in ("tanh", "relu") else 5
        return estimate_embedding_training_bytes(
            num_entities=num_entities,
            num_triples=num_triples,
            table_width=self.dim,
            num_network_weights=self.dim * (vectors_per_relation * num_relations + 16 * self.dim),
            is_mini_batch=bool(self.mini_batch),
            memory_fraction=memory_fraction,
        )


def compute_margin_loss(
    network: TranslationNetwork,
    aggregator: AggregatorLayer,
    reader: TableReader,
    batch: QueryGroups,
    adjacency: Adjacency,
    recipe: TranslationRecipe,
) -> Tensor:
    """Returns equation 16 on the output of `aggregator`, plus equation 16 on the embeddings, plus the L2 penalty."""
    query_edges = batch.query_edges
    query_count = len(query_edges.row)
    group_count, negative_count = batch.negatives.shape

    # Like a target, a negative is aggregated for the inverse of its group's relation.
    group_relation = query_edges.relation.new_empty(group_count).index_put_((batch.group,), query_edges.relation)
    negatives = (batch.negatives.flatten(), network.invert_relations(group_relation).repeat_interleave(negative_count))
    entity, query_relation, edges, inverse_index = sample_neighborhoods(
        network, adjacency, query_edges, negatives, max_edges=recipe.neighbors, hide_edge=recipe.hide_edge
    )

    # Fetch the embeddings of the query entities, targets and negatives, and those of their neighbours.
    tables, (table_rows,) = reader.lookup_rows(torch.cat([entity[inverse_index], edges.neighbor]))
    embeddings, embedding_index = compact_table(tables["embedding"], table_rows)
    own_index, source = embedding_index.split([len(inverse_index), len(edges.row)])
    graph = network.build_graph(len(embeddings), edges._replace(neighbor=source), len(entity))
    aggregated = aggregator.prepare(embeddings, graph)(query_relation).index_select(0, inverse_index)
    translations = network.compute_translations(query_edges.relation)

    # A negative that forms a training triple with the query is ignored.
    is_false = ~adjacency.has_edges(
        query_edges.row[:, None], query_edges.relation[:, None], batch.negatives[batch.group]
    )
    # An endpoint whose only edge is hidden is aggregated to zero, so its query is ignored in the aggregated loss.
    endpoint_degrees = edges.row.bincount(minlength=len(entity))[inverse_index[: 2 * query_count]]
    has_edges = endpoint_degrees.view(2, query_count).all(0)

    own_embeddings = embeddings.index_select(0, own_index)
    aggregated_loss = _compute_hinge_loss(aggregated, translations, batch, is_false & has_edges[:, None], recipe)
    embedding_loss = _compute_hinge_loss(own_embeddings, translations, batch, is_false, recipe)
    loss = aggregated_loss + embedding_loss
    return loss + recipe.penalty / 2 * _sum_squared_weights(aggregator) if recipe.penalty else loss


def _compute_hinge_loss(
    vectors: Tensor, translations: Tensor, batch: QueryGroups, is_counted: Tensor, recipe: TranslationRecipe
) -> Tensor:
    """Returns the mean of equation 16 over `B` queries in `G` groups with `K` negatives each.

    Args:
        vectors: `[2 * B + G * K, dim]`: the query entities, then the targets, and then the negatives.
        translations: `[B, dim]`.
        batch: The queries' groups.
        is_counted: `[B, K]`, whether each negative of a query's group counts in its loss.
        recipe: Provides `margin` and `hardness`.
    """
    query_count = len(translations)
    group_count = len(batch.negatives)
    entities, targets, negatives = normalize(vectors).split([query_count, query_count, batch.negatives.numel()])
    translated = entities + translations

    # Pad the queries to `[G, group_size, dim]`, so that one batched `cdist` compares each group with its negatives.
    group_size = int(batch.index_in_group.max()) + 1
    flat_index = batch.group * group_size + batch.index_in_group
    padded = translated.new_zeros(group_count * group_size, translated.shape[1]).index_copy(0, flat_index, translated)
    padded_distances = torch.cdist(
        padded.unflatten(0, (group_count, group_size)), negatives.unflatten(0, batch.negatives.shape), p=1
    )
    negative_distances = padded_distances.flatten(0, 1).index_select(0, flat_index)
    target_distances = (translated - targets).abs().sum(1, keepdim=True)

    # Self-adversarial weights. The softmax of a query without a counted negative is NaN, which becomes 0.
    logits = (-recipe.hardness * negative_distances.detach()).masked_fill(~is_counted, -torch.inf)
    weights = logits.softmax(1).nan_to_num()
    return (weights * (recipe.margin + target_distances - negative_distances).relu()).sum(1).mean()


def _sum_squared_weights(aggregator: AggregatorLayer) -> Tensor | int:
    """Sums over the weights that LAN's code regularises: those of the attention and of the transition."""
    layer = aggregator.lan if isinstance(aggregator, NeighborT) else aggregator
    regularized_module = layer.transition if isinstance(layer, Aggregator) else layer
    return sum(weight.square().sum() for weight in regularized_module.parameters())


class TranslationTask(EmbeddingTask[TranslationNetwork]):
    """Ranks one endpoint of each triple above sampled negatives. translation_batches.py describes a batch."""

    def __init__(
        self, adjacency: Adjacency, validation: Validation, recipe: TranslationRecipe, workers: Workers
    ) -> None:
        self._recipe = recipe  # the base constructor calls `initialize_tables`, which reads it
        schedule = _ANNEALED_SCHEDULE if recipe.anneal else Schedule()
        super().__init__(
            recipe.build_network(adjacency),
            adjacency,
            validation,
            recipe,
            workers,
            optimizer_settings=OptimizerSettings(
                recipe.learning_rate, recipe.weight_decay, recipe.batch_size, schedule
            ),
            num_queries=len(adjacency.triples),
        )
        self.epochs = recipe.epochs or recipe.max_epochs
        self.max_loss = 2 * recipe.margin + 1e6  # distances are bounded, so only the L2 penalty can reach it
        self._stage_epochs = range(1, self.epochs + 1)  # the epoch numbers of the current stage
        self._epoch = 0

    def initialize_tables(self, network: TranslationNetwork) -> dict[str, Tensor]:
        embeddings = super().initialize_tables(network)["embedding"].to(self.adjacency.triples.device)
        return {"embedding": smooth_embeddings(embeddings, self.adjacency, self._recipe.smoothing)}

    def begin_epoch(self, epoch: int) -> None:
        self._epoch = epoch

    def sample_batches(self) -> Iterator[Tensor]:
        return sample_group_batches(self.adjacency, self.steps_per_epoch, self._recipe.group_size, self._recipe.corrupt)

    def sample_groups(self, batch: Tensor) -> QueryGroups:
        return sample_query_groups(self.adjacency, batch, self._recipe.negatives)

    def loss(self, batch: Tensor) -> Tensor:
        return self._compute_margin_loss(batch, self.live.network.aggregator)

    def _compute_margin_loss(self, batch: Tensor, aggregator: AggregatorLayer) -> Tensor:
        groups = self.sample_groups(batch)
        return compute_margin_loss(self.live.network, aggregator, self.reader, groups, self.adjacency, self._recipe)

    def compute_validation_metrics(self) -> EpochMetrics:
        return super().compute_validation_metrics() if self._is_validation_due() else {}

    def _is_validation_due(self) -> bool:
        """Counts `validate_every` backwards from the stage's last epoch, so that the last one is always validated."""
        return (self._stage_epochs[-1] - self._epoch) % self._recipe.validate_every == 0
