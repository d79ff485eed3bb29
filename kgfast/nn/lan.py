"""The logic attention network, which weights each neighbour by rules and by attention to the query relation."""

from collections.abc import Callable
from functools import partial

import torch
from torch import Tensor, nn

from kgfast import _budgets, _native
from kgfast.graph import Graph
from kgfast.nn._linear_maps import is_unmodified
from kgfast.nn._messages import Messages
from kgfast.nn.aggregator import Encoder, Query
from kgfast.nn.logic_rules import LogicRules
from kgfast.nn.transition import Transition, get_edge_targets
from kgfast.ops.segment_softmax import segment_softmax
from kgfast.ops.tanh_scores import compute_tanh_scores

_MAX_CHUNK_ELEMENTS = 1 << 18  # a chunk of this size stays in the CPU cache between the addition and the dot product


class LAN(nn.Module):
    """Logic attention over each target's neighbours, for a query relation q (Neighbor-T, equations 9 to 13).

        T_j   = transition(x_j, relation_ij)
        out_i = sum_j (logic_ij + softmax_j(u . tanh(W [z_q ; T_j]))) T_j

    `W` multiplies each distinct pair of a source and a relation once, not each edge. On a CPU, a transition without
    matrices needs only one product for each source. A target with no neighbour gives zeros.

    Args:
        channels: The width of the input and the output.
        rules: The `LogicRules` of the training graph. They give `logic_ij` and the number of relations.
        hidden_channels: The width of `u`. Default: twice `channels`.
        transition: See `Transition`.
        sampled_neighbors: The maximum number of edges per target that training samples, if it does. The logic weights
            of a target with more edges are scaled by `sampled_neighbors / degree`, to match the sum for a sample.
    """

    def __init__(
        self,
        channels: int,
        rules: LogicRules,
        hidden_channels: int | None = None,
        transition: str = "projection",
        sampled_neighbors: int | None = None,
    ) -> None:
        super().__init__()
        if not isinstance(rules, LogicRules):
            raise TypeError(f"rules must be kgfast.LogicRules(graph), not {type(rules).__name__}")
        for name, count in (("hidden_channels", hidden_channels), ("sampled_neighbors", sampled_neighbors)):
            if count is not None and count < 1:
                raise ValueError(f"{name} must be positive or None, not {count}")
        hidden_channels = hidden_channels or 2 * channels
        self.sampled_neighbors = sampled_neighbors
        self.rules = rules
        self.transition = Transition(channels, rules.num_relations, transition)
        self.queries = nn.Parameter(nn.init.xavier_normal_(torch.empty(rules.num_relations, channels)))
        self.hidden = nn.Linear(2 * channels, hidden_channels, bias=False)
        self.score = nn.Linear(hidden_channels, 1, bias=False)
        for layer in (self.hidden, self.score):
            nn.init.xavier_normal_(layer.weight)

    def forward(self, x: Tensor, graph: Graph, query: Query = None) -> Tensor:
        """Returns the `[num_targets, channels]` embeddings.

        Args:
            x: `[num_sources, channels]`.
            graph: A `Graph` with edge types.
            query: The query relation: `[num_targets]` ids, or one id for all targets. With None, `z_q` is zero and
                every `P(r_j => q)` is 1.
        """
        return self.prepare(x, graph)(query)

    def prepare(self, x: Tensor, graph: Graph) -> Encoder:
        """Precomputes what does not depend on the query. `prepare(x, graph)(query)` is `forward(x, graph, query)`."""
        apply_attention = self.prepare_attention(x, graph)
        compute_logic_weights = self.prepare_logic_weights(graph)
        return lambda query: apply_attention(query, compute_logic_weights(query))

    def prepare_logic_weights(self, graph: Graph) -> Callable[[Query], Tensor]:
        """Returns a function from a query to the `[E]` weights `logic_ij`, sorted by target."""
        compute_weights = self.rules.prepare(graph)
        if self.sampled_neighbors is None:
            return compute_weights
        sampled_fraction = (self.sampled_neighbors / graph.in_degree()).clamp(max=1)
        edge_scale = sampled_fraction.index_select(0, get_edge_targets(graph))
        return lambda query: compute_weights(query) * edge_scale

    def prepare_attention(
        self, x: Tensor, graph: Graph, messages: Messages | None = None
    ) -> Callable[[Query, Tensor], Tensor]:
        """Returns a function from a query and its logic weights to the layer's output.

        `messages` is `self.transition(x, graph)`, if the caller has already computed it.
        """
        can_skip_modules = is_unmodified(self.transition, Transition) and is_unmodified(self.score, nn.Linear)
        aggregate: Callable[[Tensor], Tensor]
        if (
            can_skip_modules
            and not self.transition.has_matrices
            and _native.can_run_simd_kernels(x)
            and _native.can_run_kernels(x)
        ):
            compute_scores = self._prepare_fused_scores(x, graph)
            aggregate = partial(self.transition.aggregate_messages, x, graph, "sum")
        else:
            messages = self.transition(x, graph) if messages is None else messages
            compute_scores = self._prepare_message_scores(messages)
            aggregate = messages.aggregate

        def apply_attention(query: Query, logic_weights: Tensor) -> Tensor:
            return aggregate(logic_weights + segment_softmax(compute_scores(query), graph.by_target.ptr))

        return apply_attention

    def _project_query(self, query: Query) -> Tensor:
        """Returns the term of `W [z_q ; T_j]` that depends on `z_q`: a row for each target, or one row for all."""
        query_weight = self.hidden.weight.chunk(2, 1)[0]
        if query is None:
            return query_weight.new_zeros(1, len(query_weight))
        if not isinstance(query, Tensor):
            return (query_weight @ self.queries[query])[None]
        distinct_relations, inverse_index = query.unique(return_inverse=True)
        return (self.queries.index_select(0, distinct_relations) @ query_weight.T).index_select(0, inverse_index)

    def _prepare_fused_scores(self, x: Tensor, graph: Graph) -> Callable[[Query], Tensor]:
        """Returns a function from a query to the `[E]` attention scores, without materializing the messages.

        A message is `x[source] + scale * vectors[edge_type]`, so `W` can multiply `x` and `vectors` separately.
        """
        message_weight = self.hidden.weight.chunk(2, 1)[1].T
        offsets = self.transition.compute_offsets(x, graph)
        relation_terms = None if offsets is None else offsets[0] @ message_weight
        edge_scale = None if offsets is None else offsets[1]
        source_terms = x @ message_weight
        score_vector = self.score.weight[0]

        def compute_scores(query: Query) -> Tensor:
            query_terms = self._project_query(query).expand(graph.num_targets, -1)
            return compute_tanh_scores(query_terms, source_terms, score_vector, graph, relation_terms, edge_scale)

        return compute_scores

    def _prepare_message_scores(self, messages: Messages) -> Callable[[Query], Tensor]:
        """Returns a function from a query to the `[E]` attention scores of `messages`."""
        message_terms = messages.value @ self.hidden.weight.chunk(2, 1)[1].T

        def compute_scores(query: Query) -> Tensor:
            query_terms = self._project_query(query)
            if isinstance(query, Tensor):
                hidden = message_terms.index_select(0, messages.message_index)
                hidden.add_(query_terms.index_select(0, messages.target))
                return self.score(hidden.tanh_())[:, 0]
            # All targets have the same query, so edges that share a message also share a score.
            chunk_elements = _MAX_CHUNK_ELEMENTS * _budgets.get_device_scale(message_terms.device)
            chunks = message_terms.split(max(chunk_elements // message_terms.shape[1], 1))
            message_scores = torch.cat([self.score((chunk + query_terms).tanh_()) for chunk in chunks])
            return message_scores[:, 0].index_select(0, messages.message_index)

        return compute_scores
