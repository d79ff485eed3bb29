"""The settings and the training procedure that all alignment models share."""

import math
from abc import ABC, abstractmethod
from collections.abc import Iterable
from dataclasses import dataclass
from typing import Annotated, Any, ClassVar, NamedTuple

import torch
from torch import Tensor, nn
from torch.nn.functional import normalize

from kgfast._batches import RowStep, compact_ids
from kgfast.alignment.confidence import find_one_to_one_pairs
from kgfast.alignment.embedding_space import EmbeddingSpace
from kgfast.alignment.graph_pair import GraphPair
from kgfast.alignment.models.encoder import PairEncoder
from kgfast.alignment.models.sampling import sample_blocks
from kgfast.alignment.pair_keys import contains_either_entity
from kgfast.errors import InputError
from kgfast.train.recipes import Count, Positive, Rate, Recipe, Switch, make_range_validator
from kgfast.train.tables import Tables
from kgfast.train.task import EpochMetrics, Task

_MIN_VALIDATION_PAIRS = 30
_MAX_VALIDATION_PAIRS = 2000
_FINAL_EPOCH_FRACTION = 0.3  # the last epochs, which train on the validation pairs too
_BOOTSTRAP_ROUNDS = 4
_INITIAL_EPOCHS_PER_ROUND_EPOCH = 5  # a bootstrapping round has one epoch for this many before the first round

_OVERHEAD_BYTES_PER_ENTITY = 200
_BYTES_PER_TRIPLE = 300

LayerCount = Annotated[int, make_range_validator(1, 64)]
CslsNeighborCount = Annotated[int, make_range_validator(2, 1000)]


@dataclass(frozen=True)
class AlignmentRecipe(Recipe, ABC):
    """The settings of an alignment model, which docs/recipes.md describes."""

    dim: Count = 128
    layers: LayerCount = 2
    negatives: Count = 4000
    learning_rate: Positive = 0.005
    batch_size: Count = 1024
    epochs: Count | None = None
    bootstrap: Switch = False
    held_out: Rate = 0.1
    csls_neighbors: CslsNeighborCount = 10
    neighbors: Annotated[int, make_range_validator(1, 1024)] = 16

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.bootstrap and self.epochs == 1:
            raise InputError(
                "bootstrap requires at least 2 epochs, one on the known pairs and one with the predicted pairs, "
                "but epochs=1"
            )

    @abstractmethod
    def build_encoder(self, graphs: GraphPair) -> PairEncoder[Any]: ...

    @abstractmethod
    def build_task(self, graphs: GraphPair, known_pairs: Tensor, device: torch.device) -> "AlignmentTask": ...

    @abstractmethod
    def estimate_floats_per_entity(self) -> int:
        """Returns the count at training's peak. With mini-batches, that is the final encoding of all entities."""

    def estimate_training_bytes(self, graphs: GraphPair) -> int:
        """Returns a lower estimate of peak memory."""
        bytes_per_entity = 4 * self.estimate_floats_per_entity() + _OVERHEAD_BYTES_PER_ENTITY
        return graphs.num_entities * bytes_per_entity + graphs.num_triples * _BYTES_PER_TRIPLE


class _Schedule(NamedTuple):
    """Epochs count from 1."""

    num_epochs: int
    bootstrap_epochs: set[int]  # each starts by predicting the pseudo-labels again
    first_final_epoch: int  # from this epoch on, the validation pairs are trained on too


def _plan_schedule(recipe: AlignmentRecipe, initial_epochs: int) -> _Schedule:
    """`initial_epochs` is the default number of epochs on the known pairs alone."""
    if not recipe.bootstrap:
        num_epochs = recipe.epochs or initial_epochs
        return _Schedule(num_epochs, set(), num_epochs + 1 - math.ceil(_FINAL_EPOCH_FRACTION * num_epochs))

    default_epochs = initial_epochs + _BOOTSTRAP_ROUNDS * math.ceil(initial_epochs / _INITIAL_EPOCHS_PER_ROUND_EPOCH)
    num_epochs = recipe.epochs or default_epochs
    # The initial phase keeps its default fraction of the epochs, and the rounds divide the rest evenly.
    initial_epochs = max(initial_epochs * num_epochs // default_epochs, 1)
    remaining_epochs = num_epochs - initial_epochs
    bootstrap_epochs = {
        initial_epochs + 1 + remaining_epochs * round_index // _BOOTSTRAP_ROUNDS
        for round_index in range(_BOOTSTRAP_ROUNDS)
    }
    return _Schedule(num_epochs, bootstrap_epochs, num_epochs)


class EncodedBatch(NamedTuple):
    outputs: Tensor  # the encoder's output for each requested entity
    tables: Tables  # per-entity parameters: all their rows, or with mini-batches only the rows that the step reads
    entity_rows: Tensor  # the row of each requested entity in `tables`
    extra_rows: list[Tensor]  # the same for each tensor of extra ids


class AlignmentTask(Task):
    """Selects the pairs that each epoch trains on. A subclass adds the optimizer and the loss.

    Some known pairs are held out for validation until the final epochs. The others are the *visible* pairs.
    Bootstrapping adds *pseudo-labels*: pairs predicted among all entities that are in no visible pair.
    """

    min_epochs: ClassVar[int]
    min_steps: ClassVar[int]
    squared_gradient_decay: ClassVar[float]

    def __init__(self, graphs: GraphPair, known_pairs: Tensor, recipe: AlignmentRecipe, device: torch.device) -> None:
        self.graphs = graphs
        self.recipe = recipe
        self.encoder = recipe.build_encoder(graphs).to(device, torch.float32)
        self.module = nn.ModuleDict({"encoder": self.encoder})

        # Each left entity's predicted counterpart, or -1. The buffer's name is a key of checkpoints.
        self._pseudo_labels = torch.full((len(graphs.left.entities),), -1)
        self.module.register_buffer("found", self._pseudo_labels)

        self._known_pairs = known_pairs
        self._visible_pairs = known_pairs[:0]
        self._is_validation = _sample_validation_mask(known_pairs, 0 if recipe.epochs == 1 else recipe.held_out)

        steps_per_epoch = math.ceil(int((~self._is_validation).sum()) / recipe.batch_size)
        initial_epochs = max(self.min_epochs, math.ceil(self.min_steps / steps_per_epoch))
        self._schedule = _plan_schedule(recipe, initial_epochs)
        self.epochs = self._schedule.num_epochs

    def begin_epoch(self, epoch: int) -> None:
        is_final = epoch >= self._schedule.first_final_epoch
        self._set_visible_pairs(self._known_pairs if is_final else self._known_pairs[~self._is_validation])
        if epoch in self._schedule.bootstrap_epochs and not self.is_epoch_resumed:
            self._update_pseudo_labels()

        left_ids = (self._pseudo_labels >= 0).nonzero()[:, 0]
        predicted_pairs = torch.stack([left_ids, self._pseudo_labels[left_ids]], 1)
        # Validation pairs that have become visible replace the predictions for their entities.
        is_superseded = contains_either_entity(predicted_pairs, *self._visible_pairs.T)
        self._epoch_pairs = self.graphs.to_joint_ids(torch.cat([self._visible_pairs, predicted_pairs[~is_superseded]]))
        self.steps_per_epoch = math.ceil(len(self._epoch_pairs) / self.recipe.batch_size)

    def sample_batches(self) -> Iterable[Tensor]:
        """Returns `[batch size, 2]` pairs in joint ids for each step."""
        return self._epoch_pairs[torch.randperm(len(self._epoch_pairs))].tensor_split(self.steps_per_epoch)

    def register_tables(self, tables: Tables) -> None:
        """Declares the parameters with a row for each entity. With mini-batches, those get sparse updates."""
        self.reader = self.create_table_reader(tables, self.recipe)
        if self.sparse_tables is not None:
            self.module.add_module("moments", self.sparse_tables.moments)

    def encode_batch(self, entity_ids: Tensor, dtype: torch.dtype, *extra_ids: Tensor) -> EncodedBatch:
        """Encodes `entity_ids`, which may repeat, and also fetches the table rows of `extra_ids`."""
        entity_ids = entity_ids.to(self.reader.device)
        if self.sparse_tables is None:
            outputs = self.encoder(self.hops, entity_ids, dtype)
            return EncodedBatch(outputs, self.reader.tables, entity_ids, list(extra_ids))

        target_ids, target_index = compact_ids(entity_ids)
        source_ids, blocks = sample_blocks(self.hops, target_ids, self.recipe.neighbors)
        # The fetched rows start with the sources, which start with the targets, so `target_index` indexes all three.
        tables, (_, *extra_rows) = self.reader.lookup_rows(source_ids, *extra_ids)
        layer_outputs = self.encoder.apply_layers(tables["entities"], blocks)
        outputs = self.encoder.concatenate_outputs(layer_outputs, target_index, dtype)
        return EncodedBatch(outputs, tables, target_index, extra_rows)

    def update_weights(self, step: int) -> None:
        self.optimizer.step()
        if self.sparse_tables is not None:
            self.sparse_tables.apply_gradients(RowStep(self.recipe.learning_rate, 1, self.squared_gradient_decay))

    def compute_validation_metrics(self) -> EpochMetrics:
        """Returns Hits@1 by cosine among the validation pairs, or nothing if none are held out."""
        if len(self._visible_pairs) == len(self._known_pairs):
            return {}
        pairs = self.graphs.to_joint_ids(self._known_pairs[self._is_validation])
        self.encoder.eval()
        left, right = normalize(self.encode_batch(pairs.T.flatten(), torch.float32).outputs).chunk(2)
        self.encoder.train()
        nearest_index = (left @ right.T).argmax(1).cpu()
        is_correct = nearest_index == torch.arange(len(pairs))
        return {"valid_hits": float(is_correct.double().mean())}

    def compute_final_embeddings(self) -> dict[str, Tensor]:
        """Returns each side's embeddings, with all known pairs visible."""
        self._set_visible_pairs(self._known_pairs)
        space = self.compute_embedding_space()
        return {"left": space.left, "right": space.right}

    @torch.no_grad()
    def compute_embedding_space(self) -> EmbeddingSpace:
        return self._split_embeddings(self.encoder.compute_embeddings(self.hops))

    def _split_embeddings(self, joint_embeddings: Tensor) -> EmbeddingSpace:
        left, right = joint_embeddings.tensor_split([len(self.graphs.left.entities)])
        return EmbeddingSpace(self.graphs, left, right, self._visible_pairs, self.recipe.csls_neighbors)

    def _set_visible_pairs(self, pairs: Tensor) -> None:
        """Also rebuilds the hops, because an encoder may derive edges from pairs, and validation must not leak."""
        if len(pairs) != len(self._visible_pairs):
            self._visible_pairs = pairs
            self.hops = self.encoder.build_hops(self.graphs, pairs)

    def _update_pseudo_labels(self) -> None:
        left_ids, right_ids = self.compute_embedding_space().predict_pairs().T
        self._pseudo_labels.fill_(-1)
        self._pseudo_labels[left_ids] = right_ids
        # Broadcast from rank 0, because machines may round differently.
        self.workers.exchange_tensors(sent=[(self._pseudo_labels, 0)])


def _sample_validation_mask(known_pairs: Tensor, fraction: float) -> Tensor:
    """Returns a mask of a random `fraction` of the one-to-one pairs, or of no pair if those would be too few."""
    eligible_index = find_one_to_one_pairs(known_pairs)
    count = min(int(fraction * len(eligible_index)), _MAX_VALIDATION_PAIRS)
    is_validation = torch.zeros(len(known_pairs), dtype=torch.bool)
    if count >= _MIN_VALIDATION_PAIRS:
        is_validation[eligible_index[torch.randperm(len(eligible_index))[:count]]] = True
    return is_validation
