"""Checks the types, shapes and options of a call of `info_nce`."""

import math
from numbers import Real

from torch import Tensor

from kgfast._checks import (
    FLOAT_DTYPES,
    INDEX_DTYPES,
    check_count,
    check_tensor,
    get_compatible_dtypes,
    suppress_tracer_warnings,
)


@suppress_tracer_warnings
def check_tensors(
    query: Tensor, keys: Tensor, positive: Tensor, negatives: Tensor | None, bias: Tensor | None, exclude: Tensor | None
) -> None:
    check_tensor("query", query, FLOAT_DTYPES, ("B", "D"))
    row_count, width = query.shape
    device = query.device
    dtypes = get_compatible_dtypes(query)
    if width == 0:
        raise ValueError("query must have at least one column")
    check_tensor("keys", keys, dtypes, ("N", width), device=device)
    check_count("the number of keys", keys.shape[0])
    check_count("the width of query", width)
    check_tensor("positive", positive, INDEX_DTYPES, (row_count,), device=device)
    if negatives is not None:
        check_tensor("negatives", negatives, INDEX_DTYPES, (row_count, "K"), ("K",), device=device)
        check_count("the number of negatives and positives", negatives.numel() + row_count)
    if exclude is not None:
        check_tensor("exclude", exclude, INDEX_DTYPES, (row_count,), device=device)
    if bias is not None:
        check_tensor("bias", bias, dtypes, (keys.shape[0],), device=device)


def check_extra_entries(query: Tensor, extra_keys: Tensor | None, extra_logits: Tensor | None) -> None:
    if (extra_keys is None) != (extra_logits is None):
        raise ValueError("extra_keys and extra_logits must be passed together")
    if extra_keys is not None:
        check_tensor("extra_keys", extra_keys, INDEX_DTYPES, (query.shape[0], "M"), device=query.device)
        check_tensor("extra_logits", extra_logits, get_compatible_dtypes(query), extra_keys.shape, device=query.device)
        check_count("the width of extra_keys", extra_keys.shape[1])


def check_temperature(query: Tensor, temperature: float | Tensor) -> None:
    if isinstance(temperature, Tensor):
        device = query.device if temperature.dim() else None  # a scalar may be on any device
        check_tensor("temperature", temperature, get_compatible_dtypes(query), (), (query.shape[0],), device=device)
    elif not isinstance(temperature, float | int | Real):
        raise TypeError(f"temperature must be a number or a tensor, not {type(temperature).__name__}")
    elif not 0 < temperature < math.inf:
        raise ValueError(f"temperature must be positive and finite, not {temperature}")


def check_options(reduction: str, label_smoothing: float, decoupled: bool) -> None:
    if reduction not in ("mean", "sum", "none"):
        raise ValueError(f"reduction must be 'mean', 'sum' or 'none', not {reduction!r}")
    if not isinstance(label_smoothing, float | int | Real):
        raise TypeError(f"label_smoothing must be a number, not {type(label_smoothing).__name__}")
    if not 0 <= label_smoothing <= 1:
        raise ValueError(f"label_smoothing must be between 0 and 1, not {label_smoothing}")
    if decoupled and label_smoothing > 0:
        raise ValueError("label_smoothing must be 0 with decoupled=True, whose softmax excludes the positive")
