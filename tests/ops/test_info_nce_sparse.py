import pytest
import torch

from kgfast import _budgets, _native, info_nce
from support.comparison import Frozen, assert_matches_reference, assert_same_bits, compute_results, move_arguments
from support.op_inputs import NEGATIVE_LAYOUTS, add_extra_entries, make_loss_inputs

SPARSE_KERNELS = {"sparse_logits", "sparse_grads"}


def make_inputs(layout="shared", density=0.25, **sizes):
    arguments = make_loss_inputs(layout, **{"width": 131} | sizes)
    arguments["query"] *= torch.rand(arguments["query"].shape) < density
    return arguments | {"sparse_query": True}


@pytest.mark.parametrize(
    "sizes",
    [
        {"rows": 1, "count": 1},
        {"rows": 230, "keys": 200, "count": 150, "width": 420},  # several blocks in each dimension, and partial panels
        {"layout": "all", "rows": 5, "keys": 2200},  # more panels than slices
        {"density": 0},
        {"count": 0},
    ],
    ids=str,
)
def test_matches_reference(simd, sizes):
    assert_matches_reference(info_nce, add_extra_entries(make_inputs(**sizes)) | {"reduction": "none"}, simd.device)
    assert set(simd.launched_kernels) >= SPARSE_KERNELS


def test_several_tiles(simd, monkeypatch):
    monkeypatch.setattr(_budgets, "MAX_TILE_ELEMENTS", 1)
    assert_matches_reference(info_nce, make_inputs(rows=300), simd.device)
    assert simd.launched_kernels.count("sparse_grads") == 2


@pytest.mark.parametrize("frozen", ["query", "keys"])
def test_only_one_input_requires_grad(simd, frozen):
    arguments = make_inputs(has_options=False)
    assert_matches_reference(info_nce, arguments | {frozen: Frozen(arguments[frozen])}, simd.device)
    assert set(simd.launched_kernels) >= SPARSE_KERNELS


@pytest.mark.parametrize("layout", NEGATIVE_LAYOUTS)
@pytest.mark.parametrize("density", [0.25, 0.9])
def test_only_the_gradient_of_the_zeros_changes(native, layout, density):
    arguments = move_arguments(make_inputs(layout, density), native.device)
    actual, dense = (compute_results(info_nce, arguments | {"sparse_query": flag}) for flag in (True, False))
    torch.testing.assert_close(actual, dense | {"query": dense["query"] * (arguments["query"].cpu() != 0)})
    assert ("sparse_logits" in native.launched_kernels) == (
        native.device.type == "cpu" and layout != "rows" and density < 0.5
    )


def test_products_in_half_precision_stay_dense(simd, monkeypatch):
    monkeypatch.setattr(_native, "get_matmul_dtype", lambda tensor: tensor.dtype)
    info_nce(**make_inputs(dtype=torch.bfloat16))
    assert simd.launched_kernels == ["info_nce_tile"]


def test_same_bits_at_any_thread_count(simd, threads):
    arguments = make_inputs(rows=64, keys=1500, count=1400, width=1024, has_options=False)
    assert_same_bits(*(compute_results(info_nce, move_arguments(arguments, simd.device)) for _ in map(threads, (1, 5))))
    assert set(simd.launched_kernels) >= SPARSE_KERNELS
