"""The network of the model `dan`: decentralized attention (DAN), conditioned on the query, with a copy term.

For a query `(h, q, ?)`, with `e_j` and `r_j` the embedding and the relation of h's neighbour j:

    d0       = norm(mean_j (e_j * scale[r_j] + shift[r_j]))
    d1       = norm(sum_j softmax_j(LeakyReLU(a1 . d0 + a2 . e_j) + affinity(q, r_j)) e_j * scale'[r_j])
    query    = decoder(W [d0, d1], q) + shift'[q] + gate[q] * d1 + MLP([d0, d1, q])
    score(t) = query . e_t + bias_t + sum_{j = t} copy(q, r_j) - penalty[q] * (t is a target of q for another entity)

The loss is a softmax over the candidates, with the query's own edge hidden. The query embedding does not depend on
h's own embedding, so a new entity is queried in the same way as a trained one. The penalty is in novelty.py.

csrc/cpu/dan_step.cpp implements the same equations for mini-batches on a CPU. The names of the modules' parameters
and buffers are keys of saved runs, and that kernel looks its weights up by them.
"""

import math
from typing import NamedTuple

import torch
from torch import Tensor, nn
from torch.nn.functional import pad

from kgfast import _native
from kgfast._batches import compact_ids, sort_by_key
from kgfast.data.edges import Adjacency, Edges
from kgfast.graph import build_trusted_graph, replace_sources_with_relations
from kgfast.nn._dropout import apply_dropout
from kgfast.nn._lazy import Resizable
from kgfast.ops.info_nce import info_nce
from kgfast.ops.neighbor_aggregate import neighbor_aggregate
from kgfast.ops.neighbor_attention import neighbor_attention
from kgfast.prediction.embedding_model import GraphView
from kgfast.prediction.model import Scorer
from kgfast.prediction.models.novelty import NoveltyScorer, compute_repeat_penalties
from kgfast.prediction.models.sampled_softmax import NegativeSample, compute_sampled_softmax_loss
from kgfast.prediction.query_scoring import DECODERS, QueryBatch, QueryNetwork
from kgfast.rules.one_hop_rules import OneHopRules, find_rule_indices
from kgfast.train.tables import TableReader, Tables, compact_table

# Raises the copy weights' effective learning rate: they must move about ten times as far as an embedding.
_COPY_WEIGHT_SCALE = 5.0
# Embeddings memorise the training targets, so training underestimates the copy term that unseen queries need.
_COPY_INFERENCE_GAIN = 2.0
_AFFINITY_RANK = 16  # must match csrc/core/dan_step.h


def _create_normal_parameter(*shape: int, mean: float = 0.0, std: float) -> nn.Parameter:
    return nn.Parameter(torch.empty(shape).normal_(mean, std))


class QueryAttention(nn.Module):
    """Computes `d0`, a mean of the neighbours, and `d1`, attention over them with `d0` as the attention query."""

    def __init__(self, num_directed: int, dim: int, heads: int) -> None:
        super().__init__()
        self.num_directed = num_directed
        self.mean_scale = _create_normal_parameter(num_directed, 1, dim, mean=1.0, std=0.5)
        self.mean_shift = _create_normal_parameter(num_directed, dim, std=0.1)
        self.value_scale = _create_normal_parameter(num_directed, heads, dim // heads, mean=1.0, std=0.5)
        # The low-rank factors of the affinity: `asks` for the query's relation, and `offers` for the edge's.
        self.asks = _create_normal_parameter(num_directed, heads, _AFFINITY_RANK, std=0.3)
        self.offers = _create_normal_parameter(num_directed, heads, _AFFINITY_RANK, std=0.3)
        self.query_score = nn.Linear(dim, heads)
        self.key_score = nn.Linear(dim, heads)
        self.mean_norm = nn.LayerNorm(dim)
        self.attention_norm = nn.LayerNorm(dim)

    def forward(
        self, table: Tensor, edges: Edges, row_count: int, query_relation: Tensor | None
    ) -> tuple[Tensor, Tensor]:
        """Returns `d0` and `d1`, each `[row_count, dim]`. Without `query_relation` `[row_count]`, the affinity is 0."""
        neighbors, source = compact_table(table, edges.neighbor)
        graph = build_trusted_graph(source, edges.row, (len(neighbors), row_count), edges.relation, self.num_directed)
        scaled_mean = neighbor_aggregate(
            neighbors[:, None], graph, relation=self.mean_scale, compose="multiply", reduce="mean"
        )
        mean_shift = neighbor_aggregate(self.mean_shift[:, None], replace_sources_with_relations(graph), reduce="mean")
        mean = self.mean_norm((scaled_mean + mean_shift)[:, 0])
        attended = neighbor_attention(
            self.query_score(mean),
            self.key_score(neighbors),
            neighbors.unflatten(1, self.value_scale.shape[1:]),
            graph,
            edge_bias=None if query_relation is None else self._compute_affinity(query_relation, edges),
            relation=self.value_scale,
            compose="multiply",
        )
        return mean, self.attention_norm(attended.flatten(1))

    def _compute_affinity(self, query_relation: Tensor, edges: Edges) -> Tensor:
        """Returns the attention bias `[edges, heads]` for each edge's relation and its query's relation."""
        # There are far fewer distinct relation pairs than edges, so each pair is computed once.
        pair_keys = query_relation[edges.row] * self.num_directed + edges.relation
        unique_keys, inverse_index = compact_ids(pair_keys, self.num_directed**2)
        query_factor = self.asks.index_select(0, unique_keys // self.num_directed)
        edge_factor = self.offers.index_select(0, unique_keys % self.num_directed)
        return (query_factor * edge_factor).sum(2).index_select(0, inverse_index)


class CopyLogits(NamedTuple):
    """Sparse terms of a score matrix: `scores[row, candidate] += logit`.

    There is an entry for each edge, followed by an entry for each query's own entity.
    """

    row: Tensor
    candidate: Tensor
    logit: Tensor

    @classmethod
    def from_edges(cls, queries: QueryBatch, edges: Edges, logit: Tensor) -> "CopyLogits":
        query_rows = torch.arange(len(queries.entity), device=edges.row.device)
        return cls(torch.cat([edges.row, query_rows]), torch.cat([edges.neighbor, queries.entity]), logit)

    def pad_rows(self, row_count: int, width: int) -> tuple[Tensor, Tensor]:
        """Returns the candidates, padded with -1, and the logits, padded with 0. Both are `[row_count, width]`."""
        ptr, order = sort_by_key(self.row, row_count)
        sorted_row = self.row[order]
        # After sorting by row, an entry's column is its offset from the start of its row.
        flat_index = torch.empty_like(sorted_row)
        flat_index[order] = sorted_row * width + torch.arange(len(order), device=order.device) - ptr[sorted_row]
        candidates = self.candidate.new_full((row_count * width,), -1).index_copy_(0, flat_index, self.candidate)
        logits = self.logit.new_zeros(row_count * width).index_copy(0, flat_index, self.logit)
        return candidates.view(row_count, width), logits.view(row_count, width)


class CopyTerm(Resizable):
    """Adds to each neighbour's score a weight for the rule `edge relation => query relation`.

    Only a rule that holds at least once in the graph has its own weight, which starts from the rule's confidence.
    All other rules share the last entry of `prior` and of `for_rule`, so there is no table of all relation pairs.
    """

    def __init__(self, num_relations: int, rules: OneHopRules) -> None:
        super().__init__()
        self.num_relations = num_relations
        # The support includes the training query's own triple, which is subtracted.
        confidence = (rules.support - 1) / (rules.body_count + 3)
        self.rule = nn.Buffer(rules.key)  # the sorted rule keys
        self.prior = nn.Buffer(pad(torch.log1p(100 * confidence), (0, 1)))
        self.gain = nn.Buffer(torch.tensor(_COPY_INFERENCE_GAIN))
        self.trust = nn.Parameter(torch.ones(1))  # the scale of `prior`
        self.for_rule = nn.Parameter(torch.zeros(len(rules.key) + 1))
        # For each query relation: a bias for all neighbours, and a bias for the query entity itself.
        self.for_any_neighbor = nn.Parameter(torch.zeros(2 * num_relations))
        self.for_itself = nn.Parameter(torch.zeros(2 * num_relations))

    def forward(self, queries: QueryBatch, edges: Edges) -> CopyLogits:
        query_relation = queries.relation[edges.row]
        rule_index = find_rule_indices(self.rule, query_relation, edges.relation, self.num_relations)
        edge_logit = (self.trust * self.prior + _COPY_WEIGHT_SCALE * self.for_rule).index_select(0, rule_index)
        edge_logit = edge_logit + _COPY_WEIGHT_SCALE * self.for_any_neighbor.index_select(0, query_relation)
        edge_logit = edge_logit * (1 if self.training else self.gain)
        self_logit = _COPY_WEIGHT_SCALE * self.for_itself.index_select(0, queries.relation)
        edge_logit = edge_logit * (query_relation != edges.relation)  # a known triple is no evidence for itself
        return CopyLogits.from_edges(queries, edges, torch.cat([edge_logit, self_logit]))

    def load_rule_weights(
        self, previous_keys: Tensor, previous_weights: Tensor, previous_directed: Tensor, num_previous: int
    ) -> None:
        """Sets `for_rule` from a previous run with `num_previous` relations. A new rule gets the weight 0.

        `previous_directed` `[2 * num_relations]` is each directed relation's id in that run, or -1.
        """
        rule_head = previous_directed[self.rule // len(previous_directed)]
        rule_body = previous_directed[self.rule % len(previous_directed)]
        previous_index = find_rule_indices(previous_keys, rule_head, rule_body, num_previous)
        is_present = (rule_head >= 0) & (rule_body >= 0) & (previous_index < len(previous_keys))
        self.for_rule.copy_(torch.cat([previous_weights[previous_index] * is_present, previous_weights[-1:]]))


class QueryDAN(QueryNetwork):
    """Without `rules`, there is no copy term. The head count is the largest divisor of `dim` up to `max_heads`."""

    new_entity_bias = 1.0

    def __init__(
        self,
        num_relations: int,
        rules: OneHopRules | None,
        *,
        dim: int,
        max_heads: int,
        decoder: str,
        dropout: float,
        novelty: float,
    ) -> None:
        super().__init__()
        self.num_relations = num_relations
        self.table_widths = {"embedding": dim, "bias": 1}
        self.dim = dim
        self.heads = next(count for count in range(max_heads, 0, -1) if dim % count == 0)
        self.decoder = decoder
        self.dropout = dropout
        self.novelty = novelty

        num_directed = 2 * num_relations
        self.attention = QueryAttention(num_directed, dim, self.heads)
        self.join = nn.Linear(2 * dim, dim)
        self.decoder_relations = _create_normal_parameter(num_directed, dim, std=1.0)
        self.shift = _create_normal_parameter(num_directed, dim, std=0.1)
        self.gate = _create_normal_parameter(num_directed, dim, std=0.1)
        self.mixer = nn.Sequential(nn.Linear(3 * dim, 2 * dim), nn.GELU(), nn.Linear(2 * dim, dim))
        self.copy = None if rules is None else CopyTerm(num_relations, rules)

    def create_tables(self, num_entities: int) -> dict[str, Tensor]:
        return {"embedding": torch.randn(num_entities, self.dim).mul_(0.1), "bias": torch.zeros(num_entities, 1)}

    def get_keys(self, tables: Tables) -> Tensor:
        return tables["embedding"]

    def encode_entities(self, tables: Tables, entities: Tensor, edges: Edges) -> Tensor:
        return self.join(torch.cat(self.attention(tables["embedding"], edges, len(entities), None), 1))

    def encode_queries(self, tables: Tables, queries: QueryBatch, edges: Edges) -> Tensor:
        mean, attended = self.attention(tables["embedding"], edges, len(queries.entity), queries.relation)
        hidden = apply_dropout(torch.cat([mean, attended], 1), self.dropout, self.training)
        relation = self.decoder_relations.index_select(0, queries.relation)
        shift = self.shift.index_select(0, queries.relation)
        gate = self.gate.index_select(0, queries.relation)
        decoded = DECODERS[self.decoder](self.join(hidden), relation) + shift + gate * attended
        return apply_dropout(decoded + self.mixer(torch.cat([hidden, relation], 1)), self.dropout, self.training)

    def score_queries(self, tables: Tables, queries: QueryBatch, edges: Edges, visible_edges: Edges) -> Tensor:
        scores = super().score_queries(tables, queries, edges, visible_edges)
        if self.copy is not None:
            copy_logits = self.copy(queries, edges)
            scores.index_put_((copy_logits.row, copy_logits.candidate), copy_logits.logit, accumulate=True)
        return scores

    def load_reindexed_weights(
        self, state: dict[str, Tensor], previous_directed: Tensor, num_previous: int
    ) -> dict[str, Tensor]:
        if self.copy is not None and "copy.for_rule" in state:
            self.copy.load_rule_weights(state["copy.rule"], state["copy.for_rule"], previous_directed, num_previous)
        return {name: weight for name, weight in state.items() if name != "copy.for_rule"}

    def compute_penalties(self, adjacency: Adjacency) -> Tensor:
        return self.novelty * compute_repeat_penalties(adjacency)

    def build_scorer(self, view: GraphView) -> Scorer:
        return NoveltyScorer(self, view)

    def compute_filtered_copy_logits(self, queries: QueryBatch, edges: Edges) -> CopyLogits:
        """Returns the copy term for the loss. As in filtered ranking, a query's other known targets get `-inf`."""
        is_known_target = pad(edges.relation == queries.relation[edges.row], (0, len(queries.entity)))
        if self.copy is None:
            copy_logits = CopyLogits.from_edges(queries, edges, is_known_target * 0.0)
        else:
            copy_logits = self.copy(queries, edges)
        return copy_logits._replace(logit=copy_logits.logit.masked_fill(is_known_target, -math.inf))

    def compute_loss(
        self, reader: TableReader, query_edges: Edges, edges: Edges, negatives: Tensor | NegativeSample, max_edges: int
    ) -> Tensor:
        """Returns the mean softmax loss of a batch.

        Args:
            reader: Provides the embedding tables.
            query_edges: Each is the query `(row, relation, ?)` with the target `neighbor`.
            edges: The edges that the encoder sees. `row` indexes the queries.
            negatives: Uniformly sampled entity ids, or a non-uniform sample, for which the logits are corrected.
            max_edges: The maximum number of `edges` of one query.
        """
        # From here on, entities are identified by their rows in `tables`.
        negative_ids = negatives.ids if isinstance(negatives, NegativeSample) else negatives
        tables, (neighbor, entity, target, negative_ids) = reader.lookup_rows(
            edges.neighbor, query_edges.row, query_edges.neighbor, negative_ids
        )
        queries = QueryBatch(entity, query_edges.relation)
        edges = edges._replace(neighbor=neighbor)

        query_embeddings = self.encode_queries(tables, queries, edges)
        copy_logits = self.compute_filtered_copy_logits(queries, edges)
        neighbor_candidates, neighbor_logits = copy_logits.pad_rows(len(entity), max_edges + 1)
        if isinstance(negatives, NegativeSample):
            negatives = negatives._replace(ids=negative_ids)
            return compute_sampled_softmax_loss(
                query_embeddings, tables, target, negatives, neighbor_candidates, neighbor_logits
            )
        return info_nce(
            query_embeddings.to(_native.get_loss_dtype(query_embeddings.device)),
            tables["embedding"],
            target,
            negative_ids,
            bias=tables["bias"][:, 0],
            extra_keys=neighbor_candidates.clamp(min=0),
            extra_logits=neighbor_logits,
        )
