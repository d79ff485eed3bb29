import pytest
import torch

from kgfast.ops import reference
from kgfast.ops.follow_paths import follow_paths
from kgfast.ops.reference.follow_paths import NUM_ENTITY_FEATURES, PATH_WIDTH, PathWeights, RelationInputs
from kgfast.ops.reference.relation_lists import RelationLists
from kgfast.ops.reference.rule_evidence import NUM_EVIDENCE_FEATURES, EvidenceLimits
from kgfast.ops.rule_evidence import compute_rule_evidence
from support.paths import NUM_ENTITIES, make_queries, make_skewed_statistics, move_fields

LAYER_COUNT = 3
QUERY_RELATION_COUNT = 2
LIMITS = EvidenceLimits(max_first_step_edges=2, max_siblings=4)


def make_inputs(device, query_count=5, max_run_length=128):
    """Random entity features leave no ties, which rounding could break either way."""
    statistics = make_skewed_statistics(device)
    lists: RelationLists = statistics.lists
    queries = make_queries(statistics, query_count)
    run_length = lists.begin.diff()
    run_key = lists.find_run_entity(torch.arange(len(run_length), device=device)) * lists.relations + lists.relation
    lists = RelationLists.from_runs(run_key, run_length, lists.columns, (NUM_ENTITIES, lists.relations), max_run_length)
    shapes = [
        (NUM_ENTITY_FEATURES + NUM_EVIDENCE_FEATURES,),
        (),
        (),
        (),
        (PATH_WIDTH,),
        (LAYER_COUNT, 2 * PATH_WIDTH),
        *[(LAYER_COUNT,)] * 4,
    ]
    weights = PathWeights(*(0.3 * torch.randn(*shape, PATH_WIDTH) for shape in shapes))
    relation_inputs = RelationInputs(
        torch.randn(QUERY_RELATION_COUNT, NUM_ENTITIES, NUM_ENTITY_FEATURES),
        torch.randn(QUERY_RELATION_COUNT, lists.relations, LAYER_COUNT, PATH_WIDTH),
        torch.randn(QUERY_RELATION_COUNT, 2, PATH_WIDTH),
    )
    return {
        "lists": lists,
        "queries": queries,
        "evidence": compute_rule_evidence(lists, statistics.rules, queries, LIMITS),
        "query_relation_index": torch.randint_like(queries.entity, QUERY_RELATION_COUNT),
        "relation_inputs": move_fields(relation_inputs, device),
        "weights": move_fields(weights, device),
    }


def run_search(op, inputs, max_edges):
    """Returns the scores and the steps."""
    weights: PathWeights = inputs["weights"]
    scores = weights.compute_prior_scores(inputs["relation_inputs"])[inputs["query_relation_index"]]
    return scores, op(**inputs, max_edges=max_edges, scores=scores)


def scale_gate(inputs, factor):
    weights = inputs["weights"]
    return inputs | {"weights": weights._replace(gate=factor * weights.gate)}


@pytest.mark.parametrize(("max_edges", "max_run_length"), [(2, 128), (24, 3), (70, 128)])
def test_matches_reference(kernels, max_edges, max_run_length):
    inputs = make_inputs(kernels.device, max_run_length=max_run_length)
    scores, steps = run_search(follow_paths, inputs, max_edges)
    for name in ("evidence", "relation_inputs", "weights"):
        inputs[name] = move_fields(inputs[name], kernels.device, torch.float64)
    expected_scores, expected_steps = run_search(reference.follow_paths, inputs, max_edges)
    assert "follow_paths" in kernels.launched_kernels and (steps[:, 0] >= 0).any()
    assert steps.sort(2).values.equal(expected_steps.sort(2).values)
    torch.testing.assert_close(scores, expected_scores.float(), atol=1e-4, rtol=1e-4)


def test_the_frontier_is_pruned_and_a_masked_triple_is_never_followed(native):
    inputs = make_inputs(native.device, query_count=20)
    pruned_edges = run_search(follow_paths, inputs, 30)[1][..., 1]
    all_edges = run_search(follow_paths, inputs, 4096)[1][..., 1]
    assert (all_edges >= 0).sum(2).max() > 300 and 20 < (pruned_edges[:, -1] >= 0).sum(1).max() <= 30
    followed_triples = inputs["lists"].columns[:, 2][all_edges].where(all_edges >= 0, -2)
    _, _, masked_triples = inputs["queries"]
    assert (masked_triples >= 0).any() and not (followed_triples[..., None] == masked_triples[:, None, None]).any()


def test_a_tie_selects_the_lower_entity(native):
    inputs = scale_gate(make_inputs(native.device, query_count=20), 0)
    _, steps = run_search(follow_paths, inputs, 12)
    _, expected_steps = run_search(reference.follow_paths, inputs, 12)
    assert steps.sort(2).values.equal(expected_steps.sort(2).values)


def test_bits_do_not_depend_on_the_thread_count_or_on_other_queries(native, threads):
    inputs = make_inputs(native.device, query_count=40)
    runs = []
    for thread_count in (1, 3):
        threads(thread_count)
        runs.append(run_search(follow_paths, inputs, 64)[0])
    assert runs[0].equal(runs[1])

    last_query = {name: inputs[name]._make(field[-1:] for field in inputs[name]) for name in ("queries", "evidence")}
    last_query["query_relation_index"] = inputs["query_relation_index"][-1:]
    assert run_search(follow_paths, inputs | last_query, 64)[0].equal(runs[0][-1:])


def test_nan_propagates_to_the_scores_and_leaves_the_steps_in_range(kernels):
    inputs = scale_gate(make_inputs(kernels.device, query_count=4), torch.nan)
    scores, steps = run_search(follow_paths, inputs, 16)
    assert scores[0].isnan().any() and steps.max() < len(inputs["lists"].columns)
