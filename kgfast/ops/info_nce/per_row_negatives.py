"""The loss for `[B, K]` negatives. One kernel reads each key once, for the loss and the gradient together."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from kgfast import _native
from kgfast._library import define_raw_op
from kgfast.ops.dispatch import restrict_to_first_order
from kgfast.ops.info_nce.inputs import LossInputs, backpropagate_rows, scatter_rows


class PerRowNegativesLoss(torch.autograd.Function):
    """Takes the fields of `LossInputs`, a `NeedsGrad` and `decoupled`. Returns the `[B]` losses."""

    @staticmethod
    def forward(ctx: Any, *arguments: Any) -> Tensor:
        *tensors, needs_grad, decoupled = arguments
        inputs = LossInputs(*tensors)
        loss, grad_logits, *unit_grads = _compute_loss(tensors, decoupled, needs_grad.query or needs_grad.temperature)
        ctx.save_for_backward(
            inputs.positive, inputs.negatives, grad_logits, inputs.query, inputs.temperature, *unit_grads
        )
        ctx.needs_grad = needs_grad
        ctx.key_count = inputs.keys.shape[0]
        return loss

    @staticmethod
    @restrict_to_first_order
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        positive, negatives, grad_logits, *saved = ctx.saved_tensors

        def scatter_to_keys(tables: list[Tensor]) -> list[Tensor]:
            return scatter_rows(tables, torch.cat([negatives, positive[:, None]], 1), grad_logits, ctx.key_count)

        return *backpropagate_rows(ctx.needs_grad, grad, saved, scatter_to_keys), None, None


def _get_output_shapes(inputs: LossInputs, needs_query: bool) -> list[Sequence[int]]:
    assert inputs.negatives is not None
    row_count, negative_count = inputs.negatives.shape
    grad_query_shape = inputs.query.shape if needs_query else (0,)
    return [(row_count,), (row_count, negative_count + 1), grad_query_shape, inputs.extra_shape]


def _allocate_fake_outputs(tensors: list[Any], decoupled: bool, needs_query: bool) -> list[Tensor]:
    inputs = LossInputs(*tensors)
    return [inputs.query.new_empty(shape) for shape in _get_output_shapes(inputs, needs_query)]


@define_raw_op("info_nce_rows(Tensor?[] tensors, bool decoupled, bool needs_query) -> Tensor[]", _allocate_fake_outputs)
def _compute_loss(tensors: list[Any], decoupled: bool, needs_query: bool) -> list[Tensor]:
    """Returns each row's loss, and its gradients for the logits, the query (if `needs_query`) and the extra logits.

    The gradient of the logits is `[B, K + 1]`, with the positive last.
    """
    inputs = LossInputs(*tensors)
    inputs.check_key_indices()
    shapes = _get_output_shapes(inputs, needs_query)
    loss, grad_logits, grad_query, grad_extra = [_native.allocate_tensor(shape, inputs.query) for shape in shapes]
    outputs = {
        "loss": loss,
        "grad_logits": grad_logits,
        "grad_query": grad_query if needs_query else None,
        "grad_extra": grad_extra,
    }
    _native.launch_kernel(
        "info_nce_rows",
        inputs.query.device,
        outputs,
        query=inputs.query,
        keys=inputs.keys,
        key_count=len(inputs.keys),
        width=inputs.query.shape[1],
        bias=inputs.bias,
        negatives=inputs.negatives,
        negatives_per_row=grad_logits.shape[1] - 1,
        **inputs.get_row_fields(decoupled),
    )
    return [loss, grad_logits, grad_query, grad_extra]
