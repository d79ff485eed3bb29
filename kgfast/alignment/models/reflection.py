"""The default alignment model: attention over neighbors, each reflected by its relation, with Dual-AMN's loss scaling.

The *entity channel* starts from the mean of an entity's neighbors' embeddings, and the *relation channel* from the mean
of its relations' embeddings. In each channel, layer `k` computes

    h[k]_i = tanh(sum_j softmax_j(LeakyReLU(a1 . h[k-1]_i + a2 . v_j + a3 . r_ij)) (v_j - 2 (v_j . r_ij) r_ij))

where `v = h[k - value_lag]` and `r` has length 1. With `x` the concatenation of all layers of both channels, the loss
of a known pair `(i, p)` is

    (sharpness / sigma_i) |x_i - x_p|^2 + log sum_n exp(-(sharpness / sigma_i) |x_i - x_n|^2)

over sampled negatives `n`, whose squared distances from `x_i` have the standard deviation `sigma_i`.

Label propagation follows training. Both entities of an anchor get the same *signature*, a random vector of +1 and -1,
and each entity sums its neighbors' signatures. Signatures are nearly orthogonal, so the dot product of two sums counts
the anchors that both entities are adjacent to.
"""

import math
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Annotated, Any

import torch
from torch import Tensor, nn
from torch.nn.functional import linear, normalize, pad

from kgfast import _native
from kgfast._index_ops import take_first_rows
from kgfast.alignment.embedding_space import EmbeddingSpace
from kgfast.alignment.graph_pair import GraphPair
from kgfast.alignment.models.base import AlignmentRecipe, AlignmentTask
from kgfast.alignment.models.encoder import OutputGetter, PairEncoder, TableExtender
from kgfast.alignment.models.sampling import sample_block_edges, sample_incoming_edges
from kgfast.data import KnowledgeGraph
from kgfast.data.edges import add_inverse_triples
from kgfast.graph import Graph, build_trusted_graph
from kgfast.nn import build_relation_incidence, compute_neighbor_mean
from kgfast.nn._dropout import sample_keep_mask
from kgfast.ops import info_nce, neighbor_aggregate, neighbor_attention
from kgfast.train.recipes import Count, Positive, Rate, make_range_validator

_STD_SAMPLE_SIZE = 256  # negatives from which `sigma` is estimated
_SIGNATURE_NORM = 0.7  # the layers' outputs have norm 1, so the signatures contribute a third of a cosine


@dataclass(frozen=True)
class ReflectionRecipe(AlignmentRecipe):
    heads: Annotated[int, make_range_validator(1, 64)] = 8
    value_lag: Annotated[int, make_range_validator(1, 2)] = 1
    dropout: Rate = 0.3
    sharpness: Positive = 30.0
    attention_learning_rate: Positive = 0.02
    label_dim: Count = 512
    label_rounds: Annotated[int, make_range_validator(0, 100)] = 2

    @property
    def signature_dim(self) -> int:
        return self.label_dim if self.label_rounds else 0

    def build_encoder(self, graphs: GraphPair) -> "ReflectionEncoder":
        return ReflectionEncoder(graphs.num_entities, graphs.num_relations, self)

    def build_task(self, graphs: GraphPair, known_pairs: Tensor, device: torch.device) -> "ReflectionTask":
        return ReflectionTask(graphs, known_pairs, self, device)

    def estimate_floats_per_entity(self) -> int:
        output_vectors = 4 * (self.layers + 1)  # two channels, before and after concatenation
        input_vectors = 1 if self.mini_batch else 3  # full-batch training adds the gradient and the optimizer's state
        signature_floats = 9 * self.signature_dim // 4  # once as int8, and twice as float32
        return self.dim * (output_vectors + input_vectors) + signature_floats


@dataclass(frozen=True)
class RelationalHop:
    """An edge in each direction for each triple, where the inverse direction has its own relation id."""

    graph: Graph
    edge_type: Tensor  # [E]
    log_edge_weight: Tensor  # [E, 1]: -log(number of parallel edges), so that those count as one neighbor
    incidence: Graph | None  # from each relation to the entities that have it; only in the first layer's hop

    @classmethod
    def from_triples(cls, triples: Tensor, num_entities: int, num_relations: int) -> "RelationalHop":
        target, edge_type, source = add_inverse_triples(triples, num_relations).T
        incidence = build_relation_incidence(target, edge_type, num_entities, 2 * num_relations)

        # Sorting by target lets kernels read per-edge scores sequentially, and makes parallel edges consecutive.
        edge_keys, order = torch.sort(target * num_entities + source, stable=True)
        is_loop = (source == target)[order]
        edge_keys = edge_keys[~is_loop]
        order = order[~is_loop]
        _, key_index, parallel_count = edge_keys.unique_consecutive(return_inverse=True, return_counts=True)
        log_edge_weight = -parallel_count[key_index].float().log()[:, None]

        edge_index = torch.stack([source[order], target[order]])
        graph = Graph.from_edge_index(edge_index, num_entities, edge_type[order], num_relations=2 * num_relations)
        return cls(graph, edge_type[order], log_edge_weight, incidence)

    def sample_block(self, target_ids: Tensor, max_neighbors: int | None) -> tuple[Tensor, "RelationalHop"]:
        num_relations = self.graph.num_relations
        source_ids, source_index, target_index, edge_ids = sample_block_edges(self.graph, target_ids, max_neighbors)
        edge_type = self.edge_type[edge_ids]
        graph = build_trusted_graph(
            source_index, target_index, (len(source_ids), len(target_ids)), edge_type, num_relations
        )
        incidence = None
        if self.incidence is not None:
            relation_ids, entity_index, _ = sample_incoming_edges(self.incidence, target_ids, max_neighbors)
            incidence = build_trusted_graph(relation_ids, entity_index, (num_relations, len(target_ids)))
        return source_ids, RelationalHop(graph, edge_type, self.log_edge_weight[edge_ids], incidence)


class ReflectionLayer(nn.Module):
    """Attention with a Householder reflection for each relation.

    A reflection preserves distances, so the alignment of the known pairs carries over to entities further away.
    Each head computes its scores from whole vectors, and reflects and sums its own slice of them.
    """

    def __init__(self, dim: int, num_heads: int) -> None:
        super().__init__()
        bound = math.sqrt(6 / (dim + 3))
        self.attention = nn.Parameter(torch.empty(3, num_heads, dim).uniform_(-bound, bound))  # a1, a2 and a3

    def forward(self, value: Tensor, query: Tensor, unit_relations: Tensor, hop: RelationalHop) -> Tensor:
        """Maps `[sources, dim]` values to `[targets, dim]`. `unit_relations` is `[relations, heads, dim / heads]`."""
        query_weight, key_weight, relation_weight = self.attention
        if value is query:  # one matrix product then gives both scores
            query_score, key_score = linear(value, self.attention[:2].flatten(0, 1)).chunk(2, dim=1)
        else:
            query_score = linear(query, query_weight)
            key_score = linear(value, key_weight)
        output = neighbor_attention(
            take_first_rows(query_score, hop.graph.num_targets),
            key_score,
            value.unflatten(1, unit_relations.shape[1:]),
            hop.graph,
            edge_score=linear(unit_relations.flatten(1), relation_weight).index_select(0, hop.edge_type),
            edge_bias=hop.log_edge_weight.expand(-1, len(relation_weight)),
            relation=unit_relations,
            compose="reflect",
        )
        return output.tanh_().flatten(1)


class ReflectionEncoder(PairEncoder[RelationalHop]):
    """In the list of outputs, layer `k` has index `2k + 1` for the entity channel and `2k + 2` for the other."""

    def __init__(self, num_entities: int, num_relations: int, recipe: ReflectionRecipe) -> None:
        super().__init__()
        dim = recipe.dim
        self.value_lag = recipe.value_lag
        self.num_heads = max(count for count in range(1, recipe.heads + 1) if dim % count == 0)
        self.entities = nn.Parameter(torch.empty(num_entities, dim).uniform_(-0.05, 0.05))
        self.relations = nn.Parameter(torch.empty(2 * num_relations, dim).uniform_(-0.05, 0.05))
        self.entity_layers = nn.ModuleList(ReflectionLayer(dim, self.num_heads) for _ in range(recipe.layers))
        self.relation_layers = nn.ModuleList(ReflectionLayer(dim, self.num_heads) for _ in range(recipe.layers))
        # The anchor signatures. Their key is `signs` in a checkpoint, and `labels` in a saved run.
        self.signs = nn.Buffer(torch.zeros(num_entities, recipe.signature_dim, dtype=torch.int8))
        self.saved_key_map = {"signs": "labels"}

    def build_hops(self, graphs: GraphPair, known_pairs: Tensor) -> list[RelationalHop]:
        triples = graphs.concatenate_triples().to(self.entities.device)
        mean_hop = RelationalHop.from_triples(triples, graphs.num_entities, graphs.num_relations)
        attention_hop = replace(mean_hop, incidence=None)
        return [mean_hop] + [attention_hop] * len(self.entity_layers)

    def apply_layer(self, layer: int, get_output: OutputGetter, hop: RelationalHop) -> list[Tensor]:
        """Returns the output of each channel. Layer 0 computes the two means."""
        num_sources = hop.graph.num_sources
        if hop.incidence is not None:
            entity_mean = compute_neighbor_mean(
                take_first_rows(get_output(0), num_sources), hop.graph, hop.log_edge_weight
            )
            return [entity_mean.tanh(), compute_neighbor_mean(self.relations, hop.incidence).tanh()]

        query_indices = (2 * layer - 1, 2 * layer)  # the previous layer
        if self.value_lag == 1:
            value_indices = query_indices
        elif layer == 1:
            value_indices = (0, 2)  # only the entity channel has an input before its mean
        else:
            value_indices = (2 * layer - 3, 2 * layer - 2)

        unit_relations = normalize(self.relations.unflatten(1, (self.num_heads, -1)), dim=2)
        modules = (self.entity_layers[layer - 1], self.relation_layers[layer - 1])
        return [
            module(take_first_rows(get_output(value_index), num_sources), get_output(query_index), unit_relations, hop)
            for module, value_index, query_index in zip(modules, value_indices, query_indices, strict=True)
        ]

    def concatenate_outputs(self, outputs: list[Tensor], rows: Tensor | None, dtype: torch.dtype) -> Tensor:
        """Returns `2 * (layers + 1) * dim` columns: the entity channel's layers, and then the relation channel's."""
        components = outputs[1::2] + outputs[2::2]
        selected = [(output if rows is None else output.index_select(0, rows)).to(dtype) for output in components]
        return torch.cat(selected, 1)

    def compute_embeddings(self, hops: Sequence[RelationalHop]) -> Tensor:
        """Returns the normalized outputs, followed by the signature features."""
        embeddings = super().compute_embeddings(hops)
        normalize(embeddings, out=embeddings)
        if not self.signs.shape[1]:
            return embeddings
        return torch.cat([embeddings, self.compute_signature_features(hops[0])], 1)

    def compute_signature_features(self, hop: RelationalHop) -> Tensor:
        return normalize(propagate_signatures(self.signs, hop)).mul_(_SIGNATURE_NORM)

    def get_table_extenders(self) -> dict[str, TableExtender]:
        return super().get_table_extenders() | {"signs": _append_zeros}


def _append_zeros(table: Tensor, graph: KnowledgeGraph) -> Tensor:
    return pad(table, (0, 0, 0, len(graph.entities) - len(table)))


def generate_signatures(anchors: Tensor, num_entities: int, dim: int) -> Tensor:
    """Returns `[num_entities, dim]` int8, with zeros for an entity in no anchor. `anchors` has joint ids.

    It does not change torch's global random state.
    """
    generator = torch.Generator().manual_seed(0)
    signatures = torch.randint(2, (len(anchors), dim), dtype=torch.int32, generator=generator) * 2 - 1
    # An entity in several anchors gets the sign of their sum.
    totals = signatures.new_zeros(num_entities, dim)
    totals.index_add_(0, anchors[:, 0], signatures)
    totals.index_add_(0, anchors[:, 1], signatures)
    return totals.sign_().to(torch.int8)


def propagate_signatures(signatures: Tensor, hop: RelationalHop) -> Tensor:
    """Returns the sum of each entity's neighbors' signatures, weighted by degree like terms in TF-IDF."""
    degree = hop.graph.in_degree().clamp_min(1)
    idf = (len(degree) / degree.float()).log1p()[:, None]
    return neighbor_aggregate((signatures * idf).unsqueeze(1), hop.graph, weight=hop.log_edge_weight.exp()).squeeze(1)


def compute_alignment_loss(
    embeddings: Tensor, query_index: Tensor, positive_index: Tensor, negative_index: Tensor, sharpness: float
) -> Tensor:
    """Returns the mean of the loss in the module docstring.

    Args:
        embeddings: `[entities, dim]`, whose rows the other tensors index.
        query_index: `[Q]`.
        positive_index: `[Q]`: each query's counterpart.
        negative_index: The negatives that all queries share, in random order.
        sharpness: The logit scale.
    """
    # Distances become dot products: -|x - z|^2 = 2 [x, -1/2] . [z, |z|^2] - |x|^2. The last term is constant for a
    # query, and the factor 2 cancels in the division by `sigma`.
    queries = embeddings.index_select(0, query_index)
    queries = torch.cat([queries, queries.new_full((len(queries), 1), -0.5)], 1)
    keys = torch.cat([embeddings, (embeddings * embeddings).sum(1, keepdim=True)], 1)
    with torch.no_grad():
        sample_scores = queries.float() @ keys[negative_index[:_STD_SAMPLE_SIZE]].float().T
        sigma = sample_scores.std(1, correction=0).clamp_min(1e-6)
    return info_nce(
        queries,
        keys,
        positive_index,
        negative_index,
        temperature=sigma / sharpness,
        exclude=query_index,
        decoupled=True,
    )


class ReflectionTask(AlignmentTask):
    """Contrasts each entity of a pair with its counterpart and with negatives sampled from both graphs."""

    min_epochs = 10
    min_steps = 48
    squared_gradient_decay = 0.9
    encoder: ReflectionEncoder
    recipe: ReflectionRecipe

    def __init__(self, graphs: GraphPair, known_pairs: Tensor, recipe: ReflectionRecipe, device: torch.device) -> None:
        super().__init__(graphs, known_pairs, recipe, device)
        self.register_tables({"entities": self.encoder.entities})
        dense_tables = [table for table in (self.encoder.entities, self.encoder.relations) if table.requires_grad]
        attention_parameters = [*self.encoder.entity_layers.parameters(), *self.encoder.relation_layers.parameters()]
        groups: list[dict[str, Any]] = [
            {"params": dense_tables, "lr": recipe.learning_rate},
            {"params": attention_parameters, "lr": recipe.attention_learning_rate},
        ]
        self.optimizer = torch.optim.RMSprop(groups, alpha=self.squared_gradient_decay)

    def loss(self, batch: Tensor) -> Tensor:
        negative_ids = self.reader.sample_negatives(self.recipe.negatives)
        device = negative_ids.device

        # Only the entities that this step compares are concatenated and get dropout, and each only once.
        entity_ids, inverse_index = torch.cat([batch.flatten().to(device), negative_ids]).unique(return_inverse=True)
        pair_index = inverse_index[: batch.numel()].view(-1, 2)
        negative_index = inverse_index[batch.numel() :]

        # bfloat16 costs no accuracy here, and makes the loss several times faster on hardware that supports it.
        embeddings = self.encode_batch(entity_ids, _native.get_loss_dtype(device)).outputs
        # Dropout needs no rescaling, because the loss is invariant to it.
        embeddings = embeddings * sample_keep_mask(embeddings, self.recipe.dropout)

        # Each pair gives two queries, one in each direction.
        query_index = pair_index.flatten()
        positive_index = pair_index.flip(1).flatten()
        return compute_alignment_loss(embeddings, query_index, positive_index, negative_index, self.recipe.sharpness)

    @torch.no_grad()
    def compute_embedding_space(self) -> EmbeddingSpace:
        """Adds label propagation. A round's anchors are the visible pairs and the pairs predicted so far."""
        signatures = self.encoder.signs.zero_()
        num_entities, signature_dim = signatures.shape
        embeddings = self.encoder.compute_embeddings(self.hops)
        for round_index in range(self.recipe.label_rounds):
            # In the first round the signature features are zero, so omitting them saves time.
            search_embeddings = embeddings if round_index else embeddings[:, :-signature_dim]
            predicted_pairs = self._split_embeddings(search_embeddings).predict_pairs()
            anchors = self.graphs.to_joint_ids(torch.cat([self._visible_pairs, predicted_pairs]))
            signatures.copy_(generate_signatures(anchors, num_entities, signature_dim))
            embeddings[:, -signature_dim:] = self.encoder.compute_signature_features(self.hops[0])
        return self._split_embeddings(embeddings)
