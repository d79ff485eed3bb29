"""The inputs that all parts of `info_nce` take, and the assembly of their gradients."""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

from torch import Tensor

from kgfast._checks import check_range
from kgfast._library import define_raw_op
from kgfast.ops.gather import WeightedScatter

_INDEX_FIELDS = ("positive", "negatives", "exclude", "extra_keys")


class LossInputs(NamedTuple):
    """The tensors of a call, with a temperature for each row. Raw ops take them as a list."""

    query: Tensor
    keys: Tensor
    temperature: Tensor
    bias: Tensor | None
    extra_logits: Tensor | None
    positive: Tensor
    negatives: Tensor | None
    exclude: Tensor | None
    extra_keys: Tensor | None

    @property
    def extra_shape(self) -> Sequence[int]:
        """`[B, M]`, where M is 0 if there are no extra entries."""
        return (self.query.shape[0], 0) if self.extra_keys is None else self.extra_keys.shape

    def check_key_indices(self) -> None:
        for name in _INDEX_FIELDS:
            index = getattr(self, name)
            if index is not None:
                check_range(name, index, self.keys.shape[0])

    def get_row_fields(self, decoupled: bool, rows: slice = slice(None)) -> dict[str, Any]:
        """Returns the input fields of ContrastRows and ExtraEntries in csrc/core/info_nce.h, for `rows`."""
        fields: dict[str, Any] = {
            "positive": self.positive[rows],
            "exclude": (self.positive if self.exclude is None else self.exclude)[rows],
            "temperature": self.temperature[rows],
            "decoupled": decoupled,
        }
        if self.extra_keys is not None and self.extra_logits is not None:
            fields["extra_keys"] = self.extra_keys[rows]
            fields["extra_logits"] = self.extra_logits[rows]
            fields["extras_per_row"] = self.extra_keys.shape[1]
        return fields


class NeedsGrad(NamedTuple):
    """Which of the floating-point fields of `LossInputs` need a gradient."""

    query: bool
    keys: bool
    temperature: bool
    bias: bool
    extra_logits: bool


def assemble_input_grads(
    needs_grad: NeedsGrad, query: Tensor, temperature: Tensor, grads: Sequence[Any]
) -> list[Tensor | None]:
    """Returns a gradient or None for each field of `LossInputs`.

    `grads` holds those of query, keys, bias and extra_logits. The temperature's is derived from the query's.
    """
    grad_query, grad_keys, grad_bias, grad_extra = grads
    # The loss depends on a row's temperature only through `query / temperature`.
    grad_temperature = -(query * grad_query).sum(1) / temperature if needs_grad.temperature else None
    float_grads = (grad_query, grad_keys, grad_temperature, grad_bias, grad_extra)
    needed_grads = [grad if is_needed else None for grad, is_needed in zip(float_grads, needs_grad, strict=True)]
    return needed_grads + [None] * len(_INDEX_FIELDS)


def backpropagate_rows(
    needs_grad: NeedsGrad,
    grad: Tensor,
    saved: Sequence[Tensor],
    scatter_to_keys: Callable[[list[Tensor]], list[Tensor]],
) -> list[Tensor | None]:
    """Returns the result of `assemble_input_grads` for a `[B]` output whose forward pass computed per-row gradients.

    Args:
        needs_grad: The gradients to compute.
        grad: `[B]`, the gradient of the output.
        saved: The query, the temperature, and the gradients of query and extra_logits for a `grad` of ones.
        scatter_to_keys: Maps each `[B, D]` table to `[N, D]`. Row c of the result is the sum over b of `table[b]`
            times the derivative of output b by logit_bc.
    """
    query, temperature, unit_grad_query, unit_grad_extra = saved
    # The derivative of logit_bc is `query_b / temperature_b` by key c, and 1 by its bias.
    row_tables = []
    if needs_grad.keys:
        row_tables.append(query * (grad / temperature)[:, None])
    if needs_grad.bias:
        row_tables.append(grad[:, None])
    key_tables = scatter_to_keys(row_tables) if row_tables else []
    grads = (
        unit_grad_query * grad[:, None] if needs_grad.query or needs_grad.temperature else None,
        key_tables[0] if needs_grad.keys else None,
        key_tables[-1][:, 0] if needs_grad.bias else None,
        unit_grad_extra * grad[:, None] if needs_grad.extra_logits else None,
    )
    return assemble_input_grads(needs_grad, query, temperature, grads)


@define_raw_op(
    "scatter_rows(Tensor[] tables, Tensor index, Tensor weights, SymInt row_count) -> Tensor[]",
    lambda tables, index, weights, row_count: [table.new_empty((row_count, table.shape[1])) for table in tables],
)
def scatter_rows(tables: list[Tensor], index: Tensor, weights: Tensor, row_count: int) -> list[Tensor]:
    """Applies `WeightedScatter` to each of `tables`."""
    scatter = WeightedScatter(index, row_count)
    return [scatter(table, weights) for table in tables]
