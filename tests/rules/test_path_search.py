import pytest
import torch

from kgfast.data.edges import Adjacency
from kgfast.rules.path_search import search_paths
from kgfast.rules.relation_statistics import RelationStatistics
from support.paths import make_skewed_statistics


def test_paths_are_distinct_simple_paths_between_the_endpoints():
    statistics = make_skewed_statistics()
    source = 3
    for target in range(1, 20):
        paths = search_paths(statistics, source, 0, target)
        assert len({tuple(path.triple.tolist()) for path in paths}) == len(paths) > 0
        for path in paths:
            assert statistics.adjacency.has_edges(path.row, path.relation, path.neighbor).all()
            assert [source, *path.neighbor.tolist()] == [*path.row.tolist(), target]
            assert len(path.row.unique()) == len(path.row)


@pytest.mark.parametrize(("target", "expected_hop_counts"), [(1, [1]), (5, [5]), (6, [6]), (7, [])])
def test_paths_have_at_most_six_hops(target, expected_hop_counts):
    chain = torch.tensor([[entity, 0, entity + 1] for entity in range(7)])
    paths = search_paths(RelationStatistics(Adjacency(chain, 8, 1)), 0, 0, target)
    assert [len(path.row) for path in paths] == expected_hop_counts
