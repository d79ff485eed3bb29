import pytest
from torch_geometric import nn as pyg_nn

from support.drop_ins import LAYER_NAMES, fuse_small_graphs  # noqa: F401


@pytest.fixture(autouse=True)
def fuse_all_graphs(fuse_small_graphs):  # noqa: F811
    """Applies `fuse_small_graphs` to every test in this directory."""


@pytest.fixture
def pyg_forward_calls(monkeypatch):
    """A list that records the layer each time PyG's own `forward` runs."""
    calls = []
    for name in LAYER_NAMES:
        forward = getattr(pyg_nn, name).forward

        def record_call(self, *arguments, forward=forward, **options):
            calls.append(self)
            return forward(self, *arguments, **options)

        monkeypatch.setattr(getattr(pyg_nn, name), "forward", record_call)
    return calls
