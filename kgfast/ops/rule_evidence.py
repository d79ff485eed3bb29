from typing import Any

import torch
from torch import Tensor

from kgfast import _native
from kgfast.ops import reference
from kgfast.ops.reference.relation_lists import Queries, RelationLists
from kgfast.ops.reference.rule_evidence import NUM_EVIDENCE_FEATURES, Evidence, EvidenceLimits, PathRules

_GPU_WORKER_COUNT = 1024  # each is a warp, with one or two megabytes of scratch
_DEFAULT_LIMITS = EvidenceLimits()


def allocate_workers(queries: Queries, max_slots: int) -> dict[str, Any]:
    """Returns the fields of Workers in csrc/core/relation_lists.h.

    A worker processes one query at a time, and has a hash table for up to `max_slots` entities.
    """
    max_workers = torch.get_num_threads() if queries.entity.is_cpu else _GPU_WORKER_COUNT
    worker_count = min(len(queries.entity), max_workers)
    table_size = 2 << max_slots.bit_length()  # a power of two, for a load factor below 0.5
    table = queries.entity.new_empty((worker_count, table_size), dtype=torch.int32)
    return {"count": worker_count, "table_size": table_size, "table": table}


def get_evidence_capacity(num_entities: int, limits: EvidenceLimits = _DEFAULT_LIMITS) -> int:
    """Returns the maximum number of candidates that one query can have under `limits`."""
    return min(
        num_entities,
        1 + limits.max_one_step_edges + limits.max_second_step_edges + limits.max_siblings * limits.max_sibling_answers,
    )


def compute_rule_evidence(
    lists: RelationLists, rules: PathRules, queries: Queries, limits: EvidenceLimits = _DEFAULT_LIMITS
) -> Evidence:
    """Returns eight features of each candidate entity t that a rule links to the h of a query `(h, q, ?)`.

    - 0: whether t is h.
    - 1: the maximum confidence of a one-step rule that leads from h to t.
    - 2 to 4: over the two-step paths from h to t, the maximum of their rules' confidences, the sum, and the sum of
      the square roots.
    - 5 to 7: for an edge of h, the *siblings* are the other entities that have the same (relation, neighbour) edge
      and an answer to q. The number of them with the answer t, divided by their count plus 2, is the confidence of a
      rule with constants. Over the edges of h: the maximum of that confidence, the mean, and the sum of squares.

    The caller must check the ids in `lists` and `queries`.
    """
    if not _native.can_run_kernels(rules.confidence):
        return reference.compute_rule_evidence(lists, rules, queries, limits)
    query_count = len(queries.entity)
    capacity = get_evidence_capacity(lists.num_entities, limits)
    workers = allocate_workers(queries, capacity)
    evidence = Evidence(
        lists.ptr.new_empty(query_count),
        lists.ptr.new_empty(query_count, capacity),
        rules.confidence.new_empty(query_count, capacity, NUM_EVIDENCE_FEATURES),
    )
    scratch: dict[str, Tensor] = {
        "votes": lists.ptr.new_empty(workers["count"], capacity),
        "voted_slots": lists.ptr.new_empty(workers["count"], capacity),
    }
    _native.launch_kernel(
        "rule_evidence",
        lists.ptr.device,
        evidence._asdict() | scratch,
        lists=lists,
        queries=queries,
        workers=workers,
        evidence_capacity=capacity,
        **rules._asdict(),
        **limits._asdict(),
    )
    return evidence
