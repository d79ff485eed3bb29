"""Mines rules of one and two hops, `first(x, y), second(y, z) => head(x, z)`, from a sample of triples.

Each sampled triple is an instance of a rule's head. Every other path between its endpoints adds to the support of the
rule with that path as its body, weighted by the inverse of the probability that it was sampled.
"""

from collections.abc import Iterator

import torch
from torch import Tensor

from kgfast import _budgets
from kgfast._index_ops import concat_ranges, join_sorted_keys, lookup_values, split_by_cost
from kgfast._sparse_sum import SparseSum
from kgfast.data.edges import add_inverse_triples
from kgfast.ops.reference.rule_evidence import PathRules
from kgfast.rules.cooccurrence import Cooccurrences
from kgfast.rules.marginals import Marginals

PSEUDO_COUNT = 3  # sampled counterexamples that are added to every rule

_MAX_FAN_OUT = 64  # first edges of a sampled triple's paths, and parallel edges between two entities
_MIN_CONFIDENCE = 1e-3


def mine_rules(marginals: Marginals, cooccurrences: Cooccurrences, sample: Tensor) -> tuple[PathRules, Tensor]:
    """Returns the K rules with at least `_MIN_CONFIDENCE`, and their supports `[K]`. `sample` is `[S, 3]` triples."""
    miner = _RuleMiner(marginals, cooccurrences)
    keys, supports = miner.count_supports(sample)
    confidence = miner.compute_confidence(keys, supports)
    kept_index = (confidence >= _MIN_CONFIDENCE).nonzero()[:, 0]
    return PathRules(keys[kept_index], confidence[kept_index]), supports[kept_index]


def encode_rules(head: Tensor, first: Tensor | int, second: Tensor | int, num_directed_relations: int) -> Tensor:
    """Returns the key of each rule `first(x, y), second(y, z) => head(x, z)`, as in `PathRules`."""
    return (head * num_directed_relations + first) * (num_directed_relations + 1) + second


def encode_one_hop_rules(head: Tensor, body: Tensor, num_directed_relations: int) -> Tensor:
    """Returns the key of each rule `body(x, y) => head(x, y)`. It has R in place of a second relation."""
    return encode_rules(head, body, num_directed_relations, num_directed_relations)


def decode_rules(keys: Tensor, num_directed_relations: int) -> tuple[Tensor, Tensor, Tensor]:
    """Returns the `head`, `first` and `second` that `encode_rules` maps to `keys`."""
    prefix = keys // (num_directed_relations + 1)
    return prefix // num_directed_relations, prefix % num_directed_relations, keys % (num_directed_relations + 1)


class _RuleMiner:
    """Estimates the supports and confidences of one graph's rules."""

    def __init__(self, marginals: Marginals, cooccurrences: Cooccurrences) -> None:
        self._marginals = marginals
        self._cooccurrences = cooccurrences

    def count_supports(self, sample: Tensor) -> tuple[Tensor, Tensor]:
        """Estimates each rule's support: the paths along its body whose endpoints its head relation links.

        Args:
            sample: `[S, 3]` sampled triples.

        Returns:
            Sorted rule keys `[K]` (see `encode_rules`), and their supports `[K]`.
        """
        adjacency = self._marginals.adjacency
        # Orient each triple so that its source has the lower degree, and group the triples by target.
        is_reversed = adjacency.degree[sample[:, 0]] > adjacency.degree[sample[:, 2]]
        edges = add_inverse_triples(sample, adjacency.num_relations)[len(sample) :].where(is_reversed[:, None], sample)
        edges = edges[edges[:, 2].argsort(stable=True)]
        # A triple costs its source's sampled edges. The first triple of each target also costs that target's edges.
        source, _, target = edges.T
        cost = adjacency.degree[source].clamp(max=_MAX_FAN_OUT) + adjacency.degree[target] * (target != target.roll(1))

        total = self._create_rule_sum()
        for chunk in split_by_cost(cost, _budgets.MAX_CHUNK_EDGES):
            for keys, supports in self._find_rule_instances(edges[chunk]):
                total.add(keys, supports)
        return total.reduce()

    def _find_rule_instances(self, edges: Tensor) -> Iterator[tuple[Tensor, Tensor]]:
        """Finds the paths of one and two hops that are parallel to sampled edges.

        Args:
            edges: `[n, 3]` rows of source, directed relation and target, grouped by target.

        Yields:
            Rule keys, which may repeat, and the support to add to each. Every rule is followed by its inverse.
        """
        adjacency = self._marginals.adjacency
        inverse = self._marginals.inverse
        num_directed = self._marginals.num_directed_relations
        sample_weights = self._marginals.sample_weights
        source, rule_head, target = edges.T

        # Index the edges that enter the targets by `target_index * N + the entity that the edge leaves`.
        distinct_targets, target_index = target.unique_consecutive(return_inverse=True)
        target_edges = adjacency.get_incident_edges(distinct_targets)
        incoming_keys, order = (target_edges.row * adjacency.num_entities + target_edges.neighbor).sort(stable=True)
        incoming_relation = inverse[target_edges.relation[order]]

        # One hop: the edges from the source to the target, other than the sampled edge itself.
        row, incoming = join_sorted_keys(incoming_keys, target_index * adjacency.num_entities + source, _MAX_FAN_OUT)
        is_other_edge = incoming_relation[incoming] != rule_head[row]
        head = rule_head[row][is_other_edge]
        body = incoming_relation[incoming][is_other_edge]
        yield encode_one_hop_rules(head, body, num_directed), sample_weights[head]
        yield encode_one_hop_rules(inverse[head], inverse[body], num_directed), sample_weights[head]

        # Two hops. Sample first edges from each source, and keep those whose path visits three distinct entities.
        first_edges = adjacency.subsample_edges(source, _MAX_FAN_OUT)
        is_simple = (first_edges.neighbor != source[first_edges.row]) & (source != target)[first_edges.row]
        first_edges = first_edges.select_edges(is_simple & (first_edges.neighbor != target[first_edges.row]))
        # A path represents the unsampled triples of its rule's head, and the unsampled first edges of its source.
        source_degree = adjacency.degree[source]
        path_weights = sample_weights[rule_head] * source_degree / source_degree.clamp(max=_MAX_FAN_OUT)

        # The second edges of each first edge are a range of the index. In a dense graph those ranges are long, so they
        # are expanded a block at a time.
        search_keys = target_index[first_edges.row] * adjacency.num_entities + first_edges.neighbor
        range_start = torch.searchsorted(incoming_keys, search_keys)
        range_length = (torch.searchsorted(incoming_keys, search_keys + 1) - range_start).clamp_(max=_MAX_FAN_OUT)
        chunk_sum = self._create_rule_sum()
        for block in split_by_cost(range_length, _budgets.MAX_CHUNK_EDGES):
            first_index, incoming = concat_ranges(range_start[block], range_length[block])
            row = first_edges.row[block][first_index]
            first = first_edges.relation[block][first_index]
            keys = encode_rules(rule_head[row], first, incoming_relation[incoming], num_directed)
            chunk_sum.add(keys, path_weights[row])
        keys, supports = chunk_sum.reduce()
        yield keys, supports
        # Read from the target, the same paths support the rule with every relation inverted and the body reversed.
        head, first, second = decode_rules(keys, num_directed)
        yield encode_rules(inverse[head], inverse[second], inverse[first], num_directed), supports

    def _create_rule_sum(self) -> SparseSum:
        """Returns an empty sum of supports that, when full, evicts the rules with the lowest confidence so far."""
        return SparseSum(self._marginals.sample_weights.new_empty(0), self._marginals.max_keys, self.compute_confidence)

    def compute_confidence(self, keys: Tensor, supports: Tensor) -> Tensor:
        """Returns `[K]`: each rule's support, as a smoothed fraction of the instances of its body."""
        marginals = self._marginals
        num_directed = marginals.num_directed_relations
        head, first, second = decode_rules(keys, num_directed)
        # A two-hop path is a pair of edges that leave its middle entity, under `inverse(first)` and under `second`.
        pair_keys = marginals.inverse[first] * num_directed + second
        path_counts = lookup_values(self._cooccurrences.key, self._cooccurrences.edge_pair_counts, pair_keys)
        # A one-hop body has an instance for each triple. Both counts are estimates, so the support may be the larger.
        body_counts = path_counts.where(second < num_directed, marginals.triple_counts[first]).maximum(supports)
        return supports / (body_counts + PSEUDO_COUNT * marginals.sample_weights[head])
