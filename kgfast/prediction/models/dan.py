"""The settings and the training of the model `dan`. Its equations are in dan_network.py."""

import dataclasses
from collections.abc import Iterable
from typing import Annotated, Any, ClassVar

import torch
from torch import Tensor

from kgfast import _native
from kgfast.data import KnowledgeGraph
from kgfast.data.edges import Adjacency, Edges
from kgfast.data.splits import estimate_pair_masking_fraction
from kgfast.errors import InputError
from kgfast.prediction.embedding_model import EmbeddingModel
from kgfast.prediction.embedding_training import (
    EmbeddingTask,
    OptimizerSettings,
    Schedule,
    estimate_embedding_training_bytes,
    restore_embedding_model,
)
from kgfast.prediction.model import FULL_MEMORY_FRACTION, MemoryFraction, PredictionRecipe, Validation
from kgfast.prediction.models.dan_fused_step import run_fused_step
from kgfast.prediction.models.dan_network import QueryDAN
from kgfast.prediction.models.sampled_softmax import NegativeSample, sample_negatives
from kgfast.prediction.query_scoring import MAX_SOFTMAX_LOSS, DecoderName
from kgfast.rules.one_hop_rules import count_one_hop_rules
from kgfast.storage.saved_run import SavedRun
from kgfast.train.recipes import Count, Positive, Rate, Switch, Weight, make_range_validator
from kgfast.train.workers import SINGLE_WORKER, Workers


@dataclasses.dataclass(frozen=True, kw_only=True)
class DANSettings(PredictionRecipe):
    """The settings that the models `dan` and `auto` have in common. docs/recipes.md describes each."""

    family = "dan"

    max_epochs: Count = 16
    dim: Count = 128
    learning_rate: Positive = 0.02
    weight_decay: Weight = 0.15
    batch_size: Count = 2048
    decoder: DecoderName = "complex"
    patience: Count = 4
    heads: Annotated[int, make_range_validator(1, 64)] = 4
    neighbors: Annotated[int, make_range_validator(1, 1024)] = 64
    copy: Switch = True
    novelty: Weight = 1.0
    dropout: Rate = 0.3
    negatives: Count = 4096

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.decoder == "complex" and self.dim % 2:
            raise InputError(f"dim must be even for the complex decoder, not {self.dim}")

    def get_mini_batch_defaults(self, is_large: bool) -> dict[str, Any]:
        defaults = {"neighbors": 12, "negatives": 1024}
        if is_large:  # a larger batch costs less per query, but would leave a small graph too few steps
            defaults["batch_size"] = 8192
        return defaults


@dataclasses.dataclass(frozen=True, kw_only=True)
class DANRecipe(DANSettings):
    schedule: ClassVar[Schedule] = Schedule(
        warm_up_steps=30,
        has_linear_decay=True,
        layer_rate_scale=0.2,
        row_rate_scale=4.0,
        second_moment_decay=0.98,
        averaging_fraction=1 / 8,
        min_steps_per_epoch=48,
    )

    def build_network(self, adjacency: Adjacency) -> QueryDAN:
        return QueryDAN(
            adjacency.num_relations,
            count_one_hop_rules(adjacency) if self.copy else None,
            dim=self.dim,
            max_heads=self.heads,
            decoder=self.decoder,
            dropout=self.dropout,
            novelty=self.novelty,
        )

    def build_task(self, adjacency: Adjacency, validation: Validation, workers: Workers = SINGLE_WORKER) -> "DANTask":
        return DANTask(adjacency, validation, self, workers)

    def restore_model(self, graph: KnowledgeGraph, run: SavedRun, device: torch.device) -> EmbeddingModel:
        return restore_embedding_model(self.build_network, graph, run, device)

    def estimate_training_bytes(
        self,
        num_entities: int,
        num_relations: int,
        num_triples: int,
        memory_fraction: MemoryFraction = FULL_MEMORY_FRACTION,
    ) -> int:
        return estimate_embedding_training_bytes(
            num_entities=num_entities,
            num_triples=num_triples,
            table_width=self.dim,
            num_network_weights=self.dim * (12 * num_relations + 8 * self.dim),
            is_mini_batch=bool(self.mini_batch),
            memory_fraction=memory_fraction,
        )


def sample_visible_edges(adjacency: Adjacency, query_edges: Edges, max_edges: int, is_pair_masked: Tensor) -> Edges:
    """Samples up to `max_edges` edges of each query entity, without those that would leak the target.

    Each of `query_edges` is the query `(row, relation, ?)` with the target `neighbor`. Its own triple is always
    hidden. Where `is_pair_masked` `[queries]` is true, so is every other edge to the target.
    In the result, `row` indexes the queries.
    """

    def is_visible(edges: Edges) -> Tensor:
        leads_to_target = edges.neighbor == query_edges.neighbor[edges.row]
        is_other_triple = edges.triple != query_edges.triple[edges.row]
        return is_other_triple & ~(leads_to_target & is_pair_masked[edges.row])

    return adjacency.sample_edges(query_edges.row, max_edges, is_visible)


class DANTask(EmbeddingTask[QueryDAN]):
    """Predicts both endpoints of every triple in each epoch. A batch is a tensor of edge ids."""

    max_loss = MAX_SOFTMAX_LOSS

    def __init__(self, adjacency: Adjacency, validation: Validation, recipe: DANRecipe, workers: Workers) -> None:
        super().__init__(
            recipe.build_network(adjacency),
            adjacency,
            validation,
            recipe,
            workers,
            optimizer_settings=OptimizerSettings(
                recipe.learning_rate, recipe.weight_decay, recipe.batch_size, recipe.schedule
            ),
            num_queries=len(adjacency),
        )
        self.epochs = recipe.epochs or recipe.max_epochs
        self.max_epochs_without_improvement = None if recipe.epochs else recipe.patience
        self._recipe = recipe
        self._pair_masking_fraction = estimate_pair_masking_fraction(adjacency, validation.true_triples)

    def sample_batches(self) -> Iterable[Tensor]:
        return self.sample_edge_batches()

    def _sample_edges(self, edge_ids: Tensor) -> tuple[Edges, Edges]:
        """Returns the query edges with these ids, and the edges that the encoder sees for them."""
        if self.sparse_tables is not None:
            edge_ids = edge_ids.sort().values  # avoids many cache misses in a large graph
        query_edges = self.adjacency.get_edges_by_id(edge_ids)
        is_pair_masked = torch.rand(len(edge_ids), device=edge_ids.device) < self._pair_masking_fraction
        return query_edges, sample_visible_edges(self.adjacency, query_edges, self._recipe.neighbors, is_pair_masked)

    def _sample_negatives(self, query_edges: Edges) -> NegativeSample:
        return sample_negatives(self.adjacency, self._recipe.negatives, query_edges.neighbor)

    def loss(self, batch: Tensor) -> Tensor:
        query_edges, edges = self._sample_edges(batch)
        negatives: Tensor | NegativeSample
        if self.reader.is_full_batch:
            negatives = self.reader.sample_negatives(self._recipe.negatives)
        else:
            negatives = self._sample_negatives(query_edges)
        return self.live.network.compute_loss(self.reader, query_edges, edges, negatives, self._recipe.neighbors)

    def backward(self, batch: Tensor, loss_scale: float = 1.0) -> Tensor:
        """Uses the fused kernel for mini-batches on a CPU, and autograd otherwise."""
        if self.sparse_tables is None or not (_native.can_run_on_host(batch) and _native.can_run_simd_kernels(batch)):
            return super().backward(batch, loss_scale)
        query_edges, edges = self._sample_edges(batch)
        negatives = self._sample_negatives(query_edges)
        return run_fused_step(
            self.live.network, self.sparse_tables, query_edges, edges, negatives, self._recipe.neighbors, loss_scale
        )
