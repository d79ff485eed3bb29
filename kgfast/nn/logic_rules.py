"""Relation co-occurrence statistics, and the logic weights that LAN derives from them."""

from collections.abc import Callable

import torch
from torch import Tensor, nn
from torch.nn.functional import pad

from kgfast import _budgets, _native
from kgfast._checks import INDEX_DTYPES, check_range, check_tensor
from kgfast._cooccurrence import CooccurrenceCounter, iterate_group_pairs
from kgfast._index_ops import lookup_values
from kgfast._sparse_sum import get_key_limit
from kgfast._torch_compat import is_transformed
from kgfast.graph import Graph
from kgfast.nn._lazy import Resizable
from kgfast.nn.aggregator import Query
from kgfast.nn.transition import check_typed_graph, get_edge_targets

MAX_RELATION_PAIRS = 200_000_000


def count_relation_cooccurrences(
    entity: Tensor, relation: Tensor, num_relations: int, max_keys: int
) -> tuple[Tensor, Tensor]:
    """Counts the entities that have both relations of each ordered pair `(a, b)`, including the pairs `(a, a)`.

    Args:
        entity: `[P]` int64, sorted.
        relation: `[P]` int64. `entity[i]` has `relation[i]`, and no (entity, relation) pair occurs twice.
        num_relations: An upper bound on the relation ids, exclusive.
        max_keys: The maximum number of pairs with `a != b` in the result. See `CooccurrenceCounter`.

    Returns:
        `(keys, counts)`: the sorted keys `a * num_relations + b` of the pairs that occur, and their entity counts.
    """
    entity_counts = relation.bincount(minlength=num_relations)
    counter = CooccurrenceCounter(entity_counts, max_keys)
    counter.add_groups(entity, relation)
    pair_keys, pair_counts = counter.reduce_counts()
    # The pairs `(a, a)` need no enumeration, and are never evicted.
    used_relations = entity_counts.nonzero()[:, 0]
    keys, order = torch.cat([pair_keys, used_relations * num_relations + used_relations]).sort()
    return keys, torch.cat([pair_counts, entity_counts[used_relations]])[order]


def _check_pair_count(entity: Tensor) -> None:
    """Raises `ValueError` if counting the co-occurrences for `entity` would enumerate too many pairs."""
    relations_per_entity = entity.bincount(minlength=1)
    pair_count = int(relations_per_entity.square().sum())
    if pair_count > MAX_RELATION_PAIRS:
        raise ValueError(
            f"one entity has {int(relations_per_entity.max()):,} relations, and graph has {pair_count:,} pairs of "
            f"relations that share an entity; the limit is {MAX_RELATION_PAIRS:,}"
        )


class LogicRules(Resizable):
    """The confidence of each rule "a target with relation r also has relation q", and LAN's edge weights from it.

        P(r => q)  = number of targets with r and q / number of targets with r
        weight_ij  = P(r_j => q_i) / (1 + max over i's other relations r' of P(r' => r_j))

    These are Neighbor-T's equations 9 and 10. `r_j` is the edge's relation and `q_i` is the query relation. The `1 +`
    is in LAN's code, but not in the paper. Only the pairs of relations that co-occur are stored. If there are more than
    2,097,152 of those, and more than 8 for each edge, only that many of the most confident are kept.

    Args:
        graph: The training graph, with edge types.
        damp_own: Replace `P(q => q) = 1` by `sum over s != q of P(q => s) / (num_relations + 1)`. LAN's code does
            this because it does not mask the edge to be predicted during training.
    """

    key: Tensor  # sorted: `rule_head * num_relations + rule_body`, for the rule `rule_body => rule_head`
    share: Tensor  # the confidence for each key, followed by one 0

    def __init__(self, graph: Graph, damp_own: bool = False) -> None:
        super().__init__()
        check_typed_graph(graph)
        num_relations = graph.num_relations
        self.num_relations = num_relations

        target, relation, _ = self._find_target_relation_pairs(graph)
        _check_pair_count(target)
        keys, support = count_relation_cooccurrences(target, relation, num_relations, get_key_limit(graph.num_edges))
        rule_body = keys % max(num_relations, 1)
        target_count = relation.bincount(minlength=num_relations)  # of each relation
        confidence = support / target_count[rule_body]
        if damp_own:
            # The support of all rules `q => s` with `s != q`, even evicted ones: the other relations of q's targets.
            other_relation_counts = target.bincount()[target] - 1
            other_support = torch.zeros_like(target_count).index_add_(0, relation, other_relation_counts)
            damped_confidence = (other_support / target_count)[rule_body] / (num_relations + 1)
            is_identity_rule = keys == rule_body * num_relations + rule_body
            confidence = torch.where(is_identity_rule, damped_confidence, confidence)
        self.key = nn.Buffer(keys)
        self.share = nn.Buffer(pad(confidence, (0, 1)))

    def get_confidence(self, rule_body: Tensor, rule_head: Tensor) -> Tensor:
        """Returns `P(rule_body => rule_head)`, for two broadcastable tensors of relation ids."""
        return lookup_values(self.key, self.share, rule_head.long() * self.num_relations + rule_body)

    def forward(self, graph: Graph, query: Query) -> Tensor:
        """Returns `[E]` weights, in the order of `graph.edge_index`. If `query` is None, `P(r_j => q)` is 1."""
        return graph.restore_input_order(self.prepare(graph)(query))

    def prepare(self, graph: Graph) -> Callable[[Query], Tensor]:
        """Precomputes the denominators, and returns a function from a query to `[E]` weights, sorted by target."""
        check_typed_graph(graph, self.num_relations)
        target, relation, pair_index = self._find_target_relation_pairs(graph)
        redundancy = self._compute_redundancy(target, relation)

        def compute_weights(query: Query) -> Tensor:
            query_confidence = self._get_query_confidence(relation, target, query, graph)
            return (query_confidence / (1 + redundancy)).index_select(0, pair_index)

        return compute_weights

    def _find_target_relation_pairs(self, graph: Graph) -> tuple[Tensor, Tensor, Tensor]:
        """Finds the P distinct (target, relation) pairs of the edges, in sorted order.

        Returns:
            `(target, relation, pair_index)`. The first two are `[P]`. `pair_index` `[E]` is the pair of each edge,
            with the edges sorted by target.
        """
        stride = max(self.num_relations, 1)
        edge_keys = get_edge_targets(graph) * stride + graph.by_target.extra
        pair_keys, pair_index = edge_keys.unique(return_inverse=True)
        return pair_keys // stride, pair_keys % stride, pair_index

    def _compute_redundancy(self, target: Tensor, relation: Tensor) -> Tensor:
        """Returns `[P]`: for each (target, relation) pair, the maximum confidence of `r' => relation`.

        `r'` ranges over the other relations of that target.
        """
        redundancy = self.share.new_zeros(len(target))
        is_native = redundancy.dtype == torch.float32 and _native.can_run_on_host(redundancy)
        if is_native and not (torch.compiler.is_compiling() or is_transformed()):
            rules = {"key": self.key, "confidence": self.share, "relations": self.num_relations}
            _native.run_on_host(
                "find_max_confidence", {"max_confidence": redundancy}, target=target, relation=relation, **rules
            )
            return redundancy
        for head_index, body_index in iterate_group_pairs(target, _budgets.MAX_TILE_ELEMENTS):
            confidence = self.get_confidence(relation[body_index], relation[head_index])
            redundancy.scatter_reduce_(0, head_index, confidence * (head_index != body_index), "amax")
        return redundancy

    def _get_query_confidence(self, relation: Tensor, target: Tensor, query: Query, graph: Graph) -> Tensor | float:
        """Returns `[P]`: for each (target, relation) pair, `P(relation => the target's query relation)`."""
        if query is None:
            return 1.0
        if isinstance(query, int):
            query_relation = torch.tensor([query])
            check_range("query", query_relation, self.num_relations)
            all_relations = torch.arange(self.num_relations).to(target)
            return self.get_confidence(all_relations, query_relation.to(target))[relation]
        check_tensor("query", query, INDEX_DTYPES, (graph.num_targets,), device=graph.device)
        check_range("query", query, self.num_relations)
        return self.get_confidence(relation, query[target])

    def extra_repr(self) -> str:
        return f"{self.num_relations} relations, {len(self.key)} rules"
