from unittest import mock

import pytest
import torch

import kgfast
from kgfast import _native
from kgfast._batches import (
    IndexGroups,
    RowStep,
    compact_ids,
    group_by_id,
    sample_lists,
    sample_padded_lists,
    sort_by_key,
    update_rows,
)

pytestmark = pytest.mark.kernels


def run_on_both_backends(function_name, compute):
    """Returns the native result of `compute`, after asserting that it ran natively and equals the reference's."""
    outputs = {}
    function = getattr(_native._C, function_name)
    for backend in ("reference", "native"):
        torch.manual_seed(1)
        with kgfast.use_backend(backend), mock.patch.object(_native._C, function_name, wraps=function) as spy:
            outputs[backend] = tuple(compute())
        assert spy.called == (backend == "native")
    torch.testing.assert_close(outputs["reference"], outputs["native"])
    return outputs["native"]


@pytest.mark.parametrize("count", [0, 1, 300])
@pytest.mark.parametrize("max_samples", [1, 4, 50])
def test_a_sample_takes_distinct_items_of_the_selected_lists(count, max_samples):
    length = torch.randint(12, (40,))
    ptr = torch.cat([torch.zeros(1), length.cumsum(0)]).int()
    list_ids = torch.randint(40, (count,))
    row, item = run_on_both_backends("sample_lists", lambda: sample_lists(ptr, list_ids, max_samples))
    assert row.bincount(minlength=count).equal(length[list_ids].clamp(max=max_samples))
    assert ((ptr[list_ids[row]] <= item) & (item < ptr[list_ids[row] + 1])).all()
    assert len((row * 1000 + item).unique()) == len(row)
    torch.manual_seed(1)
    padded = sample_padded_lists(ptr, list_ids, max_samples)
    assert padded[padded >= 0].equal(item) and (padded >= 0).nonzero()[:, 0].equal(row)


@pytest.mark.parametrize(("count", "bound"), [(0, 1), (1, 1), (500, 40), (500, 2**62)])
def test_renumbering_keeps_the_order_of_first_occurrence(count, bound):
    index = torch.randint(-bound, bound, (count,))
    unique_ids, inverse_index = run_on_both_backends("compact_ids", lambda: compact_ids(index))
    assert unique_ids.tolist() == [*dict.fromkeys(index.tolist())] and unique_ids[inverse_index].equal(index)


@pytest.mark.parametrize(("count", "group_count"), [(0, 0), (0, 3), (200, 1), (200, 300)])
def test_ordering_is_stable(count, group_count):
    key = torch.randint(max(group_count, 1), (count,))
    ptr, order = run_on_both_backends("sort_by_key", lambda: sort_by_key(key, group_count))
    assert order.tolist() == sorted(range(count), key=key.tolist().__getitem__)
    assert ptr.diff().tolist() == key.bincount(minlength=group_count).tolist()


@pytest.mark.parametrize("width", [1, 8, 21])
def test_an_update_is_rmsprop_on_the_indexed_rows_only(width):
    initial = torch.randn(6000, width)
    index = torch.randint(1, 5000, (4000,))
    gradient = torch.randn(len(index), width) * (index != index[0])[:, None]

    def run_two_steps():
        table = initial.clone()
        moments = torch.zeros(len(initial), 2)
        for scale in (1, 2):
            update_rows(table, moments, *group_by_id(index), scale * gradient, RowStep(0.1, 0.9, 0.5))
        return table, moments

    total = torch.zeros_like(initial).index_add_(0, index, gradient)
    rms = total.square().mean(1, keepdim=True).sqrt()
    after_one_step = 0.9 * initial - 0.1 * total / (rms + 1e-8)
    after_two_steps = 0.9 * after_one_step - 0.1 * 2 * total / (rms * ((0.5 + 4) / 1.5) ** 0.5 + 1e-8)
    torch.testing.assert_close(
        run_on_both_backends("update_rows", run_two_steps)[0], torch.where(rms > 0, after_two_steps, initial)
    )


def test_native_code_rejects_an_index_out_of_range():
    ptr = torch.tensor([0, 1], dtype=torch.int32)
    table = torch.zeros(2, 2)
    step = RowStep(1, 1, 0)
    for bad_index in (torch.tensor([-1]), torch.tensor([2])):
        for name, (function, *arguments) in {
            "list_ids": (sample_lists, ptr, bad_index, 1),
            "key": (sort_by_key, bad_index, 2),
            "rows": (update_rows, table, table.clone(), bad_index, IndexGroups(ptr, ptr[:1]), table[:1], step),
            "order": (
                update_rows,
                table,
                table.clone(),
                0 * bad_index,
                IndexGroups(ptr, bad_index.int()),
                table[:1],
                step,
            ),
        }.items():
            with pytest.raises(IndexError, match=name):
                function(*arguments)
