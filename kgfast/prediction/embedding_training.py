"""Training of models with entity embedding tables: optimiser, weight averaging, sharding and warm start."""

import copy
import dataclasses
import math
from collections.abc import Callable, Iterable, Iterator
from typing import Generic, TypeVar

import torch
from torch import Tensor, nn

from kgfast._batches import RowStep
from kgfast._torch_compat import lerp_tensors_
from kgfast._torch_state import use_seed
from kgfast.data import KnowledgeGraph
from kgfast.data.edges import Adjacency
from kgfast.errors import InputError
from kgfast.prediction.embedding_model import UNREACHABLE_HOPS, EmbeddingModel, EmbeddingNetwork, GraphView
from kgfast.prediction.inductive_embeddings import count_features
from kgfast.prediction.model import InitialWeights, MemoryFraction, PredictionRecipe, PredictionTask, Scorer, Validation
from kgfast.storage.saved_run import SavedRun, import_state_dict, select_by_prefix
from kgfast.train.shared_memory import compute_on_leader, gather_table
from kgfast.train.tables import Tables
from kgfast.train.task import EpochMetrics
from kgfast.train.workers import Workers

# The memory for names, edges and scores.
_BYTES_PER_ENTITY = 400
_BYTES_PER_TRIPLE = 90
_MIN_BATCH_SIZE = 16
# Checkpoint keys with these prefixes have a row for each entity, so they are sharded among the workers.
_SHARDED_KEY_PREFIXES = ("live.tables.", "average.tables.", "best.tables.", "moments.")

NetworkT = TypeVar("NetworkT", bound=EmbeddingNetwork)


@dataclasses.dataclass(frozen=True)
class Schedule:
    """The optimiser's hyperparameters that users cannot set. The defaults give plain Adam."""

    warm_up_steps: int = 1
    has_linear_decay: bool = False  # the learning rate reaches zero at the end of the last epoch
    layer_rate_scale: float = 1.0  # multiplies the learning rate of the layers that all relations share
    row_rate_scale: float = 1.0  # multiplies the learning rate of sparse table rows, which have no momentum
    second_moment_decay: float = 0.999
    averaging_fraction: float = 0.0  # weights are averaged over about this fraction of the steps so far
    min_steps_per_epoch: int = 1  # a small graph gets smaller batches to reach it


@dataclasses.dataclass(frozen=True)
class OptimizerSettings:
    learning_rate: float
    weight_decay: float
    max_batch_size: int
    schedule: Schedule


def restore_embedding_model(
    build_network: Callable[[Adjacency], EmbeddingNetwork], graph: KnowledgeGraph, run: SavedRun, device: torch.device
) -> EmbeddingModel:
    """Returns the model that is saved in `run`, with its weights loaded into a network from `build_network`."""
    with use_seed(0, torch.device("cpu")):
        # The graph can be empty, because the saved tensors replace the statistics that the network counts.
        network = build_network(Adjacency(graph.triples[:0], 0, len(graph.relations)))
    return EmbeddingModel.from_saved_run(network, graph, run, device)


def estimate_embedding_training_bytes(
    *,
    num_entities: int,
    num_triples: int,
    table_width: int,
    num_network_weights: int,
    is_mini_batch: bool,
    memory_fraction: MemoryFraction,
) -> int:
    """Returns a low estimate of one worker's memory. `num_network_weights` excludes the embedding tables."""
    num_table_weights = num_entities * table_width
    num_sparse_weights = num_table_weights if is_mini_batch else 0
    num_dense_weights = num_network_weights + num_table_weights - num_sparse_weights
    # Each float32 weight has a live, an average and a best value. A dense one also has a gradient and two moments.
    dense_bytes = 4 * 6 * num_dense_weights
    sparse_bytes = 4 * 3 * num_sparse_weights
    regression_bytes = 2 * 8 * count_features(table_width) ** 2  # two square float64 matrices
    graph_bytes = _BYTES_PER_ENTITY * num_entities + _BYTES_PER_TRIPLE * num_triples
    divided_bytes = memory_fraction.tables * sparse_bytes + memory_fraction.graph * graph_bytes
    return dense_bytes + regression_bytes + int(divided_bytes)


class Weights(nn.Module, Generic[NetworkT]):
    """A network and this worker's shard of its embedding tables."""

    def __init__(self, network: NetworkT, tables: dict[str, Tensor]) -> None:
        super().__init__()
        self.network: NetworkT = network
        self.tables = nn.ParameterDict(tables)


def _iterate_layer_parameters(network: nn.Module) -> Iterator[nn.Parameter]:
    """Yields the parameters that all relations share."""
    for module in network.modules():
        if isinstance(module, nn.Linear | nn.LayerNorm | nn.LSTM):
            yield from module.parameters()


def _load_network_weights(network: EmbeddingNetwork, tensors: dict[str, Tensor], previous_relation: Tensor) -> None:
    """Copies a previous run's network weights into `network`, whose relation ids may differ.

    Args:
        network: Modified in place. A weight keeps its initial value if the previous run has none of its shape.
        tensors: The tensors of the previous run.
        previous_relation: `[num_relations]`, each relation's id in the previous run, or -1.
    """
    # A relation that was added after the previous training has an id, but no weights.
    num_previous = len(tensors["penalties"]) // 2
    previous_relation = previous_relation.where(previous_relation < num_previous, -1)
    previous_inverse = (previous_relation + num_previous).where(previous_relation >= 0, -1)
    previous_directed = torch.cat([previous_relation, previous_inverse])

    state = import_state_dict(network, network.saved_key_replacements, select_by_prefix("network", tensors))
    state = {name: weight.to(previous_relation.device) for name, weight in state.items()}
    state = network.load_reindexed_weights(state, previous_directed, num_previous)

    # A weight with a row per relation, or per directed relation, is recognised by its new and previous row counts.
    row_maps = {
        (len(previous_relation), num_previous): previous_relation,
        (len(previous_directed), 2 * num_previous): previous_directed,
    }
    layer_parameters = set(_iterate_layer_parameters(network))
    for name, weight in network.named_parameters():
        if name not in state:
            continue
        previous_weight = state[name]
        previous_row = None if weight in layer_parameters else row_maps.get((len(weight), len(previous_weight)))
        if previous_row is not None and previous_weight.shape[1:] == weight.shape[1:]:
            has_previous_row = previous_row >= 0
            weight[has_previous_row] = previous_weight[previous_row[has_previous_row]]
        elif previous_weight.shape == weight.shape:
            weight.copy_(previous_weight)


class EmbeddingTask(PredictionTask, Generic[NetworkT]):
    """Trains a network and its embedding tables. A subclass sets `epochs`, and defines the batches and the loss.

    There are three copies of the weights: the optimiser updates `live`, `average` is its running mean and is
    validated, and `best` is `average` at the best epoch.

    `num_queries` is the number of training queries in an epoch.
    """

    def __init__(
        self,
        network: NetworkT,
        adjacency: Adjacency,
        validation: Validation,
        recipe: PredictionRecipe,
        workers: Workers,
        *,
        optimizer_settings: OptimizerSettings,
        num_queries: int,
    ) -> None:
        if adjacency.num_entities < workers.size:
            raise InputError(
                f"{adjacency.num_entities} entities cannot be sharded among {workers.size} processes; "
                "use fewer processes"
            )
        self.adjacency = adjacency
        self.validation = validation
        self.workers = workers
        self._optimizer_settings = optimizer_settings
        self._penalties = network.compute_penalties(adjacency)

        # `pop` frees each full table as soon as this worker has its shard.
        tables = compute_on_leader(workers, lambda: self.initialize_tables(network))
        self.live = Weights(network, {name: workers.get_shard(tables.pop(name)) for name in list(tables)})
        self.live.to(adjacency.degree.device, torch.float32)
        self.reader = self.create_table_reader(dict(self.live.tables), recipe, adjacency.num_entities)
        self.average = copy.deepcopy(self.live).eval().requires_grad_(False)
        self.best = copy.deepcopy(self.live).eval().requires_grad_(False)
        self.module = nn.ModuleDict({"live": self.live, "average": self.average, "best": self.best})
        if self.sparse_tables is not None:
            self.module["moments"] = self.sparse_tables.moments
            self.sharded_keys = {name for name in self.module.state_dict() if name.startswith(_SHARDED_KEY_PREFIXES)}
        self.optimizer = self._build_optimizer()

        schedule = optimizer_settings.schedule
        batch_size = max(math.ceil(num_queries / schedule.min_steps_per_epoch), _MIN_BATCH_SIZE)
        batch_size = min(batch_size, optimizer_settings.max_batch_size)
        self.steps_per_epoch = math.ceil(num_queries / batch_size)
        # Without averaging, `average` only needs a copy of `live` after the last step of an epoch.
        self._network_averaging_interval = 1 if schedule.averaging_fraction else self.steps_per_epoch
        # Averaging reads every row. For sparse tables, the interval keeps that at about one row per training query.
        min_table_interval = 1 if self.sparse_tables is None else math.ceil(adjacency.num_entities / batch_size)
        self._table_averaging_interval = max(self._network_averaging_interval, min_table_interval)

    def _build_optimizer(self) -> torch.optim.AdamW:
        """Returns the optimiser of the dense weights. Its second parameter group is the shared layers."""
        layer_parameters = dict.fromkeys(_iterate_layer_parameters(self.live.network))  # an ordered set
        other_parameters = [
            weight for weight in self.live.parameters() if weight.requires_grad and weight not in layer_parameters
        ]
        return torch.optim.AdamW(
            [{"params": other_parameters}, {"params": list(layer_parameters)}],
            betas=(0.9, self._optimizer_settings.schedule.second_moment_decay),
            weight_decay=self._optimizer_settings.weight_decay,
            fused=True,
        )

    def initialize_tables(self, network: NetworkT) -> dict[str, Tensor]:
        return network.create_tables(self.adjacency.num_entities)

    def gather_tables(self, weights: Weights[NetworkT]) -> Tables:
        """Returns the full tables from the shards in `weights`. It is a collective call: every worker must make it."""
        return {
            name: gather_table(self.workers, shard, self.adjacency.num_entities).to(shard.device)
            for name, shard in weights.tables.items()
        }

    def sample_edge_batches(self) -> Iterable[Tensor]:
        """Returns one epoch's batches of shuffled edge ids. An edge is a query for one endpoint of a triple."""
        edge_ids = compute_on_leader(self.workers, lambda: torch.randperm(len(self.adjacency), dtype=torch.int32))
        return edge_ids.to(self.reader.device).tensor_split(self.steps_per_epoch)

    def load_initial_weights(self, initial_weights: InitialWeights) -> None:
        """Entities and relations that the previous run lacks keep their random initialisation."""
        network = self.live.network
        device = self.adjacency.degree.device
        tensors = initial_weights.tensors
        if "table" not in tensors or tensors["table"].shape[1] != sum(network.table_widths.values()):
            raise InputError(
                "the run to start from has another model, recipe or width; "
                "use its model, recipe and dim, or train from scratch"
            )
        previous_entity, previous_relation = (ids.to(device) for ids in initial_weights.previous_ids)
        previous_entity = self.workers.get_shard(previous_entity)
        # "ring" is the hop count to a trained entity. An unreachable entity has no embedding to copy.
        has_embedding = (previous_entity >= 0) & (tensors["ring"].to(device)[previous_entity] < UNREACHABLE_HOPS)
        rows = has_embedding.nonzero()[:, 0]
        for name, table in network.split_table(tensors["table"].to(device)).items():
            self.live.tables[name][rows] = table[previous_entity[rows]]
        _load_network_weights(network, tensors, previous_relation)
        self.average.load_state_dict(self.live.state_dict())
        self.best.load_state_dict(self.live.state_dict())

    def update_weights(self, step: int) -> None:
        self.apply_schedule(step, self.epochs, self._optimizer_settings.learning_rate)

    def apply_schedule(self, step: int, num_epochs: int, peak_learning_rate: float) -> None:
        """Takes the optimiser step `step` (from 0) of a schedule of `num_epochs` epochs, and updates `average`."""
        schedule = self._optimizer_settings.schedule
        learning_rate = peak_learning_rate * min((step + 1) / schedule.warm_up_steps, 1)
        if schedule.has_linear_decay:
            learning_rate *= 1 - step / (num_epochs * self.steps_per_epoch)
        other_group, layer_group = self.optimizer.param_groups
        other_group["lr"] = learning_rate
        layer_group["lr"] = learning_rate * schedule.layer_rate_scale
        self.optimizer.step()
        if self.sparse_tables is not None:
            decay_factor = 1 - learning_rate * self._optimizer_settings.weight_decay
            row_step = RowStep(learning_rate * schedule.row_rate_scale, decay_factor, schedule.second_moment_decay)
            self.sparse_tables.apply_gradients(row_step)
        self._update_average(self.average.network, self.live.network, step, self._network_averaging_interval)
        self._update_average(self.average.tables, self.live.tables, step, self._table_averaging_interval)

    def _update_average(self, average: nn.Module, live: nn.Module, step: int, interval: int) -> None:
        """Moves `average` towards `live` after every `interval` steps of an epoch, and after its last step."""
        step_in_epoch = step % self.steps_per_epoch
        new_step_count = step_in_epoch % interval + 1
        if new_step_count < interval and step_in_epoch + 1 < self.steps_per_epoch:
            return
        # `live` stands for the steps since the last update, and `average` for a fraction of all earlier steps.
        averaged_step_count = (step + 1 - new_step_count) * self._optimizer_settings.schedule.averaging_fraction
        live_weight = new_step_count / (new_step_count + averaged_step_count)
        lerp_tensors_(list(average.parameters()), [weight.detach() for weight in live.parameters()], live_weight)

    def compute_validation_metrics(self) -> EpochMetrics:
        return self.validation(self._build_scorer(self.average, self.validation.candidates))

    def store_best_weights(self) -> None:
        self.best.load_state_dict(self.average.state_dict())

    def finish_training(self, epoch_count: int, progress: bool | None) -> None:
        """Releases the optimiser and all weights but `best`."""
        del self.live, self.average, self.module, self.optimizer, self.reader
        self.sparse_tables = None

    def build_best_scorer(self) -> Scorer:
        return self._build_scorer(self.best, None)

    def _build_scorer(self, weights: Weights[NetworkT], candidates: Tensor | None) -> Scorer:
        adjacency = self.adjacency
        cutoff = torch.full_like(adjacency.degree, len(adjacency.triples))  # every entity sees all its edges
        tables = self.gather_tables(weights)
        view = GraphView(tables, adjacency, cutoff, adjacency.num_entities, self._penalties, candidates=candidates)
        return weights.network.build_scorer(view)

    def build_model(self, graph: KnowledgeGraph) -> EmbeddingModel:
        # The model builds its own adjacency and one concatenated table. Keeping the task's would double peak memory.
        del self.adjacency, self.validation
        network = self.best.network
        table = torch.cat([self.best.tables.pop(name) for name in network.table_widths], 1)
        table = gather_table(self.workers, table, len(graph.entities)).to(table.device)
        return EmbeddingModel.from_trained_table(network, table, graph, self.workers)
