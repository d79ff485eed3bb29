"""The base class of the drop-in layers, which decides when to run PyG's code, and the conversion of PyG's layers."""

import contextlib
import copy
import functools
import inspect
from collections.abc import Iterable
from types import MethodType
from typing import Any, ClassVar

import torch
from torch import Tensor
from torch.nn.utils.parametrize import is_parametrized
from torch_geometric import nn as pyg

from kgfast._checks import FLOAT_DTYPES, INDEX_DTYPES
from kgfast._torch_compat import has_hooks, is_transformed
from kgfast.graph import Graph
from kgfast.nn._edges import EdgeInput

# PyG's generated `propagate` star-imports the module of every base class. Other names could shadow PyG's own.
__all__ = ["DropIn"]

_STEP_NAMES = ("message", "aggregate", "message_and_aggregate", "update", "edge_update")
_HOOK_ATTRIBUTES = [
    f"_{step}_forward{suffix}_hooks"
    for step in ("propagate", "message", "aggregate", "message_and_aggregate", "edge_update")
    for suffix in ("_pre", "")
]
_REDUCTIONS = {pyg.SumAggregation: "sum", pyg.MeanAggregation: "mean"}
# Not `MessagePassing`: PyKEEN indexes its subclasses by name, and would fail on the duplicate names.
_Module: Any = torch.nn.Module


class DropIn(_Module):  # type: ignore[misc]
    """A mixin that precedes PyG's class among a drop-in's bases, and keeps PyG's code generation working."""

    original: ClassVar[Any]  # PyG's class

    # PyG generates these two for each class, and saves the previous versions for explainers. If those were the parent
    # class's generated code, explainers would silently lose their masks.
    propagate = pyg.MessagePassing.propagate
    edge_updater = pyg.MessagePassing.edge_updater

    def _set_jittable_templates(self, *args: Any, **kwargs: Any) -> None:
        # PyG parses the arguments of `propagate` and `edge_updater` from the source of the class. It looks that up by
        # the class name, which is the same for the drop-in and the original.
        with contextlib.suppress(OSError):  # with no source, PyG does not generate them
            self.inspector._source_dict[self.original.__name__] = _get_source(self.original)
        super()._set_jittable_templates(*args, **kwargs)

    def __prepare_scriptable__(self) -> torch.nn.Module:
        """Returns a layer of the original class with these parameters, because TorchScript cannot call the kernels."""
        original_class = vars(type(self)).get("switched_from")
        if original_class is None:
            drop_in_class = next(cls for cls in type(self).__mro__ if "original" in vars(cls))
            if _overrides_method(self, drop_in_class, "forward") or _has_custom_message_passing(self, self.original):
                return self  # PyG's class would compute something else
            original_class = self.original
        layer = copy.copy(self)
        # The code that PyG generates from the inspector is shared by every layer of `original_class`.
        layer.inspector = copy.copy(self.inspector)
        layer.inspector._cls = original_class
        _set_layer_class(layer, original_class)
        return layer

    def _get_fused_reduction(self, edges: Any) -> str | None:
        """Returns "sum" or "mean" if the kernels can replace the message passing over `edges`, and otherwise None."""
        if is_transformed() or self.explain or self.flow != "source_to_target" or self.decomposed_layers != 1:
            return None
        if _has_custom_message_passing(self, self.original) or any(getattr(self, name) for name in _HOOK_ATTRIBUTES):
            return None
        aggregation = self.aggr_module
        if has_hooks(aggregation) or not _is_supported_format(edges):
            return None
        return _REDUCTIONS.get(type(aggregation))


def _is_supported_format(edges: Any) -> bool:
    """Returns whether `edges` is a `Graph`, a `[2, E]` integer tensor or a CSR matrix."""
    if not isinstance(edges, Tensor):
        return isinstance(edges, Graph)
    if edges.dim() != 2:
        return False
    if edges.layout == torch.strided:
        return edges.dtype in INDEX_DTYPES and edges.shape[0] == 2
    return edges.layout == torch.sparse_csr


def as_pyg_edges(edges: EdgeInput) -> Tensor:
    """Returns the `edge_index` of a `Graph`, which PyG's code does not accept, and any other input unchanged."""
    return edges.edge_index if isinstance(edges, Graph) else edges


def _set_layer_class(layer: Any, cls: type) -> None:
    """Changes the class of `layer`, and has PyG generate `propagate` and `edge_updater` for `cls`."""
    # An explainer leaves `propagate` bound to the instance. If PyG saw that method here, it would record the generated
    # `propagate` of `cls` as the one for explainers, and all layers of `cls` would then ignore their edge masks.
    bound_propagate = vars(layer).pop("propagate", None)
    is_class_default = getattr(bound_propagate, "__func__", None) is type(layer).propagate
    layer.__class__ = cls
    layer._set_jittable_templates()
    if bound_propagate is not None and not is_class_default:
        layer.propagate = bound_propagate


@functools.cache
def _get_source(cls: type) -> str:
    return inspect.getsource(cls)


def _overrides_method(layer: Any, original: type, name: str) -> bool:
    """Returns whether the instance or its class replaces the method `name` of `original`."""
    return name in layer.__dict__ or getattr(type(layer), name) is not getattr(original, name)


def _has_custom_message_passing(layer: Any, original: type) -> bool:
    """Returns whether a subclass or a patch replaces a message passing step, `propagate` or `edge_updater`."""
    for name in _STEP_NAMES:
        step = getattr(original, name)
        is_patched = not getattr(step, "__module__", "").startswith("torch_geometric.") or hasattr(step, "__wrapped__")
        if is_patched or _overrides_method(layer, original, name):
            return True
    for name in ("propagate", "edge_updater"):
        method = layer.__dict__[name] if name in layer.__dict__ else getattr(type(layer), name)
        # torch 2.11's compiler misreads the `__module__` of a bound method.
        module_name = getattr(method.__func__ if isinstance(method, MethodType) else method, "__module__", "")
        # PyG puts each generated method in a module whose name ends with the method's.
        if module_name != pyg.MessagePassing.__module__ and not module_name.endswith(f"_{name}"):
            return True
    return False


def is_float_matrix(x: Any) -> bool:
    return isinstance(x, Tensor) and x.dim() == 2 and x.dtype in FLOAT_DTYPES


def switch_to_drop_in(layer: Any, drop_ins: Iterable[type[DropIn]]) -> None:
    """Changes the class of `layer` to its drop-in, if there is one and `layer` uses PyG's unmodified code."""
    drop_in: Any = next((cls for cls in drop_ins if isinstance(layer, cls.original)), None)
    # A parametrized layer has a generated class, which torch needs in order to remove the parametrization.
    if drop_in is None or isinstance(layer, DropIn) or is_parametrized(layer):
        return
    if _overrides_method(layer, drop_in.original, "forward") or _has_custom_message_passing(layer, drop_in.original):
        return
    layer_class: Any = type(layer)
    _set_layer_class(layer, drop_in if layer_class is drop_in.original else _get_fused_subclass(layer_class, drop_in))


@functools.cache
def _get_fused_subclass(user_class: type, drop_in: type) -> type:
    """Returns a class that inherits from `user_class`, which is a subclass of a PyG layer, and from `drop_in`."""

    def reduce_for_pickle(self: torch.nn.Module, protocol: Any) -> Any:
        # pickle would look this class up by its name, and find `user_class`.
        return _new_fused_subclass, (user_class, drop_in), self.__getstate__()

    members = {
        "__module__": user_class.__module__,
        "__doc__": user_class.__doc__,
        "__reduce_ex__": reduce_for_pickle,
        "switched_from": user_class,
    }
    return type(user_class.__name__, (user_class, drop_in), members)


def _new_fused_subclass(user_class: type, drop_in: type) -> Any:
    """Creates an uninitialized instance for pickle. Pickled models store the name of this function."""
    return object.__new__(_get_fused_subclass(user_class, drop_in))
