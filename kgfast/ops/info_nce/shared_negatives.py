"""The loss for `[K]` negatives that all rows share, or for all keys.

The logits are a matrix product, computed for a tile of rows at a time. A tile holds the entire softmax of its rows, so
their gradients are computed from it in the forward pass. That takes three products, as in eager torch, where
recomputing the logits in the backward pass would take four.
"""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch.nn.functional import pad

from kgfast import _native
from kgfast._library import define_raw_op
from kgfast.ops.dispatch import restrict_to_first_order
from kgfast.ops.gather import WeightedScatter
from kgfast.ops.info_nce.inputs import LossInputs, NeedsGrad, assemble_input_grads, scatter_rows
from kgfast.ops.info_nce.tile_products import add_product, create_tile_products

_SLICES_PER_THREAD = 4  # enough to balance the load among the threads


class SharedNegativesLoss(torch.autograd.Function):
    """Takes the fields of `LossInputs`, a `NeedsGrad`, `[decoupled, sparse_query]` and `is_summed`.

    Returns the `[B]` losses, or their sum if `is_summed`. The keys' gradient depends on each row's upstream gradient,
    which is known up to a factor only for the sum. Otherwise, the backward pass has to compute the tiles again.
    """

    @staticmethod
    def forward(ctx: Any, *arguments: Any) -> Tensor:
        *tensors, needs_grad, options, is_summed = arguments
        inputs = LossInputs(*tensors)
        row_weight = inputs.temperature.new_ones(inputs.query.shape[0])
        grad_mask = _get_grad_mask(needs_grad) if is_summed else [False] * 4
        loss, *grads = _compute_loss(tensors, options, row_weight, grad_mask)
        # The key of each row in the gradients of keys and bias, unless they have a row for every key.
        used_keys = None if inputs.negatives is None else torch.cat([inputs.negatives, inputs.positive])[:, None]
        ctx.save_for_backward(inputs.query, inputs.temperature, used_keys, *(grads if is_summed else tensors))
        ctx.needs_grad = needs_grad
        ctx.options = options
        ctx.is_summed = is_summed
        ctx.key_count = inputs.keys.shape[0]
        return loss.sum() if is_summed else loss

    @staticmethod
    @restrict_to_first_order
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        query, temperature, used_keys, *saved = ctx.saved_tensors
        needs_grad = ctx.needs_grad
        if ctx.is_summed:
            grad_query, grad_keys, grad_bias, grad_extra = saved
            scale = grad
        else:
            grad_mask = _get_grad_mask(needs_grad)
            _, grad_query, grad_keys, grad_bias, grad_extra = _compute_loss(saved, ctx.options, grad, grad_mask)
            scale = grad.new_ones(())

        key_tables = []
        if needs_grad.keys:
            key_tables.append(grad_keys)
        if needs_grad.bias:
            key_tables.append(grad_bias)
        if used_keys is not None and key_tables:
            # Only this step allocates a row for every key, and there may be far more keys than negatives.
            key_tables = scatter_rows(key_tables, used_keys, scale.expand(used_keys.shape), ctx.key_count)
        elif ctx.is_summed:
            key_tables = [table * scale for table in key_tables]
        grads = (
            grad_query * scale,
            key_tables[0] if needs_grad.keys else None,
            key_tables[-1][:, 0] if needs_grad.bias else None,
            grad_extra * scale,
        )
        return *assemble_input_grads(needs_grad, query, temperature, grads), None, None, None


def _get_grad_mask(needs_grad: NeedsGrad) -> list[bool]:
    """Returns whether to compute the gradients of query, keys, bias and extra_logits."""
    return [needs_grad.query or needs_grad.temperature, needs_grad.keys, needs_grad.bias, needs_grad.extra_logits]


def _count_used_keys(inputs: LossInputs) -> int:
    """Returns the number of rows in the gradients of keys and bias from `_compute_loss`."""
    return inputs.keys.shape[0] if inputs.negatives is None else inputs.negatives.shape[0] + inputs.positive.shape[0]


def _allocate_fake_outputs(
    tensors: list[Any], options: list[bool], row_weight: Tensor, grad_mask: list[bool]
) -> list[Tensor]:
    inputs = LossInputs(*tensors)
    used_key_count = _count_used_keys(inputs)
    grad_shapes = (inputs.query.shape, (used_key_count, inputs.keys.shape[1]), (used_key_count, 1), inputs.extra_shape)
    shapes = [shape if is_needed else (0,) for shape, is_needed in zip(grad_shapes, grad_mask, strict=True)]
    return [inputs.query.new_empty(shape, dtype=torch.float32) for shape in (row_weight.shape, *shapes)]


@define_raw_op(
    "info_nce_shared(Tensor?[] tensors, bool[] options, Tensor row_weight, bool[] grad_mask) -> Tensor[]",
    _allocate_fake_outputs,
)
def _compute_loss(tensors: list[Any], options: list[bool], row_weight: Tensor, grad_mask: list[bool]) -> list[Tensor]:
    """Returns each row's loss, then the gradients of `(loss * row_weight).sum()` that `grad_mask` selects.

    They are for query, keys, bias and extra_logits, and empty if not selected. With `[K]` negatives, those for keys and
    bias have `K + B` rows: one for each negative, and then one for each positive.
    """
    inputs = LossInputs(*tensors)
    inputs.check_key_indices()
    query, keys, temperature, bias, _, positive, negatives, _, _ = inputs
    decoupled, sparse_query = options
    needs_query, needs_keys, needs_bias, needs_extra = grad_mask
    row_count, width = query.shape
    has_extra_entries = inputs.extra_shape[1] > 0

    # A tile has a column for each negative. The positives' logits are computed separately, in float32.
    negative_keys = keys if negatives is None else keys.index_select(0, negatives)
    negative_count = len(negative_keys)
    column_fields = _get_column_fields(keys, negatives, bias, has_extra_entries)
    products = create_tile_products(query, negative_keys, sparse_query)
    query = products.query
    positive_keys = keys.index_select(0, positive).float()
    positive_logit = (query * positive_keys).sum(1) / temperature + (0 if bias is None else bias[positive])

    loss = query.new_empty(row_count)
    tile_scale = query.new_empty(row_count)
    grad_positive_logit = query.new_empty(row_count)
    used_key_count = _count_used_keys(inputs)
    grad_query = query.new_empty(query.shape if needs_query else (0,))
    grad_keys = _native.allocate_tensor((used_key_count, width) if needs_keys else (0,), query).zero_()
    grad_bias = query.new_zeros((used_key_count, 1) if needs_bias else (0,))
    grad_extra = _native.allocate_tensor(inputs.extra_shape, query)

    # The loss, and the negatives' terms of the gradients.
    rows_per_tile = products.get_rows_per_tile()
    padded_column_count = len(column_fields["column_key"])
    tile_buffer = _native.allocate_tensor((min(rows_per_tile, row_count), padded_column_count), query, products.dtype)
    tile_buffer[:, negative_count:] = 0
    scratch_fields = _allocate_scratch(tile_buffer) if has_extra_entries else {}
    with torch.autocast(query.device.type, enabled=False):
        for start in range(0, row_count, rows_per_tile):
            rows = slice(start, start + rows_per_tile)
            tile = tile_buffer[: row_count - start]
            products.fill_tile(tile, rows)
            # The kernel overwrites the dot products, so that `tile * tile_scale` is the gradient of the logits.
            _native.launch_kernel(
                "info_nce_tile",
                query.device,
                {
                    "tile": tile,
                    "loss": loss[rows],
                    "tile_scale": tile_scale[rows],
                    "grad_positive": grad_positive_logit[rows],
                    "grad_extra": grad_extra[rows],
                },
                positive_logit=positive_logit[rows],
                **column_fields,
                **scratch_fields,
                **inputs.get_row_fields(decoupled, rows),
            )
            logit_scale = (tile_scale[rows] * row_weight[rows])[:, None]
            products.backpropagate_tile(
                tile,
                rows,
                logit_scale / temperature[rows, None],
                grad_query[rows] if needs_query else None,
                grad_keys[:negative_count] if needs_keys else None,
            )
            if needs_bias:
                add_product(grad_bias[:negative_count], tile[:, :negative_count].T, logit_scale)

    # The positives' terms of the gradients.
    grad_positive_bias = (grad_positive_logit * row_weight)[:, None]
    grad_positive_dot = grad_positive_bias / temperature[:, None]
    if needs_query:
        grad_query.addcmul_(positive_keys, grad_positive_dot)
    if needs_keys or needs_bias:
        add_positive_rows = _create_positive_accumulator(negatives, positive, len(keys))
        if needs_keys:
            add_positive_rows(grad_keys, query * grad_positive_dot)
        if needs_bias:
            add_positive_rows(grad_bias, grad_positive_bias)
    grad_extra = grad_extra.mul_(row_weight[:, None]) if needs_extra else query.new_empty(0)
    return [loss, grad_query, grad_keys, grad_bias, grad_extra]


def _get_column_fields(
    keys: Tensor, negatives: Tensor | None, bias: Tensor | None, has_extra_entries: bool
) -> dict[str, Any]:
    """Returns the fields of InfoNceTileArgs in csrc/core/info_nce.h that describe a tile's columns.

    Extra entries need `key_column`, the inverse of `column_key`. So with them, a negative that occurs n times keeps
    only its first column, and log(n) is added to the bias of that column.
    """
    column_key = torch.arange(len(keys), device=keys.device) if negatives is None else negatives
    column_count = len(column_key)
    column_bias = keys.new_zeros(column_count, dtype=torch.float32) if bias is None else bias[column_key]
    key_column = column_key if has_extra_entries else None
    if has_extra_entries and negatives is not None:
        # Both scatters reduce integers, so they are deterministic. A key that is not a negative has column -1.
        column = torch.arange(column_count, device=keys.device)
        key_column = column.new_full((len(keys),), -1).scatter_reduce_(0, negatives, column, "amin", include_self=False)
        multiplicity = torch.zeros_like(column).scatter_add_(0, key_column[negatives], torch.ones_like(column))
        column_key = negatives.masked_fill(multiplicity == 0, -1)
        column_bias = column_bias + multiplicity.float().log()
    padding = -column_count % _native.TILE_ALIGNMENT
    return {
        "column_key": pad(column_key.int(), (0, padding), value=-1),
        "column_bias": pad(column_bias, (0, padding)),
        "key_column": None if key_column is None else key_column.int(),
        "key_count": len(keys),
    }


def _allocate_scratch(tile: Tensor) -> dict[str, Any]:
    """Returns the scratch fields: a float32 row for each of the slices into which the CPU kernel divides `tile`."""
    row_count = min(len(tile), _SLICES_PER_THREAD * torch.get_num_threads()) if tile.is_cpu else 0
    return {
        "scratch": _native.allocate_tensor((row_count, tile.shape[1]), tile, torch.float32),
        "scratch_rows": row_count,
    }


def _create_positive_accumulator(
    negatives: Tensor | None, positive: Tensor, key_count: int
) -> Callable[[Tensor, Tensor], object]:
    """Returns a function `(grad, positive_rows)` that adds the positives' `[B, D]` terms to `grad` in place.

    They go after the rows of the `negatives`, or without those into the row of each `positive`.
    """
    if negatives is not None:
        return lambda grad, positive_rows: grad[len(negatives) :].copy_(positive_rows)
    if positive.is_cpu:  # on CUDA, `index_add_` is not deterministic
        return lambda grad, positive_rows: grad.index_add_(0, positive, positive_rows)
    scatter = WeightedScatter(positive[:, None], key_count)
    weights = positive.new_ones(len(positive), 1, dtype=torch.float32)
    return lambda grad, positive_rows: grad.add_(scatter(positive_rows, weights))
