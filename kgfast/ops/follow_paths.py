import torch
from torch import Tensor

from kgfast import _native
from kgfast.ops import reference
from kgfast.ops.reference.follow_paths import PATH_WIDTH, PathWeights, RelationInputs
from kgfast.ops.reference.relation_lists import Queries, RelationLists
from kgfast.ops.reference.rule_evidence import Evidence
from kgfast.ops.rule_evidence import allocate_workers

# The number of lists in a worker's scratch: kIntListCount and kFloatListCount in csrc/core/follow_paths.h.
_INT_LIST_COUNT = 8
_FLOAT_LIST_COUNT = 3


@torch.no_grad()
def follow_paths(
    lists: RelationLists,
    queries: Queries,
    evidence: Evidence,
    query_relation_index: Tensor,
    relation_inputs: RelationInputs,
    weights: PathWeights,
    max_edges: int,
    scores: Tensor,
) -> Tensor:
    """Runs the path model's layers of message passing from each query entity, and updates `scores` in place.

    The first layer follows edges of the query entity. Each later one expands the entities reached so far, in the
    order of their gate minus `log(expandable degree) / 4`, while their edges fit in `max_edges`. It skips an entity
    that would use more than half of them. There is no gradient: training replays the few steps that its loss needs.

    Args:
        lists: The graph.
        queries: Q queries.
        evidence: Their candidates' features from rules.
        query_relation_index: `[Q]`, each query's index into the first dimension of `relation_inputs`.
        relation_inputs: What the queries with the same relation share.
        weights: The model's weights.
        max_edges: The maximum number of edges that a query follows in one layer.
        scores: `[Q, entities]`, initially the prior scores. Only entities that have evidence or are reached change.

    Returns:
        `[Q, layers, max_edges, 2]`: the run and the edge of each step that was taken, padded with -1.
    """
    entity_features = relation_inputs.entity_features
    if not _native.can_run_kernels(entity_features):
        return reference.follow_paths(
            lists, queries, evidence, query_relation_index, relation_inputs, weights, max_edges, scores
        )
    layer_count = len(weights.mix)
    evidence_capacity = evidence.evidence_entity.shape[1]
    # A node is an entity that is reached. A slot is for a node or for an entity with evidence.
    max_nodes = min(lists.num_entities, 1 + layer_count * max_edges)
    max_slots = min(lists.num_entities, evidence_capacity + max_nodes)
    list_stride = max(max_slots, max_edges)
    workers = allocate_workers(queries, max_slots)
    worker_count = workers["count"]
    steps = lists.ptr.new_empty(len(query_relation_index), layer_count, max_edges, 2)
    outputs: dict[str, Tensor | None] = {
        "scores": scores,
        "steps": steps,
        "int_scratch": lists.ptr.new_empty(worker_count, _INT_LIST_COUNT * list_stride + 4),
        "float_scratch": entity_features.new_empty(worker_count, _FLOAT_LIST_COUNT, max_nodes),
        "row_scratch": entity_features.new_empty(worker_count, max_nodes + 2 * max_edges, PATH_WIDTH),
        "heap": query_relation_index.new_empty(worker_count, max_edges + 1),
    }
    _native.launch_kernel(
        "follow_paths",
        entity_features.device,
        outputs,
        lists=lists,
        queries=queries,
        weights=weights,
        query_relation_index=query_relation_index,
        workers=workers,
        evidence_capacity=evidence_capacity,
        max_edges=max_edges,
        max_nodes=max_nodes,
        list_stride=list_stride,
        **relation_inputs._asdict(),
        **evidence._asdict(),
    )
    return steps
