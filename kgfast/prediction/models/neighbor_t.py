"""Neighbor-T: LAN plus a transformer over the neighbours, with the score and the loss of translation.py.

    v = LAN(neighbours, q) + balance * transformer(neighbours, q)
    masked loss = -sum_e smoothed_target(e) log softmax_e(transformer(neighbours, q) . embedding_e)    (17, 18)

Stage 1 trains LAN. Stage 2 trains only the transformer, on the masked loss. Stage 3 trains their sum.
"""

import dataclasses
import math
from typing import Any, Self

import torch
from torch import Tensor

from kgfast import _budgets, _native
from kgfast.data.edges import Adjacency, Edges
from kgfast.nn import NeighborT
from kgfast.ops.info_nce import info_nce
from kgfast.prediction.model import Validation
from kgfast.prediction.models.lan import DEFAULT_ATTENTION_DIM, PAPER_ATTENTION_DIM, LANRecipe, build_lan
from kgfast.prediction.models.translation import TranslationRecipe, TranslationTask
from kgfast.prediction.models.translation_batches import (
    Neighborhoods,
    build_query_edges,
    sample_directions,
    sample_neighborhoods,
)
from kgfast.prediction.models.translation_network import TranslationNetwork
from kgfast.train.recipes import Count, Positive, Rate, Weight
from kgfast.train.tables import TableReader, Tables
from kgfast.train.task import EpochMetrics
from kgfast.train.workers import SINGLE_WORKER, Workers

_LAN_STAGE = 1
_MASKED_STAGE = 2
_JOINT_STAGE = 3
_PROBE_TRIPLES = 512  # the training triples on which the transformer's accuracy and output norm are measured

_PAPER_SETTINGS: dict[str, Any] = {
    "attention_dim": PAPER_ATTENTION_DIM,
    "feedforward_dim": 400,
    "masked_negatives": 1_000_000,
    "masked_epochs": 1000,
    "joint_learning_rate": 0.001,
    "transformer_share": 0.0,
}
_PAPER_SETTINGS_BY_TASK: dict[str, dict[str, Any]] = {
    "prediction": {"dropout": 0.8, "joint_epochs": 500},
    "classification": {"dropout": 0.1, "joint_epochs": 100},
}


@dataclasses.dataclass(frozen=True, kw_only=True)
class NeighborTRecipe(TranslationRecipe):
    family = LANRecipe.family

    attention_dim: Count = DEFAULT_ATTENTION_DIM
    feedforward_dim: Count = 128
    dropout: Rate = 0.1
    label_smoothing: Rate = 0.1
    masked_negatives: Count = 4096
    masked_epochs: Count = 1
    joint_epochs: Count = 2
    joint_learning_rate: Positive = 0.002
    transformer_share: Weight = 0.5

    @classmethod
    def get_paper_settings(cls, task: str) -> dict[str, Any]:
        return super().get_paper_settings(task) | _PAPER_SETTINGS | _PAPER_SETTINGS_BY_TASK[task]

    def build_task(
        self, adjacency: Adjacency, validation: Validation, workers: Workers = SINGLE_WORKER
    ) -> "NeighborTTask":
        return NeighborTTask(adjacency, validation, self, workers)

    def build_aggregator(self, adjacency: Adjacency) -> NeighborT:
        return NeighborT(build_lan(adjacency, self, self.attention_dim), self.feedforward_dim, self.dropout)

    def scale_epochs(self, fraction: float) -> Self:
        return dataclasses.replace(
            super().scale_epochs(fraction),
            masked_epochs=math.ceil(fraction * self.masked_epochs),
            joint_epochs=math.ceil(fraction * self.joint_epochs),
        )

    def count_stage_epochs(self) -> tuple[int, int, int]:
        """Returns the epoch count of each stage: `max_epochs`, `masked_epochs` and `joint_epochs`.

        If `epochs` is set, it is divided in those proportions. `epochs=2` skips stage 2, and `epochs=1` also stage 1.
        """
        if self.epochs is None:
            return self.max_epochs, self.masked_epochs, self.joint_epochs
        if self.epochs < 3:
            return self.epochs - 1, 0, 1
        remaining_epochs = self.epochs - 3  # after one for each stage
        total_epochs = self.max_epochs + self.masked_epochs + self.joint_epochs
        masked_epochs = 1 + remaining_epochs * self.masked_epochs // total_epochs
        joint_epochs = 1 + remaining_epochs * self.joint_epochs // total_epochs
        return self.epochs - masked_epochs - joint_epochs, masked_epochs, joint_epochs


def _get_neighbor_t(network: TranslationNetwork) -> NeighborT:
    assert isinstance(network.aggregator, NeighborT)
    return network.aggregator


def _run_transformer(network: TranslationNetwork, tables: Tables, neighborhoods: Neighborhoods) -> Tensor:
    """Returns the transformer's output for each row of `neighborhoods`. The embeddings get no gradient."""
    with torch.no_grad():
        embeddings, graph = network.gather_neighborhoods(tables, neighborhoods.edges, len(neighborhoods.entity))
    return _get_neighbor_t(network).compute_transformer_term(embeddings, graph, neighborhoods.query_relation)


def compute_masked_entity_loss(
    predictions: Tensor, reader: TableReader, entity_ids: Tensor, recipe: NeighborTRecipe
) -> Tensor:
    """Returns equations 17 and 18: the loss of identifying each entity from its prediction, among frozen embeddings."""
    tables, (targets, negatives) = reader.lookup_rows(entity_ids, reader.sample_negatives(recipe.masked_negatives))
    predictions = predictions.to(_native.get_loss_dtype(predictions.device))
    keys = tables["embedding"].detach()
    return info_nce(predictions, keys, targets, negatives, label_smoothing=recipe.label_smoothing)


class NeighborTTask(TranslationTask):
    _recipe: NeighborTRecipe

    def __init__(self, adjacency: Adjacency, validation: Validation, recipe: NeighborTRecipe, workers: Workers) -> None:
        super().__init__(adjacency, validation, recipe, workers)
        lan_epochs, masked_epochs, joint_epochs = recipe.count_stage_epochs()
        self.epochs = lan_epochs + masked_epochs + joint_epochs
        first_masked_epoch = 1 + lan_epochs
        first_joint_epoch = first_masked_epoch + masked_epochs
        self._epochs_by_stage = {
            _LAN_STAGE: range(1, first_masked_epoch),
            _MASKED_STAGE: range(first_masked_epoch, first_joint_epoch),
            _JOINT_STAGE: range(first_joint_epoch, self.epochs + 1),
        }

    def begin_epoch(self, epoch: int) -> None:
        super().begin_epoch(epoch)
        self.stage = next(stage for stage, epochs in self._epochs_by_stage.items() if epoch in epochs)
        self._stage_epochs = self._epochs_by_stage[self.stage]
        if epoch == self._stage_epochs[0] and not self.is_epoch_resumed:
            self._begin_stage()
        self._frozen_tables = self.gather_tables(self.live) if self.stage == _MASKED_STAGE else {}

    def _begin_stage(self) -> None:
        if self.stage == _MASKED_STAGE:
            self.live.load_state_dict(self.best.state_dict())
        self.optimizer.state.clear()
        if self.sparse_tables is not None:
            self.sparse_tables.reset_moments()
        # Before the joint stage, the transformer has the weight 0, so validation measures LAN alone.
        balance = self._compute_transformer_weight() if self.stage == _JOINT_STAGE else 0.0
        for weights in (self.live, self.average):
            _get_neighbor_t(weights.network).balance.fill_(balance)

    def loss(self, batch: Tensor) -> Tensor:
        network = self.live.network
        if self.stage == _LAN_STAGE:
            return self._compute_margin_loss(batch, _get_neighbor_t(network).lan)
        if self.stage == _JOINT_STAGE:
            return super().loss(batch)
        neighborhoods = self._sample_neighborhoods(self.sample_groups(batch).query_edges)
        rows = neighborhoods.inverse_index
        predictions = _run_transformer(network, self._frozen_tables, neighborhoods).index_select(0, rows)
        return compute_masked_entity_loss(predictions, self.reader, neighborhoods.entity[rows], self._recipe)

    def update_weights(self, step: int) -> None:
        """Each stage has its own learning rate schedule."""
        learning_rate = self._recipe.joint_learning_rate if self.stage == _JOINT_STAGE else self._recipe.learning_rate
        step_in_stage = step - (self._stage_epochs[0] - 1) * self.steps_per_epoch
        self.apply_schedule(step_in_stage, len(self._stage_epochs), learning_rate)

    def compute_validation_metrics(self) -> EpochMetrics:
        if self.stage != _MASKED_STAGE:
            return super().compute_validation_metrics()
        return {"masked_accuracy": self._compute_masked_accuracy()} if self._is_validation_due() else {}

    def _compute_masked_accuracy(self) -> float:
        """Returns the fraction of sampled entities that the transformer ranks first, given their neighbours."""
        tables = self.gather_tables(self.average)
        probe = self._sample_probe_neighborhoods()
        predictions = _run_transformer(self.average.network, tables, probe)
        keys = tables["embedding"]
        target_scores = (predictions * keys[probe.entity]).sum(1)
        key_tiles = keys.split(_budgets.MAX_CHUNK_ROWS * _budgets.get_device_scale(keys.device))
        best_scores = torch.stack([(predictions @ tile.T).amax(1) for tile in key_tiles]).amax(0)
        is_correct = (target_scores > 0) & target_scores.isclose(best_scores)  # a zero prediction ties with all
        return float(is_correct[probe.inverse_index].double().mean())

    def _sample_neighborhoods(self, query_edges: Edges) -> Neighborhoods:
        recipe = self._recipe
        return sample_neighborhoods(
            self.live.network, self.adjacency, query_edges, max_edges=recipe.neighbors, hide_edge=recipe.hide_edge
        )

    def _sample_probe_neighborhoods(self) -> Neighborhoods:
        """Returns the neighbourhoods of both endpoints of `_PROBE_TRIPLES` random training triples."""
        triples = self.adjacency.triples
        triple_ids = torch.randperm(len(triples))[:_PROBE_TRIPLES].to(triples.device)
        predicts_head = sample_directions(len(triple_ids), self._recipe.corrupt, triples.device)
        return self._sample_neighborhoods(build_query_edges(self.adjacency, triple_ids, predicts_head))

    @torch.no_grad()
    def _compute_transformer_weight(self) -> float:
        """Returns the weight at which the transformer's mean output norm is `transformer_share` times LAN's."""
        if not self._recipe.transformer_share:
            return 1.0
        network = self.live.network
        neighbor_t = _get_neighbor_t(network)
        tables = self.gather_tables(self.live)
        probe = self._sample_probe_neighborhoods()
        embeddings, graph = network.gather_neighborhoods(tables, probe.edges, len(probe.entity))
        lan_output = neighbor_t.lan(embeddings, graph, probe.query_relation)
        transformer_output = neighbor_t.compute_transformer_term(embeddings, graph, probe.query_relation)
        lan_norm = float(lan_output.norm(dim=1).mean())
        transformer_norm = float(transformer_output.norm(dim=1).mean())
        return self._recipe.transformer_share * lan_norm / transformer_norm if transformer_norm else 1.0
