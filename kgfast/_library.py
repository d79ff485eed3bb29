"""Registers raw ops with torch, so that `torch.compile` calls them without tracing into them."""

import functools
from collections.abc import Callable, Iterable
from types import NoneType
from typing import Any, TypeVar, cast

import torch

from kgfast._torch_compat import is_dispatch_intercepted

# `Library.define` and `impl` cost about a third as much per call as `torch.library.custom_op`.
_LIBRARY = torch.library.Library("kgfast", "DEF")
_PLAIN_TYPES = frozenset({torch.Tensor, torch.nn.Parameter, NoneType, bool, int, float, str})

_Function = TypeVar("_Function", bound=Callable[..., Any])


def register_op(
    schema: str, function: Callable[..., Any], fake: Callable[..., Any], *, syncs: bool = False
) -> Callable[..., Any]:
    """Defines `torch.ops.kgfast.<name>` with no autograd formula, and returns it.

    Args:
        schema: The operator's name and signature.
        function: Its implementation for every device.
        fake: Takes the same arguments, and returns outputs of the right shapes and dtypes.
        syncs: Whether `function` synchronizes with the device, so that the compiler must keep it out of a CUDA graph.
    """
    name = _LIBRARY.define(schema, tags=[torch.Tag.cudagraph_unsafe] if syncs else [])
    _LIBRARY.impl(name, function, "CompositeExplicitAutograd")
    torch.library.register_fake(f"kgfast::{name}", fake, lib=_LIBRARY)
    return getattr(torch.ops.kgfast, name).default


def _has_plain_types(arguments: Iterable[Any]) -> bool:
    for argument in arguments:
        if type(argument) not in _PLAIN_TYPES and not (type(argument) is list and _has_plain_types(argument)):
            return False
    return True


def needs_dispatcher(arguments: Iterable[Any]) -> bool:
    """Whether a call must go through torch's dispatcher, which costs more than a small kernel does."""
    return is_dispatch_intercepted() or not _has_plain_types(arguments)


def define_raw_op(schema: str, fake: Callable[..., Any], *, syncs: bool = False) -> Callable[[_Function], _Function]:
    """Decorator form of `register_op`. In plain eager mode, the result calls the function directly."""

    def register_function(function: _Function) -> _Function:
        operator = register_op(schema, function, fake, syncs=syncs)

        @functools.wraps(function)
        def call_op(*arguments: Any) -> Any:
            return operator(*arguments) if needs_dispatcher(arguments) else function(*arguments)

        return cast(_Function, call_op)

    return register_function


def alias_tensors(*arguments: Any) -> tuple[Any, ...]:
    """Aliases each tensor under `torch.compile`, which cannot trace a `Function.apply` that gets one tensor twice."""
    if not torch.compiler.is_compiling():
        return arguments
    return tuple(value.view_as(value) if isinstance(value, torch.Tensor) else value for value in arguments)
