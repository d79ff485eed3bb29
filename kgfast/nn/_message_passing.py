"""The interface that PyG's transformers and explainers need from a layer, implemented without importing PyG."""

import sys
from collections import OrderedDict
from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch import Tensor, nn

from kgfast.graph import Graph


class MessagePassing(nn.Module):
    """Becomes a subclass of PyG's `MessagePassing` once the program has imported PyG.

    `to_hetero`, the explainers and `get_num_hops` find layers with `isinstance`, and silently skip other modules. They
    call `named_modules` first, which updates the base class, so the order of imports does not matter. PyG's constructor
    does not run, so a layer's pickle and state dict are the same with and without PyG. The only PyG hook that is
    supported is `register_message_forward_hook`.
    """

    add_self_loops: bool
    flow = "source_to_target"
    explain: bool | None = None
    # An explainer sets these three, along with `explain`.
    _edge_mask: Tensor
    _loop_mask: Tensor
    _apply_sigmoid: bool

    # PyG's versions of these read attributes that its constructor sets.
    __setstate__ = nn.Module.__setstate__
    __repr__ = nn.Module.__repr__

    def __init__(self) -> None:
        nn.Module.__init__(self)
        self._message_forward_hooks: dict[int, Callable[..., Tensor | None]] = OrderedDict()
        _inherit_from_pyg()

    def named_modules(self, *args: Any, **kwargs: Any) -> Iterator[tuple[str, nn.Module]]:
        _inherit_from_pyg()
        return nn.Module.named_modules(self, *args, **kwargs)

    def get_explainer_mask(self, graph: Graph) -> Tensor | None:
        """Returns the explainer's `[E, 1]` factor for each message, or None. Added self-loops have a factor of 1."""
        if not self.explain:
            return None
        mask = self._edge_mask.sigmoid() if self._apply_sigmoid else self._edge_mask
        if self.add_self_loops or len(mask) != graph.num_edges:
            mask = torch.cat([mask[self._loop_mask], mask.new_ones(min(graph.size))])
        return mask[:, None]


def _inherit_from_pyg() -> None:
    """Makes PyG's `MessagePassing` the base class of this module's, if PyG has been imported."""
    if not torch.compiler.is_compiling():
        base = getattr(sys.modules.get("torch_geometric.nn"), "MessagePassing", None)
        if base is not None and not issubclass(MessagePassing, base):
            MessagePassing.__bases__ = (base,)
