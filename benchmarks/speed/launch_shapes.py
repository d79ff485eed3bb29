"""Tunes the CUDA launch configuration: compares kgfast with itself at smaller and larger thread groups.

If a "baseline" is faster, its thread group size is better than the default. On a CPU, all sizes run the same code.
"""

import dataclasses
from collections.abc import Iterator
from functools import partial

from torch import Tensor

from kgfast import _native
from speed.graphs import Edges
from speed.harness import KGFAST, Case, Implementation
from speed.ops import neighbor_aggregate, neighbor_attention, segment_softmax
from speed.shapes import Shape

BASE_SHAPE = Shape()
SWEPT_FIELDS = Shape._fields
# The default thread group size is multiplied by 2 ** shift.
_SHIFTS = {KGFAST: 0} | {f"thread group size times {2**shift}": shift for shift in (-2, -1, 1, 2)}


def _run_with_shift(implementation: Implementation, shift: int) -> Tensor:
    _native.group_size_shift = shift  # not restored here, because the backward pass must use it too
    return implementation()


def build_cases(shape: Shape, edges: Edges, include_slow: bool) -> Iterator[Case]:
    for module in (segment_softmax, neighbor_aggregate, neighbor_attention):
        case = next(module.build_cases(shape, edges, include_slow=False))
        implementations = {
            name: partial(_run_with_shift, case.implementations[KGFAST], shift) for name, shift in _SHIFTS.items()
        }
        yield dataclasses.replace(case, name=f"launch shapes of {case.name}", implementations=implementations)
        _native.group_size_shift = 0
