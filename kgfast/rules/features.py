"""The path model's input features.

They describe relations and entities only by counts and fractions, so one set of weights can score any graph.
"""

import torch
from torch import Tensor
from torch.nn.functional import embedding_bag

from kgfast._index_ops import join_sorted_keys, lookup_values
from kgfast.data.edges import count_targets
from kgfast.ops.reference.rule_evidence import PathRules
from kgfast.rules.cooccurrence import Cooccurrences
from kgfast.rules.marginals import Marginals
from kgfast.rules.rule_mining import PSEUDO_COUNT, decode_rules, encode_rules

NUM_RELATION_FEATURES = 32


class FeatureExtractor:
    """Computes the features of one graph's relations and entities, for any query relations.

    Args:
        marginals: The counts of single relations.
        cooccurrences: The counts of pairs of relations.
        rules: The K mined rules.
        rule_supports: `[K]`, their supports.
        sample: `[S, 3]`, the triples that the pairs and the rules were estimated from.
    """

    def __init__(
        self,
        marginals: Marginals,
        cooccurrences: Cooccurrences,
        rules: PathRules,
        rule_supports: Tensor,
        sample: Tensor,
    ) -> None:
        self._marginals = marginals
        self._cooccurrences = cooccurrences
        self._rules = rules
        self._rule_supports = rule_supports
        self._unary_features = self._compute_unary_features(sample)

    def compute_relation_features(self, query_relation: Tensor) -> Tensor:
        """Describes every relation with respect to each of the Q relations in `query_relation`.

        Returns:
            `[Q, R, NUM_RELATION_FEATURES]`. The first 16 features are square roots of fractions: 8 overlaps of the two
            relations' heads and tails, 6 statistics of rules, and whether the relation is the query relation or its
            inverse. The query relation's 8 unary features follow, and then the relation's own.
        """
        marginals = self._marginals
        num_directed = marginals.num_directed_relations
        inverse = marginals.inverse
        shape = (len(query_relation), num_directed)

        # Overlaps of the query relation's heads, then of its tails, with each relation's heads, then with its tails.
        fractions = []
        for directed_relation in (query_relation, inverse[query_relation]):
            shared_counts = self._get_shared_head_counts(directed_relation)
            fraction_of_query = shared_counts / marginals.head_counts[directed_relation, None]
            fraction_of_other = shared_counts / marginals.head_counts
            fractions += [fraction_of_query, fraction_of_other]
            fractions += [fraction_of_query[:, inverse], fraction_of_other[:, inverse]]

        # The rules with one head are a range of R * (R + 1) keys. `row` is each rule's index in `query_relation`.
        first_keys = encode_rules(query_relation, 0, 0, num_directed)
        row, rule = join_sorted_keys(self._rules.key, first_keys, span=num_directed * (num_directed + 1))
        _, first, second = decode_rules(self._rules.key[rule], num_directed)
        confidence = self._rules.confidence[rule]
        supports = self._rule_supports[rule]
        is_one_hop = second == num_directed

        def reduce_by_relation(body_relation: Tensor, values: Tensor, reduction: str) -> Tensor:
            """Reduces one value per rule to `[Q, R]`. Values must be 0 where `body_relation` is R."""
            flat_index = row * num_directed + body_relation.clamp(max=num_directed - 1)
            return values.new_zeros(shape).view(-1).scatter_reduce_(0, flat_index, values, reduction).view(shape)

        # The confidence and the head coverage of the one-hop rule whose body is the relation.
        fractions.append(reduce_by_relation(first, confidence * is_one_hop, "sum"))
        one_hop_supports = reduce_by_relation(first, supports * is_one_hop, "sum")
        fractions.append(one_hop_supports / (marginals.triple_counts[query_relation, None] + PSEUDO_COUNT))
        # The best confidence, and the fraction of all support, of the two-hop rules with the relation at each hop.
        for body_relation in (first, second):
            fractions.append(reduce_by_relation(body_relation, confidence * ~is_one_hop, "amax"))
            two_hop_supports = reduce_by_relation(body_relation, supports * ~is_one_hop, "sum")
            fractions.append(two_hop_supports / (two_hop_supports.sum(1, keepdim=True) + 1))
        fractions.append(inverse == inverse[query_relation, None])
        fractions.append(inverse == query_relation[:, None])

        pair_features = torch.stack(fractions, 2).clamp_(max=1).sqrt_()
        query_features = self._unary_features[query_relation, None].expand(*shape, -1)
        return torch.cat([pair_features, query_features, self._unary_features.expand(*shape, -1)], 2)

    def compute_entity_features(self, query_relation: Tensor) -> Tensor:
        """Returns `[Q, N, 8]` features of every entity as a tail of each query relation, whatever the head."""
        marginals = self._marginals
        num_directed = marginals.num_directed_relations
        lists = marginals.lists
        inverse_relation = marginals.inverse[query_relation]
        query_index = torch.arange(len(query_relation), device=query_relation.device)

        # [Q, R]: LAN's confidence that a head of each relation is a tail of the query relation.
        confidence = (self._get_shared_head_counts(inverse_relation) / (marginals.head_counts + 1)).clamp_(max=1)
        # [R, 3 * Q]: three transforms of it. The query relation's inverse implies it trivially, and is zeroed.
        terms = torch.cat([confidence, confidence**4, (100 * confidence).log1p()]).T.contiguous()
        terms.view(num_directed, 3, -1)[inverse_relation, :, query_index] = 0
        # [Q, N] each: their sums over an entity's relations.
        sums = embedding_bag(lists.relation, terms, lists.ptr, mode="sum", include_last_offset=True)
        confidence_sum, fourth_power_sum, log_sum = sums.T.chunk(3)

        # [Q, N] each: the entity's triples of the query relation as their tail, and as their head.
        both_relations = torch.cat([query_relation, inverse_relation])
        tail_counts, head_counts = count_targets(marginals.adjacency, both_relations).chunk(2)
        is_tail = tail_counts.clamp(max=1)
        other_relation_counts = (lists.ptr.diff() - is_tail).clamp_(min=1)
        features = [
            is_tail,
            tail_counts.log1p() / 2,
            (tail_counts / marginals.triple_counts[query_relation, None]).sqrt_(),
            head_counts.log1p(),
            (confidence_sum / other_relation_counts).sqrt_(),
            fourth_power_sum.sqrt().sqrt_(),
            log_sum / other_relation_counts / 4,
            (marginals.adjacency.degree.log1p() / 4).expand_as(confidence_sum),
        ]
        return torch.stack(features, 2)

    def _compute_unary_features(self, sample: Tensor) -> Tensor:
        """Returns `[R, 8]` features of each relation alone: its log size, and the square roots of seven fractions."""
        marginals = self._marginals
        num_directed = marginals.num_directed_relations
        head_counts = marginals.head_counts
        tail_counts = head_counts[marginals.inverse]
        relation = torch.arange(num_directed, device=head_counts.device)
        loop_relations = sample[sample[:, 0] == sample[:, 2], 1]
        loop_counts = loop_relations.bincount(minlength=marginals.adjacency.num_relations).repeat(2)
        # The entities that are both a head and a tail of the relation.
        pair_keys = relation * num_directed + marginals.inverse
        overlap_counts = lookup_values(self._cooccurrences.key, self._cooccurrences.shared_head_counts, pair_keys)
        fractions = [
            head_counts / marginals.triple_counts,
            tail_counts / marginals.triple_counts,
            head_counts / marginals.adjacency.num_entities,
            tail_counts / marginals.adjacency.num_entities,
            self._rules.lookup_confidence(num_directed, relation, marginals.inverse, num_directed),  # symmetry
            overlap_counts / head_counts.minimum(tail_counts),
            loop_counts * marginals.sample_weights / marginals.triple_counts,
        ]
        log_size = marginals.triple_counts.log().clamp(max=10) / 8
        return torch.stack([log_size, *(fraction.clamp(max=1).sqrt() for fraction in fractions)], 1)

    def _get_shared_head_counts(self, relation: Tensor) -> Tensor:
        """Returns `[Q, R]`: how many entities are heads of both `relation[q]` and each relation."""
        num_directed = self._marginals.num_directed_relations
        pair_keys, shared_head_counts, _ = self._cooccurrences
        # The pairs (a, *) are the keys from `a * R` up to `(a + 1) * R`.
        row, index = join_sorted_keys(pair_keys, relation * num_directed, span=num_directed)
        counts = shared_head_counts.new_zeros(len(relation), num_directed)
        return counts.index_put_((row, pair_keys[index] % num_directed), shared_head_counts[index])
