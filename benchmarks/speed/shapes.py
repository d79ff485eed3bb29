"""The sizes and settings at which a case is measured."""

from collections.abc import Iterable, Mapping, Sequence
from itertools import product
from typing import Any, NamedTuple

import torch


class Shape(NamedTuple):
    graph: str = "dbp15k"
    width: int = 128  # the channels of all heads together
    heads: int = 1
    dtype: str = "float32"
    threads: int = torch.get_num_threads()

    @property
    def torch_dtype(self) -> torch.dtype:
        return getattr(torch, self.dtype)

    @property
    def head_width(self) -> int:
        return self.width // self.heads


_SWEEP_OVERRIDES: list[dict[str, Any]] = [
    *({"width": width} for width in (32, 128, 512, 1024)),
    *({"heads": heads} for heads in (4, 8)),
    {"dtype": "bfloat16"},
    {"threads": 1},
    *({"graph": graph} for graph in ("fb15k-237", "wn18rr", "uniform-1m", "power-law-1m")),
    # At the base width, PyG's `[edges, width]` tensors would take 15 GB on these graphs.
    *({"graph": graph, "width": 32} for graph in ("uniform-10m", "power-law-10m")),
]


def _apply_overrides(base: Shape, overrides: Iterable[Mapping[str, Any]], fields: Sequence[str]) -> list[Shape]:
    """Returns the distinct shapes that `overrides` make of `base`. Keys that are not in `fields` are ignored."""
    shapes = [
        base._replace(**{field: override[field] for field in fields if field in override}) for override in overrides
    ]
    return list(dict.fromkeys(shapes))


def build_sweep(base: Shape, fields: Sequence[str]) -> list[Shape]:
    """Returns `base`, and then the shapes that vary `fields` one at a time."""
    return _apply_overrides(base, [{}, *_SWEEP_OVERRIDES], fields)


def build_grid(base: Shape, fields: Sequence[str], values_by_field: Mapping[str, Iterable[Any]]) -> list[Shape]:
    """Returns `base` with every combination of `values_by_field`, restricted to `fields`."""
    overrides = [dict(zip(values_by_field, values, strict=True)) for values in product(*values_by_field.values())]
    return _apply_overrides(base, overrides, fields)
