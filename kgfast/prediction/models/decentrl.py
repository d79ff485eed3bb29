"""decentRL's link prediction model (Guo et al., arXiv:2010.08114), with the structure and settings of its code.

    g0       = gate(mean_j W e_j)                   `gate` multiplies by a summary of the entity's relations
    g1       = 2 g0 + gate(DANLayer((e, g0)))
    query    = sharpness * unit(decoder(unit([e, g1]), unit(q)))
    score(t) = query . key_t + bias_t

The first two lines are `kgfast.DAN(variant="prediction")`.
The loss is a softmax over the candidates, plus the auto-distiller's loss.
"""

import dataclasses
from collections.abc import Iterable
from functools import partial
from typing import Annotated, Any

import torch
from torch import Tensor, nn
from torch.nn.functional import normalize

from kgfast import _native
from kgfast._batches import compact_ids
from kgfast.data import KnowledgeGraph
from kgfast.data.edges import Adjacency, Edges
from kgfast.graph import build_trusted_graph
from kgfast.nn import DAN, AutoDistiller, build_relation_incidence
from kgfast.nn._dropout import apply_dropout
from kgfast.ops import info_nce
from kgfast.prediction.embedding_model import EmbeddingModel
from kgfast.prediction.embedding_training import (
    EmbeddingTask,
    OptimizerSettings,
    Schedule,
    estimate_embedding_training_bytes,
    restore_embedding_model,
)
from kgfast.prediction.model import FULL_MEMORY_FRACTION, MemoryFraction, PredictionRecipe, Validation
from kgfast.prediction.query_scoring import DECODERS, MAX_SOFTMAX_LOSS, DecoderName, QueryBatch, QueryNetwork
from kgfast.storage.saved_run import SavedRun
from kgfast.train.recipes import Count, Positive, Rate, Switch, Weight, make_range_validator
from kgfast.train.tables import Tables, compact_table
from kgfast.train.workers import SINGLE_WORKER, Workers

_DISTILLER_NEGATIVES = 64
_FIXED_POINT_ONE = 1 << 24  # cumulative probabilities are fixed-point integers, as some devices have no float64
# Maps substrings of the `state_dict` keys to those in a saved run.
_SAVED_KEY_MAP = {
    "dan.relations": "pooled_relations",
    "dan.norms.0.": "norm.",
    "dan.lin_mean.": "mean_value.",
    "dan.query_norms.0.": "query_norm.",
    "dan.layers.0.": "attention.",
    "dan.result_norms.0.": "gates.0.norm.",
    "dan.result_norms.1.": "gates.1.norm.",
    "dan.poolings.": "gates.",
}


@dataclasses.dataclass(frozen=True, kw_only=True)
class DecentRLRecipe(PredictionRecipe):
    """The defaults are the authors' settings for FB15K-237. The `paper` recipe adds their log-uniform negatives."""

    max_epochs: Count = 499
    dim: Count = 512
    learning_rate: Positive = 0.003
    weight_decay: Weight = 0.0
    batch_size: Count = 2048
    decoder: DecoderName = "complex"
    patience: Count = 50
    dropout: Rate = 0.5
    sharpness: Positive = 1.0
    attention_dropout: Rate = 0.3
    distiller_weight: Weight = 0.001
    negatives: Count = 8192
    log_uniform: Switch = False
    neighbors: Annotated[int, make_range_validator(1, 1024)] | None = None

    def get_mini_batch_defaults(self, is_large: bool) -> dict[str, Any]:
        return {"neighbors": 64}

    def build_network(self, adjacency: Adjacency) -> "DecentRL":
        return DecentRL(adjacency.num_relations, self)

    def build_task(
        self, adjacency: Adjacency, validation: Validation, workers: Workers = SINGLE_WORKER
    ) -> "DecentRLTask":
        return DecentRLTask(adjacency, validation, self, workers)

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
            table_width=3 * self.dim,
            num_network_weights=self.dim * (6 * num_relations + 8 * self.dim),
            is_mini_batch=bool(self.mini_batch),
            memory_fraction=memory_fraction,
        )

    def scale_width(self, dim: int) -> "DecentRLRecipe":
        """Returns the recipe at the width `dim`, with scores that keep their learning speed and dropout noise.

        An Adam step moves a score in proportion to `sqrt(dim)`, which `sharpness` compensates. The three dropouts add
        the variance `(1 - dropout) ** -3 - 1` to each channel, and a score's variance is that divided by `dim`.
        """
        width_ratio = dim / self.dim
        channel_variance = width_ratio * ((1 - self.dropout) ** -3 - 1)
        dropout = 1 - (1 + channel_variance) ** (-1 / 3)
        sharpness = self.sharpness / width_ratio**0.5
        return dataclasses.replace(self, dim=dim, dropout=round(dropout, 2), sharpness=round(sharpness, 2))


def _create_glorot_matrix(row_count: int, column_count: int) -> Tensor:
    return nn.init.xavier_uniform_(torch.empty(row_count, column_count))


class DecentRL(QueryNetwork):
    """The encoder adds a self-loop to each entity, and candidates have a separate table of keys.

    Both DAN steps aggregate the raw embeddings `e`, so one hop suffices: encoding only a batch's entities gives the
    same vectors as encoding the full graph.
    """

    def __init__(self, num_relations: int, recipe: DecentRLRecipe) -> None:
        super().__init__()
        dim = recipe.dim
        self.recipe = recipe
        self.num_relations = num_relations
        self.table_widths = {"embedding": dim, "key": 2 * dim, "bias": 1}
        self.saved_key_replacements = _SAVED_KEY_MAP
        self.decoder_relations = nn.Parameter(_create_glorot_matrix(2 * num_relations, 2 * dim))
        self.dan = DAN(
            dim,
            num_layers=1,
            num_relations=2 * num_relations,
            combine="multiply",
            output="last",
            dropout=recipe.attention_dropout,
            norm=False,
            variant="prediction",
        )
        self.distiller = AutoDistiller(2 * dim, dim)

    def create_tables(self, num_entities: int) -> dict[str, Tensor]:
        return {
            "embedding": _create_glorot_matrix(num_entities, self.recipe.dim),
            "key": _create_glorot_matrix(num_entities, 2 * self.recipe.dim),
            "bias": torch.zeros(num_entities, 1),
        }

    def get_keys(self, tables: Tables) -> Tensor:
        return tables["key"]

    def encode_entities(self, tables: Tables, entities: Tensor, edges: Edges) -> Tensor:
        """Returns `unit([e, g1])`, of shape `[len(entities), 2 * dim]`. `edges.row` indexes `entities`."""
        table = tables["embedding"]
        row_count = len(entities)

        # A bipartite graph from the distinct neighbours to the rows, with self-loops and without parallel edges.
        row = torch.cat([edges.row, torch.arange(row_count, device=table.device)])
        source_ids, source = compact_ids(torch.cat([edges.neighbor, entities]))
        source_count = len(source_ids)
        edge_keys, _ = compact_ids(row * source_count + source)
        graph = build_trusted_graph(edge_keys % source_count, edge_keys // source_count, (source_count, row_count))

        # The distinct relations of each row. Dropping consecutive duplicates first leaves far fewer pairs to sort.
        num_directed = 2 * self.num_relations
        pair_keys = (edges.row * num_directed + edges.relation).unique_consecutive()
        incidence = build_relation_incidence(
            pair_keys // num_directed, pair_keys % num_directed, row_count, num_directed
        )

        # One `index_select` for both, because each call's gradient is as large as the table.
        embeddings = table.index_select(0, torch.cat([source_ids, entities]))
        source_embeddings, own_embeddings = embeddings.split([source_count, row_count])
        layer_outputs = {-1: self.dan.start(source_embeddings)}
        for layer in (0, 1):
            layer_outputs[layer] = self.dan.step(layer, layer_outputs.__getitem__, graph, incidence)
        return normalize(torch.cat([own_embeddings, layer_outputs[1]], 1))

    def encode_queries(self, tables: Tables, queries: QueryBatch, edges: Edges) -> Tensor:
        return self.apply_decoder(self.encode_entities(tables, queries.entity, edges), queries.relation)

    def apply_decoder(self, entity_vectors: Tensor, relation: Tensor) -> Tensor:
        """Returns the query embedding for each entity vector and directed relation id."""
        drop_elements = partial(apply_dropout, rate=self.recipe.dropout, training=self.training)
        relation_vectors = normalize(self.decoder_relations).index_select(0, relation)
        decoded = DECODERS[self.recipe.decoder](drop_elements(entity_vectors), drop_elements(relation_vectors))
        return drop_elements(self.recipe.sharpness * normalize(decoded))


class LogUniformSampler:
    """Samples `count` distinct entities, with inclusion probabilities proportional to 1 / (rank by degree).

    These are the authors' negatives. They always include the hubs, which are hard negatives for most queries.
    Entities of equal degree get the mean probability of their ranks.
    """

    def __init__(self, degree: Tensor, count: int) -> None:
        self._count = min(count, len(degree))
        # Each group of equal degree has the ranks [start, stop), counted from 1, and the mass log(stop / start).
        _, group, group_size = degree.cpu().neg().unique(return_inverse=True, return_counts=True)
        stop = group_size.cumsum(0).double() + 1
        start = stop - group_size
        # The probabilities, clamped to 1, must sum to `count`. Each entry is the scale that achieves this if exactly
        # the ranks before `start` are clamped, and the largest entry is the consistent one.
        scale = ((self._count + 1 - start) / (stop[-1] / start).log()).max()
        self._probability = (scale * (stop / start).log() / group_size).clamp(max=1)[group]
        self.log_probability = self._probability.log().to(degree.device, torch.float32)
        self.shuffle_entities()

    def shuffle_entities(self) -> None:
        """Draws a new order of the entities, which determines the ones that can be in the same sample."""
        device = self.log_probability.device
        order = torch.randperm(len(self._probability))
        cumulative = (self._probability[order].cumsum(0) * _FIXED_POINT_ONE).round().long()
        self._order = order.to(device)
        self._boundaries = cumulative[:-1].to(device)

    def sample_entities(self) -> Tensor:
        """Systematic sampling: looks up the points `offset, offset + 1, ...` in the cumulative probabilities."""
        device = self._boundaries.device
        offset = torch.randint(_FIXED_POINT_ONE, (1,), device=device)
        points = offset + torch.arange(self._count, device=device) * _FIXED_POINT_ONE
        return self._order[torch.searchsorted(self._boundaries, points, right=True)]


class DecentRLTask(EmbeddingTask[DecentRL]):
    """Predicts both endpoints of every triple in each epoch. A batch is a tensor of edge ids."""

    max_loss = MAX_SOFTMAX_LOSS

    def __init__(self, adjacency: Adjacency, validation: Validation, recipe: DecentRLRecipe, workers: Workers) -> None:
        super().__init__(
            recipe.build_network(adjacency),
            adjacency,
            validation,
            recipe,
            workers,
            optimizer_settings=OptimizerSettings(
                recipe.learning_rate, recipe.weight_decay, recipe.batch_size, Schedule()
            ),
            num_queries=len(adjacency),
        )
        self.epochs = recipe.epochs or recipe.max_epochs
        self.max_epochs_without_improvement = None if recipe.epochs else recipe.patience
        self._recipe = recipe
        self._sampler = LogUniformSampler(adjacency.degree, recipe.negatives) if recipe.log_uniform else None

    def sample_batches(self) -> Iterable[Tensor]:
        if self._sampler is not None:
            self._sampler.shuffle_entities()
        return self.sample_edge_batches()

    def loss(self, batch: Tensor) -> Tensor:
        network = self.live.network
        recipe = self._recipe
        sampler = self._sampler
        query_edges = self.adjacency.get_edges_by_id(batch)
        entity_ids, inverse_index = query_edges.row.unique(return_inverse=True)  # each entity is encoded once
        if recipe.neighbors:
            edges = self.adjacency.sample_edges(entity_ids, recipe.neighbors)
        else:
            edges = self.adjacency.get_incident_edges(entity_ids)
        negative_ids = self.reader.sample_negatives(recipe.negatives) if sampler is None else sampler.sample_entities()
        distiller_negative_ids = self.reader.sample_negatives(_DISTILLER_NEGATIVES)
        # From here on, entities are identified by their rows in `tables`.
        tables, (entities, neighbors, targets, negatives, distiller_negatives) = self.reader.lookup_rows(
            entity_ids, edges.neighbor, query_edges.neighbor, negative_ids, distiller_negative_ids
        )

        bias = tables["bias"][:, 0]
        if sampler is not None:  # the log-Q correction gives the loss the same optimum as the full softmax
            log_probabilities = sampler.log_probability[torch.cat([query_edges.neighbor, negative_ids])]
            bias = bias - torch.zeros_like(bias).index_put_((torch.cat([targets, negatives]),), log_probabilities)
        vectors = network.encode_entities(tables, entities, edges._replace(neighbor=neighbors)).index_select(
            0, inverse_index
        )
        query_embeddings = network.apply_decoder(vectors, query_edges.relation).to(
            _native.get_loss_dtype(vectors.device)
        )
        loss = info_nce(query_embeddings, tables["key"], targets, negatives, bias=bias, sparse_query=True)
        if not recipe.distiller_weight:
            return loss

        # The distiller's teacher is the query entity's own, detached embedding.
        teacher_rows = torch.cat([entities[inverse_index], distiller_negatives])
        teachers, teacher_index = compact_table(tables["embedding"].detach(), teacher_rows)
        positive_index, negative_index = teacher_index.split([len(inverse_index), len(distiller_negatives)])
        distiller_loss = network.distiller(vectors, normalize(teachers), positive_index, negative_index)
        return loss + recipe.distiller_weight * distiller_loss

    def finish_training(self, epoch_count: int, progress: bool | None) -> None:
        super().finish_training(epoch_count, progress)
        self._sampler = None  # it has several numbers per entity
