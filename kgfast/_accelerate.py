"""Switches the PyG layers of an existing model to the drop-in layers of `kgfast.pyg`."""

import sys
from typing import TypeVar

from torch import nn

_Model = TypeVar("_Model", bound=nn.Module)


def accelerate(model: _Model) -> _Model:
    """Switches a model's `GATConv`, `GATv2Conv`, `TransformerConv` and `RGCNConv` to those of `kgfast.pyg`, in place.

    Each layer keeps its identity, parameters and hooks, so an existing optimizer stays valid. A subclass that overrides
    `forward` or a message passing step is not changed. Returns the model.
    """
    if not isinstance(model, nn.Module):
        raise TypeError(f"model must be a torch.nn.Module, not {type(model).__name__}")
    if "torch_geometric" in sys.modules:  # otherwise the model cannot contain PyG layers
        from kgfast import pyg
        from kgfast.pyg.drop_in import switch_to_drop_in

        for layer in model.modules():
            switch_to_drop_in(layer, (pyg.GATConv, pyg.GATv2Conv, pyg.TransformerConv, pyg.RGCNConv))
    return model
