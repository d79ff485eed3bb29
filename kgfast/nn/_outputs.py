"""Turns a kernel's `[N, H, C]` result into a layer's output, without a copy where that is safe."""

import torch
from torch import Tensor

from kgfast._torch_compat import is_selective_checkpointing, is_transformed, reshape_as_base_tensor


def merge_heads(out: Tensor, *addends: Tensor | None) -> Tensor:
    """Returns `out.flatten(1)` plus each of the `addends` that is not None, as a base tensor rather than a view.

    An in-place op on a view drops the view's gradient hooks, and a view supports neither `detach_` nor, if it was made
    under `no_grad`, an in-place op with gradients.

    The result may reuse the memory of `out` with a version counter of its own. So the caller must hold the only
    reference to `out`, and no backward pass may have saved it.
    """
    # Selective checkpointing may cache `out`. Compilers and exporters plan the memory themselves.
    can_reuse_memory = type(out) is Tensor and not (
        torch.compiler.is_compiling() or is_transformed() or is_selective_checkpointing()
    )
    if can_reuse_memory:
        row_count, head_count, channel_count = out.shape
        out = reshape_as_base_tensor(out.contiguous(), (row_count, head_count * channel_count))
    else:
        out = out.flatten(1).clone()
    for addend in addends:
        if addend is not None:
            out = out.add_(addend) if can_reuse_memory and addend.dtype == out.dtype else out + addend
    return out
