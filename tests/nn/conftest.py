import pytest

import kgfast.graph


@pytest.fixture
def conversions(monkeypatch):
    """A list that gains an entry, the edge count, each time a graph's edges are sorted."""
    edge_counts = []
    sort_edges = kgfast.graph._build_edge_orders

    def record_sort(*arguments):
        edge_counts.append(len(arguments[0]))
        return sort_edges(*arguments)

    monkeypatch.setattr(kgfast.graph, "_build_edge_orders", record_sort)
    return edge_counts
