"""Argument checks whose errors name the argument."""

import functools
import warnings
from collections.abc import Callable, Collection, Sequence
from numbers import Integral, Real
from typing import Any, ParamSpec, TypeVar

import torch
from torch import Tensor

from kgfast._torch_compat import assert_on_device, is_traced, is_transformed
from kgfast.errors import InputError

FLOAT_DTYPES = (torch.float32, torch.bfloat16, torch.float16, torch.float64)
INDEX_DTYPES = (torch.int64, torch.int32)
# Kernels hold node, edge, key and column indices in 32 bits, and may index up to one tile past the end.
MAX_COUNT = 2**31 - 4096

_Arguments = ParamSpec("_Arguments")
_Result = TypeVar("_Result")


def suppress_tracer_warnings(check: Callable[_Arguments, _Result]) -> Callable[_Arguments, _Result]:
    """Suppresses the warning of `torch.jit.trace` that the comparisons of sizes in `check` are not recorded."""

    @functools.wraps(check)
    def run_check(*arguments: _Arguments.args, **options: _Arguments.kwargs) -> _Result:
        if not is_traced():
            return check(*arguments, **options)
        with warnings.catch_warnings(action="ignore", category=torch.jit.TracerWarning):  # type: ignore[call-overload, attr-defined]
            return check(*arguments, **options)

    return run_check


def _has_shape(tensor: Tensor, shape: Sequence[int | str]) -> bool:
    actual_shape = tensor.shape
    if len(actual_shape) != len(shape):
        return False
    for expected, actual in zip(shape, actual_shape, strict=False):
        if not isinstance(expected, str) and actual != expected:
            return False
    return True


@suppress_tracer_warnings
def check_tensor(
    name: str,
    tensor: Any,
    dtypes: Sequence[torch.dtype],
    *shapes: Sequence[int | str],
    device: torch.device | None = None,
    sparse: bool = False,
) -> None:
    """Checks the layout, dtype, device and shape of the argument `name`. In `shapes`, a string matches any size."""
    if not isinstance(tensor, Tensor) or not (sparse or tensor.layout == torch.strided):
        expected_type = "tensor" if sparse else "dense tensor"
        actual_type = getattr(tensor, "layout", type(tensor).__name__)
        raise TypeError(f"{name} must be a {expected_type}, not {actual_type}")
    if tensor.dtype not in dtypes:
        raise TypeError(f"{name} must be {' or '.join(dict.fromkeys(map(str, dtypes)))}, not {tensor.dtype}")
    if device is not None and tensor.device != device:
        raise ValueError(f"{name} must be on {device} like the other arguments, not on {tensor.device}")
    for shape in shapes:
        if _has_shape(tensor, shape):
            return
    expected_shapes = " or ".join(f"[{', '.join(map(str, shape))}]" for shape in shapes)
    raise ValueError(f"{name} must have shape {expected_shapes}, not {list(tensor.shape)}")


def check_count(name: str, count: int) -> None:
    """Checks that the kernels can index `count` items."""
    # A transformed program runs no kernels, and the comparison would restrict an exported one to a range of sizes.
    if not is_transformed() and not 0 <= count <= MAX_COUNT:
        raise ValueError(f"{name} must be between 0 and {MAX_COUNT:,}, not {count:,}")


def needs_device_assertion(tensor: Tensor) -> bool:
    """Whether reading the values of `tensor` would synchronize with a GPU, or break a compiled or traced graph."""
    return tensor.is_cuda or tensor.is_meta or torch.compiler.is_compiling() or is_traced()


def unwrap_vmap_batch(tensor: Tensor) -> Tensor:
    """Under `torch.func.vmap`, returns the entire batch, since the values of one sample cannot be read."""
    return tensor if torch.compiler.is_compiling() else torch.func.debug_unwrap(tensor)


def check_range(name: str, index: Tensor, count: int, *, wait: bool = False) -> None:
    """Checks that `0 <= index < count`. On CUDA this is a device-side assertion, unless `wait` is true."""
    if is_transformed() and (is_traced() or torch.compiler.is_compiling()):
        # The recorded program may later get an empty `index`, which `aminmax` rejects.
        is_in_range = unwrap_vmap_batch((index >= 0) & (index < count))
        assert_on_device(is_in_range.all(), f"{name} holds an index that is out of range")
        return
    if not needs_device_assertion(index) or wait:
        check_ranges({name: (index, count)})
    elif index.numel():
        low, high = torch.aminmax(unwrap_vmap_batch(index))
        assert_on_device((low >= 0) & (high < count), f"{name} holds an index that is out of range")


def check_ranges(bounds: dict[str, tuple[Tensor, int]]) -> None:
    """Checks that `0 <= index < count` for each `name: (index, count)`, with one synchronization for all of them."""
    bounds = {name: (index, count) for name, (index, count) in bounds.items() if index.numel()}
    if not bounds:
        return
    indices = [unwrap_vmap_batch(index) for index, _ in bounds.values()]
    extremes = torch.stack([extreme for index in indices for extreme in torch.aminmax(index)])
    for (name, (_, count)), (low, high) in zip(bounds.items(), extremes.view(-1, 2).tolist(), strict=True):
        if low < 0 or high >= count:
            raise IndexError(f"{name} holds {low if low < 0 else high}, which is outside the range [0, {count})")


def is_autocast_enabled(tensor: Tensor) -> bool:
    return not tensor.is_meta and torch.is_autocast_enabled(tensor.device.type)


def get_compatible_dtypes(main: Tensor) -> Sequence[torch.dtype]:
    """Returns the dtypes that an op's other arguments may have, given its `main` argument.

    Float64 mixes with nothing. Otherwise they are that of `main` and float32, or under autocast any but float64.
    """
    if main.dtype == torch.float64:
        return (torch.float64,)
    return FLOAT_DTYPES[:3] if is_autocast_enabled(main) else (main.dtype, torch.float32)


def check_argument(name: str, value: Any, is_valid: bool, expected: str) -> None:
    """Raises an `InputError` unless `is_valid`. `expected` describes the valid values of the argument `name`."""
    if not is_valid:
        raise InputError(f"{name} must be {expected}, not {value!r}")


def _is_number(value: Any, number_type: type) -> bool:
    return isinstance(value, number_type) and not isinstance(value, bool)


def as_count(name: str, value: Any, maximum: int = MAX_COUNT, minimum: int = 1) -> int:
    """Checks an integer of any type, and returns it as a built-in `int`, which JSON can serialize."""
    is_valid = _is_number(value, Integral) and minimum <= value <= maximum
    check_argument(name, value, is_valid, f"an integer from {minimum} to {maximum:,}")
    return int(value)


def as_seed(value: Any) -> int:
    check_argument("seed", value, _is_number(value, Integral) and 0 <= value < 2**63, "an integer from 0 to 2**63 - 1")
    return int(value)


def as_positive(name: str, value: Any) -> float:
    check_argument(name, value, _is_number(value, Real) and 0 < value <= 1_000_000, "above 0 and at most 1,000,000")
    return float(value)


def as_rate(name: str, value: Any) -> float:
    check_argument(name, value, _is_number(value, Real) and 0 <= value < 1, "at least 0 and below 1")
    return float(value)


def as_fraction(name: str, value: Any) -> float:
    check_argument(name, value, _is_number(value, Real) and 0 < value < 1, "above 0 and below 1")
    return float(value)


def as_weight(name: str, value: Any) -> float:
    check_argument(name, value, _is_number(value, Real) and 0 <= value <= 100, "from 0 to 100")
    return float(value)


def as_bool(name: str, value: Any) -> bool:
    check_argument(name, value, isinstance(value, bool), "true or false")
    return value


def as_choice(name: str, value: Any, choices: Collection[str]) -> str:
    check_argument(name, value, isinstance(value, str) and value.lower() in choices, f"one of {', '.join(choices)}")
    return value.lower()
