"""Features of a query's candidate entities, from mined rules. kgfast/ops/rule_evidence.py defines each feature."""

from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn.functional import pad

from kgfast._index_ops import compute_segment_cumsum, concat_ranges, lookup_values
from kgfast.ops.reference.relation_lists import Queries, RelationLists, TraversedEdges

# The index of each feature, as in EvidenceFeature in csrc/core/rule_evidence.h.
NUM_EVIDENCE_FEATURES = 8
(
    IS_QUERY_ENTITY,
    ONE_STEP_MAX,
    TWO_STEP_MAX,
    TWO_STEP_SUM,
    TWO_STEP_SQRT_SUM,
    SIBLING_MAX,
    SIBLING_MEAN,
    SIBLING_SQUARE_SUM,
) = range(NUM_EVIDENCE_FEATURES)

_SIBLING_PSEUDO_COUNT = 2


class PathRules(NamedTuple):
    """Rules `first(x, y), second(y, z) => head(x, z)`. In a one-step rule, `second` is the number of relations."""

    key: Tensor  # sorted: (head * num_relations + first) * (num_relations + 1) + second
    confidence: Tensor

    def lookup_confidence(self, num_relations: int, head: Tensor, first: Tensor, second: Tensor | int) -> Tensor:
        """Returns the confidence of each rule, or 0 if it is absent."""
        search_keys = (head * num_relations + first) * (num_relations + 1) + second
        return lookup_values(self.key, self.confidence, search_keys)


class EvidenceLimits(NamedTuple):
    """The maximum numbers of edges that one query reads."""

    max_one_step_edges: int = 4096  # of the query entity, for one-step rules
    max_first_step_edges: int = 128  # of the query entity, for two-step rules and siblings
    max_second_step_edges: int = 16384  # of all its neighbours together
    max_siblings: int = 2048  # that lead to siblings, over all first steps together
    max_sibling_answers: int = 32  # of one sibling


class Evidence(NamedTuple):
    """The candidates of Q queries, in no particular order. Entries past a query's count of them are undefined."""

    evidence_count: Tensor  # [Q], int32: the number of candidates
    evidence_entity: Tensor  # [Q, capacity], int32
    evidence_values: Tensor  # [Q, capacity, features]

    def list_candidates(self, num_entities: int) -> tuple[Tensor, Tensor]:
        """Returns each candidate's flat index `query * num_entities + entity`, and its row in the flattened values."""
        first_row = (
            torch.arange(len(self.evidence_count), device=self.evidence_count.device) * self.evidence_entity.shape[1]
        )
        query, row = concat_ranges(first_row, self.evidence_count.long())
        return query * num_entities + self.evidence_entity.flatten()[row], row

    def lookup_features(self, flat_index: Tensor, num_entities: int) -> Tensor:
        """Returns the features at each `query * num_entities + entity`, or zeros if that entity is not a candidate."""
        candidate_index, candidate_row = self.list_candidates(num_entities)
        dense_rows = self.evidence_count.new_full((len(self.evidence_count) * num_entities,), -1)
        row = dense_rows.index_put_((candidate_index,), candidate_row.int())[flat_index]
        return self.evidence_values.flatten(0, 1)[row.clamp(min=0)].where(row[:, None] >= 0, 0)


class _RuleMatches(NamedTuple):
    """One entry for each way in which a rule leads from a query to a candidate."""

    query: Tensor
    candidate: Tensor
    confidence: Tensor


def compute_rule_evidence(lists: RelationLists, rules: PathRules, queries: Queries, limits: EvidenceLimits) -> Evidence:
    num_entities = lists.num_entities
    query_count = len(queries.entity)
    every_query = torch.arange(query_count, device=queries.entity.device)
    identity = _RuleMatches(every_query, queries.entity, rules.confidence.new_ones(query_count))
    one_step = _match_one_step_rules(lists, rules, queries, limits)
    first_steps, first_step_count = lists.sample_query_edges(queries, limits.max_first_step_edges)
    two_step = _match_two_step_rules(lists, rules, queries, limits, first_steps)
    sibling = _match_sibling_rules(lists, queries, limits, first_steps, first_step_count, rules.confidence.dtype)

    # Give each distinct (query, candidate) pair a row, and find the row of each match.
    match_indices = [
        matches.query * num_entities + matches.candidate for matches in (identity, one_step, two_step, sibling)
    ]
    flat_index, row = torch.cat(match_indices).unique(return_inverse=True)
    identity_row, one_step_row, two_step_row, sibling_row = row.split([len(index) for index in match_indices])

    # Each feature is a reduction over the matches of one type.
    reductions = (
        (identity_row, identity.confidence, "sum"),
        (one_step_row, one_step.confidence, "amax"),
        (two_step_row, two_step.confidence, "amax"),
        (two_step_row, two_step.confidence, "sum"),
        (two_step_row, two_step.confidence.sqrt(), "sum"),
        (sibling_row, sibling.confidence, "amax"),
        (sibling_row, sibling.confidence / first_step_count[sibling.query], "sum"),
        (sibling_row, sibling.confidence.square(), "sum"),
    )
    columns = [rules.confidence.new_zeros(len(flat_index)).scatter_reduce_(0, *reduction) for reduction in reductions]
    features = torch.stack(columns, 1)

    # The rows are sorted by query. Pad each query to the largest count with whichever rows follow its own.
    candidate_count = (flat_index // num_entities).bincount(minlength=query_count)
    first_row = candidate_count.cumsum(0) - candidate_count
    slot = torch.arange(int(pad(candidate_count, (0, 1)).max()), device=flat_index.device)
    padded_row = (first_row[:, None] + slot).clamp(max=len(flat_index) - 1)
    return Evidence(candidate_count.int(), (flat_index % num_entities).int()[padded_row], features[padded_row])


def _match_one_step_rules(
    lists: RelationLists, rules: PathRules, queries: Queries, limits: EvidenceLimits
) -> _RuleMatches:
    """Matches each edge of a query entity whose relation implies the query relation."""
    edges, _ = lists.sample_query_edges(queries, limits.max_one_step_edges)
    confidence = rules.lookup_confidence(lists.relations, queries.relation[edges.row], edges.relation, lists.relations)
    has_rule = confidence > 0
    return _RuleMatches(edges.row[has_rule], edges.neighbor[has_rule], confidence[has_rule])


def _match_two_step_rules(
    lists: RelationLists, rules: PathRules, queries: Queries, limits: EvidenceLimits, first_steps: TraversedEdges
) -> _RuleMatches:
    """Matches each path of two edges that starts with one of `first_steps`, and whose relations are a rule's body."""
    # Each run of a first step's neighbour is one possible rule body.
    first_step, run = lists.list_runs(first_steps.neighbor)
    query = first_steps.row[first_step]
    confidence = rules.lookup_confidence(
        lists.relations, queries.relation[query], first_steps.relation[first_step], lists.relation[run]
    )

    # Follow the runs that have a rule and are not too long, while the query's total of edges is within its limit.
    run_length = lists.get_run_length(run)
    is_eligible = (confidence > 0) & (run_length <= lists.max_run_length)
    is_within_limit = compute_segment_cumsum(query, run_length * is_eligible) <= limits.max_second_step_edges
    selected = (is_eligible & is_within_limit).nonzero()[:, 0]
    second_steps = lists.traverse_runs(
        selected, run[selected], lists.max_run_length, queries.masked_triples[query[selected]]
    )

    # Drop the paths that return to the query entity. `second_steps.row` is an index into `run`.
    is_candidate = second_steps.neighbor != queries.entity[query[second_steps.row]]
    run_index = second_steps.row[is_candidate]
    return _RuleMatches(query[run_index], second_steps.neighbor[is_candidate], confidence[run_index])


def _match_sibling_rules(
    lists: RelationLists,
    queries: Queries,
    limits: EvidenceLimits,
    first_steps: TraversedEdges,
    first_step_count: Tensor,
    dtype: torch.dtype,
) -> _RuleMatches:
    """Matches each of `first_steps` with each answer of its siblings. `first_step_count` is `[Q]`."""
    num_entities = lists.num_entities
    step_query = first_steps.row

    # The siblings of a step are its neighbour's own neighbours under the inverse relation. Their `row` is the step.
    step, run = lists.find_runs(first_steps.neighbor, lists.invert_relation(first_steps.relation))
    max_siblings = limits.max_siblings // first_step_count[step_query[step]]
    siblings = lists.traverse_runs(step, run, max_siblings, queries.masked_triples[step_query[step]])

    # A sibling votes if it has a run under the query relation, and is not the query entity.
    sibling, answer_run = lists.find_runs(siblings.neighbor, queries.relation[step_query[siblings.row]])
    is_voter = siblings.neighbor[sibling] != queries.entity[step_query[siblings.row[sibling]]]
    voter_step = siblings.row[sibling[is_voter]]
    voter_masks = queries.masked_triples[step_query[voter_step]]
    answers = lists.traverse_runs(voter_step, answer_run[is_voter], limits.max_sibling_answers, voter_masks)

    # Count the votes for each (step, answer) pair, and divide by the step's number of voters.
    pair, vote_count = (answers.row * num_entities + answers.neighbor).unique(return_counts=True)
    pair_step = pair // num_entities
    confidence = vote_count.to(dtype) / (voter_step.bincount()[pair_step] + _SIBLING_PSEUDO_COUNT)
    return _RuleMatches(step_query[pair_step], pair % num_entities, confidence)
