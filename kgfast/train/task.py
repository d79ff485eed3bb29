"""The interface between a model and the training loop, and the record of each epoch."""

import math
from abc import ABC, abstractmethod
from collections.abc import Container, Iterable
from typing import Any, NotRequired, TypedDict

import torch
from torch import Tensor, nn

from kgfast.train.recipes import Recipe
from kgfast.train.tables import SparseTables, TableReader, Tables
from kgfast.train.workers import SINGLE_WORKER, Workers

# The metrics that select the best epoch, and their display names.
_SELECTION_METRICS = {"valid_mrr": "MRR", "valid_accuracy": "accuracy"}


class EpochMetrics(TypedDict, total=False):
    """The metrics that a task can report after an epoch."""

    valid_mrr: float
    valid_accuracy: float
    valid_hits: float  # an aligner's Hits@1 on its held-out pairs; not used to select an epoch
    masked_accuracy: float  # the masked-entity accuracy of Neighbor-T's transformer, on training triples


class EpochRecord(EpochMetrics):
    """One entry of a training history."""

    epoch: int  # starts at 1
    loss: float  # the mean over the epoch's steps
    seconds: float
    stage: NotRequired[int]


def get_validation_metric(record: EpochRecord) -> tuple[str, float] | None:
    """Returns the display name and value of the metric in `record` that selects the best epoch, if it has one."""
    values: dict[str, Any] = dict(record)
    for key, display_name in _SELECTION_METRICS.items():
        if key in values:
            return display_name, values[key]
    return None


def find_best_epoch(history: list[EpochRecord]) -> EpochRecord | None:
    """Returns the earliest epoch of the latest stage with the highest validation metric, or None if none has one."""
    best_record = None
    best_value = -math.inf
    for record in history:
        metric = get_validation_metric(record)
        if metric is None or record.get("stage") != history[-1].get("stage"):
            continue
        _, value = metric
        if best_record is None or value > best_value:
            best_record = record
            best_value = value
    return best_record


class Task(ABC):
    """A model's training procedure, as the training loop calls it.

    A checkpoint stores only `module`, `optimizer` and torch's random state, so no other state may change between
    steps. To resume in the middle of an epoch, the loop starts that epoch again and skips the completed batches.
    """

    module: nn.Module
    optimizer: torch.optim.Optimizer
    epochs: int
    steps_per_epoch: int  # `begin_epoch` may change it
    # Training stops early after this many epochs with no better validation metric. None disables early stopping.
    max_epochs_without_improvement: int | None = None
    # The current stage of multi-stage training. The best epoch is selected within each stage.
    stage: int | None = None
    # A loss of this magnitude or more is reported as divergence.
    max_loss = math.inf
    # In mini-batch training, the entity tables. They have their own update rule, and are not in `optimizer`.
    sparse_tables: SparseTables | None = None
    # The number of micro-batches in each mini-batch.
    num_micro_batches = 1
    workers: Workers = SINGLE_WORKER
    # The keys of `module.state_dict()` for which this worker stores only its shard of the rows.
    sharded_keys: Container[str] = ()
    # Whether the current epoch was resumed from a checkpoint, which already has the effects of `begin_epoch`.
    is_epoch_resumed = False

    def create_table_reader(self, tables: Tables, recipe: Recipe, num_entities: int | None = None) -> TableReader:
        """Returns the reader through which the loss accesses `tables`, and enables mini-batches if `recipe` has them.

        If `num_entities` is passed, `tables` are this worker's shards of tables with that many rows. Otherwise every
        worker has the full tables.
        """
        if not recipe.mini_batch:
            return TableReader(tables)
        shard_owners = self.workers if num_entities else SINGLE_WORKER
        self.sparse_tables = SparseTables(tables, shard_owners, num_entities)
        self.num_micro_batches = recipe.parts or 1
        return self.sparse_tables

    def begin_epoch(self, epoch: int, /) -> None:  # noqa: B027
        """Called before each epoch, including a resumed one. `epoch` starts at 1."""

    @abstractmethod
    def sample_batches(self) -> Iterable[Tensor]:
        """Returns the batches of one epoch. Any slice of a batch's rows must itself be a valid batch.

        Sample them on the CPU: all workers need the same batches, and different GPU models generate different
        random numbers from the same seed.
        """

    @abstractmethod
    def loss(self, batch: Tensor) -> Tensor: ...

    def backward(self, batch: Tensor, loss_scale: float = 1.0, /) -> Tensor:
        """Accumulates the gradients of `loss_scale * loss(batch)`, and returns that scaled loss."""
        loss = self.loss(batch)
        if loss_scale != 1:
            loss = loss * loss_scale
        loss.backward()
        return loss.detach()

    def update_weights(self, step: int) -> None:
        """Applies the accumulated gradients. `step` starts at 0 and is not reset between epochs."""
        self.optimizer.step()

    def compute_validation_metrics(self) -> EpochMetrics:
        """Returns the validation metrics of the current weights, or an empty dict if this epoch is not validated."""
        return {}

    def store_best_weights(self) -> None:  # noqa: B027
        """Stores the current weights. Called after the best epoch so far, or any epoch if none has been validated."""
