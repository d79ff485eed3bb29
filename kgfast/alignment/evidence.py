"""Structural evidence for and against entity pairs, computed from the two graphs and the known pairs without training.

Two entities are more likely the same for each neighbor that they share, and less likely for each neighbor that only
one of them has. They *share a neighbor* if they are adjacent to the two entities of one anchor. The first round's
anchors are the known pairs. Each later round adds the pairs that the previous round found probable.

A *neighbor group* is the set of entities that have an edge of one relation to one entity, the group's *center*: for
example, everyone born in Paris. Candidate pairs come from the neighbor groups around the two entities of an anchor.
"""

import math
from collections.abc import Iterator
from typing import NamedTuple

import torch
from torch import Tensor

from kgfast import _budgets
from kgfast._index_ops import concat_ranges, join_sorted_keys, lookup_values, rank_within_group
from kgfast.alignment.pair_keys import split_keys
from kgfast.data.edges import add_inverse_triples

_NUM_ROUNDS = 4

_MAX_PAIRS_PER_GROUP_PAIR = 1000  # at an anchor probability and a relation agreement of 1
_MAX_PROPOSALS_PER_EDGE = 4  # bounds memory
_CANDIDATES_PER_ENTITY = 3
_MAX_CANDIDATES_PER_LEFT_ENTITY = 16  # including those that a right entity selects

# Coefficients of a pair's score. Neighbors are far from independent, as many common ones indicate only the entity's
# type, so the rarest shared neighbor has the largest coefficient.
_RAREST_NEIGHBOR_WEIGHT = 0.85
_SUPPORT_WEIGHT = 0.3
_PENALTY_WEIGHT = 0.6
_GRAPH_SIZE_WEIGHT = 0.45

_MIN_ANCHOR_MARGIN = 1e-3  # so that rounding does not break a tie
_MIN_ANCHOR_PROBABILITY = 0.1
_BASELINE_COMPETITOR_SCORE = -3.0  # every entity has one virtual candidate with this score

_OVERLAP_PSEUDO_COUNT = 3
_MAX_OVERLAP_RATE = 0.95  # keeps a missing edge's penalty finite when the graphs agree on every anchored edge
_AGREEMENT_PSEUDO_COUNT = 2
_AGREEMENT_OFFSET = 0.005  # a shared neighbor counts a little even if the two relations never agree


def _scatter_sum(index: Tensor, values: Tensor, size: int) -> Tensor:
    """Returns `[size]` float32: the sum of the `values` at each index."""
    return torch.zeros(size, dtype=torch.float32).index_add_(0, index, values.float())


def _scatter_max(index: Tensor, values: Tensor, size: int) -> Tensor:
    """Returns `[size]`: the maximum of 0 and the `values` at each index."""
    return values.new_zeros(size).scatter_reduce_(0, index, values, "amax")


def _sum_by_key(keys: Tensor, values: Tensor) -> tuple[Tensor, Tensor]:
    """Returns the sorted distinct `keys` and the sum of the `values` of each."""
    distinct_keys, inverse_index = keys.unique(return_inverse=True)
    return distinct_keys, _scatter_sum(inverse_index, values, len(distinct_keys))


class IndexedGraph:
    """One graph's `E` edges, sorted for searching. A triple gives an edge in each direction, and a self-loop none.

    Attributes:
        num_entities: `N`.
        num_relations: The number of relations, including the inverse of each.
        edge_key: `[E]`, sorted: `entity * N + neighbor`.
        entity: `[E]`: where each edge starts.
        relation: `[E]`: its relation.
        neighbor: `[E]`: where it ends.
        edge_weight: `[E]`: 1 / the number of parallel edges, so that those count as one neighbor.
        degree: `[N]`: the number of distinct neighbors.
        out_degree: `[N]`: the number of triples that have the entity as their head.
        group_key: `[E]`, sorted: `neighbor * num_relations + relation`, which identifies an edge's neighbor group.
        group_order: `[E]`: the edge that each entry of `group_key` belongs to.
        group_size: `[E]`, in edge order: the size of the edge's neighbor group.
        incidence_entity: `[I]`, sorted: the entity of each distinct `(entity, relation)`.
        incidence_relation: `[I]`: its relation.
        relation_count: `[N]`: the number of distinct relations.
    """

    def __init__(self, triples: Tensor, num_entities: int, num_relations: int) -> None:
        self.num_entities = num_entities
        self.num_relations = 2 * num_relations

        # Two stable sorts order the edges by (entity, neighbor, relation).
        is_loop = triples[:, 0] == triples[:, 2]
        entity, relation, neighbor = add_inverse_triples(triples[~is_loop].long(), num_relations).T
        relation_order = relation.argsort(stable=True)
        self.edge_key, key_order = (entity * num_entities + neighbor)[relation_order].sort(stable=True)
        self.entity, self.neighbor = split_keys(self.edge_key, num_entities)
        self.relation = relation[relation_order[key_order]]

        # Parallel edges are now consecutive.
        _, key_index, parallel_count = self.edge_key.unique_consecutive(return_inverse=True, return_counts=True)
        self.edge_weight = 1 / parallel_count.float()[key_index]
        self.degree = _scatter_sum(self.entity, self.edge_weight, num_entities)
        self.out_degree = _scatter_sum(self.entity, self.relation < num_relations, num_entities)

        # Count the edges of each neighbor group, and scatter the counts back to edge order.
        self.group_key, self.group_order = (self.neighbor * self.num_relations + self.relation).sort(stable=True)
        _, group_index, edge_count = self.group_key.unique_consecutive(return_inverse=True, return_counts=True)
        self.group_size = _scatter_sum(self.group_order, edge_count[group_index], len(group_index))

        incidence_key = (self.entity * self.num_relations + self.relation).unique()
        self.incidence_entity, self.incidence_relation = split_keys(incidence_key, self.num_relations)
        self.relation_count = self.incidence_entity.bincount(minlength=num_entities)


class _NeighborGroups:
    """The unpaired members of a graph's neighbor groups. Groups are sorted by center, and none is empty.

    Group `g` has `center[g]` and `relation[g]`, and its members are `members[start[g] : start[g] + size[g]]`.
    """

    def __init__(self, graph: IndexedGraph, paired_ids: Tensor) -> None:
        members = graph.entity[graph.group_order]
        is_unpaired = ~torch.isin(members, paired_ids)
        group_key, self.size = graph.group_key[is_unpaired].unique_consecutive(return_counts=True)
        self.center, self.relation = split_keys(group_key, graph.num_relations)
        self.members = members[is_unpaired]
        self.start = self.size.cumsum(0) - self.size


class _GroupPairs(NamedTuple):
    """Each row combines a neighbor group of an anchor's left entity with one of its right entity."""

    left_group: Tensor
    right_group: Tensor
    relation_key: Tensor  # identifies the two groups' relations
    anchor_probability: Tensor


class _NeighborEvidence(NamedTuple):
    """Each field is `[P]`, with an entry for each candidate pair. All but the first are in log-odds."""

    shared_count: Tensor  # the number of shared neighbors, weighted by their anchors' probabilities
    rarest: Tensor  # the gain from the most informative shared neighbor
    support: Tensor  # the total gain from shared neighbors
    penalty: Tensor  # the total loss from anchored neighbors that only one of the two entities has


class _AnchorStatistics:
    """Statistics of one round's anchors, which propose and score that round's candidate pairs.

    An edge is *anchored* if both its endpoints are in anchors. It is *mirrored* if the other graph has an edge between
    their counterparts. The anchored edges give two estimates: how often each relation's edges are mirrored, and which
    left and right relations *agree*, that is, label mirrored edges.

    Args:
        left: The left graph.
        right: The right graph.
        groups: The left and the right graph's neighbor groups.
        anchors: `[A, 2]`.
        probabilities: `[A]`: the probability that each anchor is correct.
    """

    def __init__(
        self,
        left: IndexedGraph,
        right: IndexedGraph,
        groups: tuple[_NeighborGroups, _NeighborGroups],
        anchors: Tensor,
        probabilities: Tensor,
    ) -> None:
        self._left = left
        self._right = right
        self._left_groups, self._right_groups = groups
        self._anchors = anchors
        self._probabilities = probabilities
        self.mean_num_entities = math.sqrt(left.num_entities * right.num_entities)

        # For each left entity, its anchor's right entity, or -1 if it is in no anchor.
        self._counterpart = torch.full((left.num_entities,), -1)
        self._counterpart.scatter_reduce_(0, anchors[:, 0], anchors[:, 1], "amax")

        # For each entity, the probability that it is in a correct anchor. For each edge, that both endpoints are.
        self._left_probability = _scatter_sum(anchors[:, 0], probabilities, left.num_entities).clamp_(max=1)
        self._right_probability = _scatter_sum(anchors[:, 1], probabilities, right.num_entities).clamp_(max=1)
        left_weight = self._left_probability[left.entity] * self._left_probability[left.neighbor]
        right_weight = self._right_probability[right.entity] * self._right_probability[right.neighbor]

        # Find the mirrored edges: `left_edge[i]` and `right_edge[i]` link the same two anchors.
        anchored_edge = left_weight.nonzero()[:, 0]
        query_index, right_edge = self._find_mirror_edges(anchored_edge, self._counterpart[left.entity[anchored_edge]])
        left_edge = anchored_edge[query_index]

        # The more of a relation's anchored edges are mirrored, the more a missing edge counts against a candidate.
        left_totals = _scatter_sum(left.relation, left_weight, left.num_relations)
        right_totals = _scatter_sum(right.relation, right_weight, right.num_relations)
        self._left_penalty = _estimate_edge_penalties(left, self._left_probability, left_weight, left_totals, left_edge)
        self._right_penalty = _estimate_edge_penalties(
            right, self._right_probability, right_weight, right_totals, right_edge
        )

        # Two relations agree to the extent that they label the two edges of a mirrored pair.
        mirrored_keys = self._encode_relation_pairs(left.relation[left_edge], right.relation[right_edge])
        self._relation_keys, self._agreement = self._estimate_agreement(
            mirrored_keys, left_weight[left_edge], left_totals, right_totals
        )

    def _encode_relation_pairs(self, left_relation: Tensor, right_relation: Tensor) -> Tensor:
        return left_relation * self._right.num_relations + right_relation

    def _lookup_agreement(self, left_relation: Tensor, right_relation: Tensor) -> Tensor:
        search_keys = self._encode_relation_pairs(left_relation, right_relation)
        return lookup_values(self._relation_keys, self._agreement, search_keys)

    def _find_mirror_edges(self, left_edge: Tensor, right_entity: Tensor) -> tuple[Tensor, Tensor]:
        """Finds the right edges from `right_entity[i]` to the counterpart of the neighbor of `left_edge[i]`.

        Returns `(i, right edge)` for each such edge. Parallel edges give several results for one `i`.
        """
        right_neighbor = self._counterpart[self._left.neighbor[left_edge]]
        return join_sorted_keys(self._right.edge_key, right_entity * self._right.num_entities + right_neighbor)

    def _iterate_group_pairs(self) -> Iterator[_GroupPairs]:
        """Yields every combination of a left and a right neighbor group of one anchor, a chunk of anchors at a time."""
        chunks = zip(
            self._anchors.split(_budgets.MAX_CHUNK_ROWS),
            self._probabilities.split(_budgets.MAX_CHUNK_ROWS),
            strict=True,
        )
        for anchors, probabilities in chunks:
            # Expand each anchor to a row for each left group, and each of those to a row for each right group.
            anchor_index, left_group = join_sorted_keys(self._left_groups.center, anchors[:, 0])
            row, right_group = join_sorted_keys(self._right_groups.center, anchors[anchor_index, 1])
            left_group = left_group[row]
            relation_key = self._encode_relation_pairs(
                self._left_groups.relation[left_group], self._right_groups.relation[right_group]
            )
            yield _GroupPairs(left_group, right_group, relation_key, probabilities[anchor_index[row]])

    def _estimate_agreement(
        self, mirrored_keys: Tensor, mirrored_weights: Tensor, left_totals: Tensor, right_totals: Tensor
    ) -> tuple[Tensor, Tensor]:
        """Estimates how consistently each left relation corresponds to each right relation.

        The agreement is `(mirrored + k * prior) / (sqrt(left_total * right_total) + k)`, for a pseudo-count `k`.
        The prior decides when few edges are anchored. It is the squared cosine between the two relations' sets of
        anchors, where a relation's set has the anchors that are centers of its neighbor groups.

        Args:
            mirrored_keys: `[M]`: the relation key of each mirrored pair of edges.
            mirrored_weights: `[M]`: the probability that both endpoints of that edge are in correct anchors.
            left_totals: For each left relation, the sum of those probabilities over all its edges.
            right_totals: The same for each right relation.

        Returns:
            The sorted keys of the `K` relation pairs that occur, and `[K]` agreements.
        """
        # Count the anchors at which both relations have a group. Each chunk is reduced first, which bounds memory.
        chunks = [_sum_by_key(chunk.relation_key, chunk.anchor_probability) for chunk in self._iterate_group_pairs()]
        cooccurring_keys, cooccurring_weights = map(torch.cat, zip(*chunks, strict=True))

        # Index both kinds of count by one list of relation pairs.
        relation_keys, inverse_index = torch.cat([mirrored_keys, cooccurring_keys]).unique(return_inverse=True)
        mirrored_index, cooccurring_index = inverse_index.split([len(mirrored_keys), len(cooccurring_keys)])
        mirrored_count = _scatter_sum(mirrored_index, mirrored_weights, len(relation_keys))
        cooccurring_count = _scatter_sum(cooccurring_index, cooccurring_weights, len(relation_keys))
        left_relation, right_relation = split_keys(relation_keys, self._right.num_relations)

        # Count the anchors at which each relation has a group.
        left_centers = self._left_probability[self._left_groups.center]
        right_centers = self._right_probability[self._right_groups.center]
        left_count = _scatter_sum(self._left_groups.relation, left_centers, self._left.num_relations)
        right_count = _scatter_sum(self._right_groups.relation, right_centers, self._right.num_relations)
        prior = cooccurring_count.square() / ((left_count[left_relation] + 1) * (right_count[right_relation] + 1))

        anchored_count = (left_totals[left_relation] * right_totals[right_relation]).sqrt()
        agreement = (mirrored_count + _AGREEMENT_PSEUDO_COUNT * prior) / (anchored_count + _AGREEMENT_PSEUDO_COUNT)
        return relation_keys, agreement

    def _select_group_pairs(self) -> tuple[Tensor, Tensor, Tensor]:
        """Selects the group pairs that are informative: small, and with relations that agree.

        Returns `[G]` each: the left group, the right group, and the log-odds gain for a pair of their members.
        """
        chunks = []
        for chunk in self._iterate_group_pairs():
            weight = lookup_values(self._relation_keys, self._agreement, chunk.relation_key) * chunk.anchor_probability
            pair_count = self._left_groups.size[chunk.left_group] * self._right_groups.size[chunk.right_group]
            informative = (pair_count <= weight * _MAX_PAIRS_PER_GROUP_PAIR).nonzero()[:, 0]
            chunks.append([field[informative] for field in (chunk.left_group, chunk.right_group, weight, pair_count)])
        left_group, right_group, weight, pair_count = map(torch.cat, zip(*chunks, strict=True))

        # Take them in order of weight per entity pair, until the budget of entity pairs is used.
        order = (weight / pair_count).argsort(descending=True, stable=True)
        max_proposals = _MAX_PROPOSALS_PER_EDGE * (len(self._left.edge_key) + len(self._right.edge_key))
        selected = order[pair_count[order].cumsum(0) <= max_proposals]

        gain = (self.mean_num_entities * weight[selected] / pair_count[selected].float().sqrt()).log1p()
        return left_group[selected], right_group[selected], gain

    def propose_candidates(self) -> Tensor:
        """Returns the candidate pairs as sorted keys `left id * number of right entities + right id`."""
        left_group, right_group, group_gain = self._select_group_pairs()

        # Form each group pair's Cartesian product: a row for each left member, expanded by each right member.
        group_pair, left_member = concat_ranges(self._left_groups.start[left_group], self._left_groups.size[left_group])
        right_group = right_group[group_pair]
        row, right_member = concat_ranges(self._right_groups.start[right_group], self._right_groups.size[right_group])
        num_right_entities = self._right.num_entities
        keys = self._left_groups.members[left_member[row]] * num_right_entities
        keys += self._right_groups.members[right_member]

        # An entity pair that several group pairs propose gets the sum of their gains.
        keys, gain = _sum_by_key(keys, group_gain[group_pair[row]])

        # Keep a pair if it is among the best few of either of its entities.
        order = gain.argsort(descending=True, stable=True)
        left_ids, right_ids = split_keys(keys[order], num_right_entities)
        left_rank = rank_within_group(left_ids)
        right_rank = rank_within_group(right_ids)
        is_kept = torch.minimum(left_rank, right_rank) < _CANDIDATES_PER_ENTITY
        is_kept &= left_rank < _MAX_CANDIDATES_PER_LEFT_ENTITY
        return keys[order[is_kept].sort().values]

    def score_neighbors(self, left_ids: Tensor, right_ids: Tensor) -> _NeighborEvidence:
        """Compares the anchored neighbors of the `P` candidate pairs `(left_ids[i], right_ids[i])`."""
        left = self._left
        right = self._right
        num_pairs = len(left_ids)

        # Expand each pair to a row for each edge from its left entity to a neighbor that is in an anchor.
        edges_to_anchors = self._left_probability[left.neighbor].nonzero()[:, 0]
        pair_index, edge_index = join_sorted_keys(left.entity[edges_to_anchors], left_ids)
        left_edge = edges_to_anchors[edge_index]

        # Keep the rows where the pair's right entity has an edge to that anchor too. These are the shared neighbors.
        row, right_edge = self._find_mirror_edges(left_edge, right_ids[pair_index])
        pair_index = pair_index[row]
        left_edge = left_edge[row]
        anchor_probability = self._left_probability[left.neighbor[left_edge]]
        neighbor_weight = left.edge_weight[left_edge] * right.edge_weight[right_edge] * anchor_probability

        # A shared neighbor's gain compares the rate at which the same entity has the mirror edge (the agreement)
        # with the rate at which a random entity has it (the fraction of all entities that are in the group).
        random_rate = (left.group_size[left_edge] * right.group_size[right_edge]).sqrt() / self.mean_num_entities
        agreement = self._lookup_agreement(left.relation[left_edge], right.relation[right_edge])
        gain = ((agreement + _AGREEMENT_OFFSET) / random_rate).log1p()

        # Charge the penalty for every edge of both entities, and then subtract it for the shared neighbors.
        left_penalty = _scatter_sum(left.entity, self._left_penalty, left.num_entities)[left_ids]
        right_penalty = _scatter_sum(right.entity, self._right_penalty, right.num_entities)[right_ids]
        shared_penalty = (
            self._left_penalty[left_edge] * right.edge_weight[right_edge]
            + self._right_penalty[right_edge] * left.edge_weight[left_edge]
        )
        penalty = left_penalty + right_penalty - _scatter_sum(pair_index, shared_penalty, num_pairs)

        return _NeighborEvidence(
            shared_count=_scatter_sum(pair_index, neighbor_weight, num_pairs),
            rarest=_scatter_max(pair_index, anchor_probability * gain, num_pairs),
            support=_scatter_sum(pair_index, neighbor_weight * gain, num_pairs),
            penalty=penalty.clamp_(min=0),
        )

    def compute_relation_similarity(self, pairs: Tensor) -> Tensor:
        """Returns `[P]`: how well the relations of each pair's two entities agree, regardless of their neighbors."""
        left_ids, right_ids = pairs.T

        # Expand each pair to a row for each relation of its left entity, and each row by the right entity's relations.
        pair_index, left_incidence = join_sorted_keys(self._left.incidence_entity, left_ids)
        row, right_incidence = join_sorted_keys(self._right.incidence_entity, right_ids[pair_index])
        agreement = self._lookup_agreement(
            self._left.incidence_relation[left_incidence[row]], self._right.incidence_relation[right_incidence]
        )

        # Each left relation contributes its highest agreement. The sum is normalized like a cosine.
        best_agreement = _scatter_max(row, agreement, len(pair_index))
        norm = (self._left.relation_count[left_ids] * self._right.relation_count[right_ids]).float().sqrt()
        return _scatter_sum(pair_index, best_agreement, len(pairs)) / norm


def _estimate_edge_penalties(
    graph: IndexedGraph,
    entity_probability: Tensor,
    anchored_weight: Tensor,
    relation_totals: Tensor,
    mirrored_edges: Tensor,
) -> Tensor:
    """Returns `[E]`: the log-odds that a candidate pair loses if this edge of one entity is missing at the other.

    Args:
        graph: A graph with `N` entities and `E` edges.
        entity_probability: `[N]`: the probability that the entity is in a correct anchor.
        anchored_weight: `[E]`: the probability that both endpoints are.
        relation_totals: The sum of `anchored_weight` for each relation.
        mirrored_edges: The indices of the mirrored edges, which may repeat.
    """
    mirrored_weight = torch.zeros_like(anchored_weight).index_put_((mirrored_edges,), anchored_weight[mirrored_edges])

    # The fraction of each relation's anchored edges that are mirrored, smoothed towards that of the whole graph.
    overall_rate = (mirrored_weight.sum() + 1) / (anchored_weight.sum() + 2)
    mirrored_totals = _scatter_sum(graph.relation, mirrored_weight, graph.num_relations)
    rate = (mirrored_totals + _OVERLAP_PSEUDO_COUNT * overall_rate) / (relation_totals + _OVERLAP_PSEUDO_COUNT)

    mirror_probability = _MAX_OVERLAP_RATE * entity_probability[graph.neighbor] * rate[graph.relation]
    return -(1 - mirror_probability).log() * graph.edge_weight


def _compute_competitor_scores(entity_ids: Tensor, scores: Tensor, num_entities: int) -> Tensor:
    """Returns `[P]`: for pair `i`, the log-sum-exp of the `scores` of the other pairs of entity `entity_ids[i]`."""
    # Shift by each entity's maximum, and use float64, because a pair's own term is subtracted from the sum.
    max_score = scores.new_full((num_entities,), _BASELINE_COMPETITOR_SCORE)
    max_score = max_score.scatter_reduce_(0, entity_ids, scores, "amax").double()
    terms = (scores - max_score[entity_ids]).exp()
    totals = (_BASELINE_COMPETITOR_SCORE - max_score).exp().index_add_(0, entity_ids, terms)
    other_terms = (totals[entity_ids] - terms).clamp_(min=1e-15)
    return (other_terms.log() + max_score[entity_ids]).float()


class PairEvidence(NamedTuple):
    pairs: Tensor  # [P, 2], sorted
    features: Tensor  # [P, 13]: the inputs of the confidence model


def compute_evidence(left: IndexedGraph, right: IndexedGraph, known_pairs: Tensor) -> PairEvidence:
    """Returns the candidate pairs of unpaired entities, and the features of each after the last round.

    Each round proposes candidates next to the anchors, scores them by their shared and unshared neighbors, converts the
    scores to probabilities, and adds the probable pairs to the next round's anchors. `known_pairs` is `[K, 2]`.
    """
    groups = (_NeighborGroups(left, known_pairs[:, 0]), _NeighborGroups(right, known_pairs[:, 1]))
    known_probabilities = torch.ones(len(known_pairs), dtype=torch.float32)
    anchors = known_pairs
    anchor_probabilities = known_probabilities
    round_results = []
    for _ in range(_NUM_ROUNDS):
        statistics = _AnchorStatistics(left, right, groups, anchors, anchor_probabilities)
        keys = statistics.propose_candidates()
        left_ids, right_ids = split_keys(keys, right.num_entities)
        pairs = torch.stack([left_ids, right_ids], 1)
        neighbors = statistics.score_neighbors(left_ids, right_ids)
        # A score is the log-odds that the two entities are the same. The last term is the prior.
        scores = (
            _RAREST_NEIGHBOR_WEIGHT * neighbors.rarest
            + _SUPPORT_WEIGHT * neighbors.support
            - _PENALTY_WEIGHT * neighbors.penalty
            - _GRAPH_SIZE_WEIGHT * math.log(statistics.mean_num_entities)
        )

        # A pair competes with its two entities' other pairs, and with both entities being dangling, which scores 0.
        left_competitors = _compute_competitor_scores(left_ids, scores, left.num_entities)
        right_competitors = _compute_competitor_scores(right_ids, scores, right.num_entities)
        logits = scores - torch.stack([left_competitors, right_competitors, torch.zeros_like(scores)]).logsumexp(0)
        probabilities = logits.sigmoid()
        round_results.append((keys, probabilities))

        # The next round's anchors are the known pairs and the pairs that outscore their competitors on both sides.
        margins = scores - torch.stack([left_competitors, right_competitors])
        is_anchor = (margins > _MIN_ANCHOR_MARGIN).all(0) & (probabilities > _MIN_ANCHOR_PROBABILITY)
        anchors = torch.cat([known_pairs, pairs[is_anchor]])
        anchor_probabilities = torch.cat([known_probabilities, probabilities[is_anchor]])

    # A pair that is probable only in late rounds may owe that to neighbors that it made probable itself.
    mean_probability = torch.stack([lookup_values(*result, keys) for result in round_results]).mean(0)
    degrees = torch.stack([left.degree[left_ids], right.degree[right_ids]])
    relation_similarity = [
        statistics.compute_relation_similarity(chunk) for chunk in pairs.split(_budgets.MAX_CHUNK_ROWS)
    ]
    features = [
        *torch.stack([neighbors.shared_count, neighbors.support, neighbors.penalty]).log1p(),
        *margins.asinh(),  # left and right; asinh compresses large values of either sign
        logits.asinh(),
        mean_probability,
        neighbors.shared_count / degrees.prod(0).sqrt(),  # the cosine of the two sets of neighbors
        torch.cat(relation_similarity),
        *degrees.log(),
        left.out_degree[left_ids].log1p(),
        right.out_degree[right_ids].log1p(),
    ]
    return PairEvidence(pairs, torch.stack(features, 1))
