"""Several linear maps of one `[N, C]` input, with a backward pass that allocates only one gradient for that input."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor, nn

from kgfast._checks import is_autocast_enabled
from kgfast._torch_compat import has_hooks, is_transformed

_BLOCK_COUNT = 32
_MIN_BLOCKED_ROWS = 1024


def is_unmodified(module: nn.Module, cls: type) -> bool:
    """Returns whether calling `module` runs only `cls.forward`, so that its parameters may be used directly."""
    return type(module) is cls and "forward" not in module.__dict__ and not has_hooks(module)


def can_fuse_input_gradient(x: Tensor) -> bool:
    """Returns whether `x` needs a gradient, and `apply_linear_maps` can accumulate it in one buffer."""
    if torch.compiler.is_compiling() or is_transformed() or is_autocast_enabled(x):
        return False
    return x.layout == torch.strided and x.requires_grad and torch.is_grad_enabled()


def apply_linear_maps(x: Tensor, *maps: tuple[Tensor | None, Tensor | None]) -> tuple[Tensor, ...]:
    """Returns `linear(x, weight, bias)` for each `(weight, bias)` in `maps`.

    Autograd would allocate a gradient of `x` for each map and then add them. Here they accumulate in one buffer.

    The first weight may be None, which passes `x` through. That output's gradient then becomes the buffer and is
    modified in place, so the output must not reach a user, whose hook could retain the gradient.
    """
    parameters = [tensor for weight_and_bias in maps for tensor in weight_and_bias]
    return _LinearMaps.apply(x, *parameters) if can_fuse_input_gradient(x) else _compute_outputs(x, parameters)


def _compute_outputs(x: Tensor, parameters: Sequence[Tensor | None]) -> tuple[Tensor, ...]:
    """Applies each map. `parameters` alternates weights and biases."""
    maps = zip(parameters[::2], parameters[1::2], strict=True)
    return tuple(x if weight is None else nn.functional.linear(x, weight, bias) for weight, bias in maps)


def _compute_weight_gradient(grad_output: Tensor, x: Tensor) -> Tensor:
    """Returns `grad_output.T @ x`.

    On a CPU, a result with few rows would leave threads idle. It is then a batched product over blocks of rows of `x`.
    """
    if grad_output.shape[1] > _BLOCK_COUNT or not grad_output.is_cpu or len(x) < _MIN_BLOCKED_ROWS:
        return grad_output.T @ x
    block_size = len(x) // _BLOCK_COUNT
    blocked_rows = block_size * _BLOCK_COUNT
    grad_blocks = grad_output[:blocked_rows].reshape(_BLOCK_COUNT, block_size, grad_output.shape[1])
    x_blocks = x[:blocked_rows].reshape(_BLOCK_COUNT, block_size, x.shape[1])
    return (grad_blocks.mT @ x_blocks).sum(0) + grad_output[blocked_rows:].T @ x[blocked_rows:]


class _LinearMaps(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor, *parameters: Tensor | None) -> tuple[Tensor, ...]:
        ctx.save_for_backward(x, *parameters[::2])
        return _compute_outputs(x, parameters)

    @staticmethod
    def backward(ctx: Any, *grad_outputs: Tensor) -> tuple[Tensor | None, ...]:
        x, *weights = ctx.saved_tensors
        add_product = torch.addmm if is_transformed() or torch.is_grad_enabled() else Tensor.addmm_
        grad_x = grad_outputs[0] if weights[0] is None else grad_outputs[0] @ weights[0]
        for grad_output, weight in zip(grad_outputs[1:], weights[1:], strict=True):
            grad_x = add_product(grad_x, grad_output, weight)

        grad_parameters: list[Tensor | None] = []
        needs_grads = zip(ctx.needs_input_grad[1::2], ctx.needs_input_grad[2::2], strict=True)
        for grad_output, (weight_needs_grad, bias_needs_grad) in zip(grad_outputs, needs_grads, strict=True):
            grad_parameters.append(_compute_weight_gradient(grad_output, x) if weight_needs_grad else None)
            grad_parameters.append(grad_output.sum(0) if bias_needs_grad else None)
        return grad_x, *grad_parameters
