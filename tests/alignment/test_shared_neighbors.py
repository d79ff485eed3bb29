from collections import defaultdict

from kgfast.alignment.explanations import rank_by_shared_neighbors
from support.alignment import SYNTHETIC_GRAPH_PAIR, build_graph_pair, lookup_pair_ids


def test_tiled_ranks_match_set_based_reference(monkeypatch):
    monkeypatch.setattr("kgfast._budgets.MAX_TILE_ELEMENTS", 1000)
    known = [
        *SYNTHETIC_GRAPH_PAIR.known,
        (SYNTHETIC_GRAPH_PAIR.known[0][0], SYNTHETIC_GRAPH_PAIR.known[1][1]),
    ]  # an entity may be in several pairs
    adjacent_pairs = defaultdict(set)
    for side, triples in enumerate((SYNTHETIC_GRAPH_PAIR.left, SYNTHETIC_GRAPH_PAIR.right)):
        for head, _, tail in triples:
            for entity, neighbor in ((head, tail), (tail, head)):
                adjacent_pairs[entity].update(pair for pair in known if pair[side] == neighbor)

    def compute_score(left, right):
        return len(adjacent_pairs[left] & adjacent_pairs[right]), -len(adjacent_pairs[right])

    def compute_rank(left, right):
        true_score = compute_score(left, right)
        other_scores = [
            compute_score(left, candidate) for _, candidate in SYNTHETIC_GRAPH_PAIR.test if candidate != right
        ]
        return 1 + sum(score > true_score for score in other_scores) + other_scores.count(true_score) / 2

    graphs = build_graph_pair(SYNTHETIC_GRAPH_PAIR.left, SYNTHETIC_GRAPH_PAIR.right)
    test_pairs = lookup_pair_ids(graphs, SYNTHETIC_GRAPH_PAIR.test)
    ranks = rank_by_shared_neighbors(graphs, lookup_pair_ids(graphs, known), test_pairs, test_pairs[:, 1].unique())
    assert ranks.tolist() == [compute_rank(*pair) for pair in SYNTHETIC_GRAPH_PAIR.test]
