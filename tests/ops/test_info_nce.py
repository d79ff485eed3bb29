import pytest
import torch

import kgfast
from kgfast import _budgets, _native, info_nce
from support.comparison import DTYPES, Frozen, assert_matches_reference, format_test_id, move_arguments
from support.op_inputs import NEGATIVE_LAYOUTS, add_extra_entries, get_loss_kernel_names, make_loss_inputs
from support.pairwise import parametrize_pairwise

each_layout = pytest.mark.parametrize("layout", NEGATIVE_LAYOUTS)


def get_tolerance(layout, dtype):
    """Shared negatives may go through a matrix product in the inputs' precision, as they do in eager torch."""
    return 2e-5 if layout == "rows" or dtype == torch.float32 else 3 * torch.finfo(dtype).eps


@pytest.mark.parametrize("dtype", DTYPES, ids=format_test_id)
@pytest.mark.parametrize(
    ("layout", "width", "decoupled"),
    [
        *[("rows", 1, False), ("rows", 37, True), ("rows", 64, False), ("rows", 1000, True)],
        # Here the width affects only torch's matrix product.
        *[("shared", 37, False), ("shared", 1000, True), ("all", 1, False), ("all", 64, True)],
    ],
)
def test_matches_reference(kernels, layout, width, decoupled, dtype):
    arguments = make_loss_inputs(layout, width=width, dtype=dtype) | {"decoupled": decoupled, "reduction": "none"}
    actual = assert_matches_reference(info_nce, arguments, kernels.device, get_tolerance(layout, dtype))
    assert (actual["out"].dtype, actual["keys"].dtype) == (torch.float32, dtype)
    assert set(kernels.launched_kernels) == get_loss_kernel_names(layout, kernels.device)


@parametrize_pairwise(layout=NEGATIVE_LAYOUTS, temperature=[0.1, 2, torch.tensor(0.3)], reduction=["mean", "sum"])
def test_reductions_and_temperatures(native, layout, temperature, reduction):
    arguments = make_loss_inputs(layout, has_options=False) | {"temperature": temperature, "reduction": reduction}
    assert assert_matches_reference(info_nce, arguments, native.device)["out"].shape == ()


@pytest.mark.parametrize("trained", ["query", "keys", "temperature", "bias"])
@pytest.mark.parametrize("layout", ["rows", "shared"])
def test_only_one_input_requires_grad(kernels, layout, trained):
    arguments = make_loss_inputs(layout)
    for name in {"query", "keys", "temperature", "bias"} - {trained}:
        arguments[name] = Frozen(arguments[name])
    assert set(assert_matches_reference(info_nce, arguments, kernels.device)) == {"out", trained}


@pytest.mark.parametrize("dtype", DTYPES, ids=format_test_id)
@pytest.mark.parametrize("layout", ["rows", "shared"])
def test_thousands_of_negatives(kernels, layout, dtype):
    arguments = make_loss_inputs(layout, rows=3, keys=5003, count=2500, width=8, dtype=dtype)
    assert_matches_reference(info_nce, arguments, kernels.device, get_tolerance(layout, dtype))


@pytest.mark.parametrize(("layout", "is_bfloat16"), [("shared", True), ("all", False)])
def test_several_tiles(kernels, monkeypatch, layout, is_bfloat16):
    dtype = torch.bfloat16 if is_bfloat16 else torch.float32
    monkeypatch.setattr(_budgets, "MAX_TILE_ELEMENTS", 1)  # the smallest tile has 16 rows
    monkeypatch.setattr(_native, "get_matmul_dtype", lambda _: dtype)  # as on a processor with bfloat16 instructions
    arguments = make_loss_inputs(layout, rows=41, dtype=dtype) | {"reduction": "sum"}
    assert_matches_reference(info_nce, arguments, kernels.device, get_tolerance(layout, dtype))
    assert kernels.launched_kernels.count("info_nce_tile") == 3


@parametrize_pairwise(layout=["rows", "shared"], count=[0, 5], decoupled=[False, True])
def test_row_with_no_negative_adds_zero(kernels, layout, count, decoupled):
    arguments = make_loss_inputs(layout, keys=2, count=count) | {"decoupled": decoupled}
    arguments["exclude"] = 1 - arguments["positive"]
    assert not any(tensor.any() for tensor in assert_matches_reference(info_nce, arguments, kernels.device).values())


@each_layout
def test_no_rows(layout):
    actual = assert_matches_reference(info_nce, make_loss_inputs(layout, rows=0) | {"reduction": "sum"}, "cpu")
    assert actual["out"] == 0 and not actual["keys"].any()


@each_layout
def test_huge_logits(kernels, layout):
    arguments = make_loss_inputs(layout, has_options=False) | {"temperature": 1e-20, "reduction": "none"}
    assert all(
        tensor.isfinite().all() for tensor in assert_matches_reference(info_nce, arguments, kernels.device).values()
    )


@each_layout
def test_keys_masked_by_their_bias(kernels, layout):
    arguments = make_loss_inputs(layout)
    arguments["positive"] %= 5
    arguments["bias"][5:20] = -torch.inf
    actual = assert_matches_reference(info_nce, arguments, kernels.device)
    assert actual["out"].isfinite() and not actual["keys"][5:20].any()


@each_layout
def test_nan_query_propagates_only_to_its_own_loss(kernels, layout):
    arguments = make_loss_inputs(layout)
    arguments["query"][4, 0] = torch.nan
    loss = info_nce(**move_arguments(arguments, kernels.device), reduction="none")
    assert loss.isnan().nonzero().tolist() == [[4]]


@each_layout
def test_int32_indices(native, layout):
    arguments = move_arguments(make_loss_inputs(layout), native.device)
    int32_indices = {
        name: index.int() for name, index in arguments.items() if getattr(index, "dtype", None) == torch.int64
    }
    assert info_nce(**arguments | int32_indices) == info_nce(**arguments)


@each_layout
def test_backward_twice_with_retain_graph(native, layout):
    arguments = move_arguments(make_loss_inputs(layout), native.device)
    loss = info_nce(**arguments)
    first, second = (torch.autograd.grad(loss, arguments["keys"], retain_graph=True)[0] for _ in range(2))
    assert torch.equal(first, second)


@pytest.mark.parametrize(("backend", "layout"), [("native", "rows"), ("native", "shared"), ("reference", "rows")])
@pytest.mark.parametrize(
    ("name", "change", "error"),
    [
        *[
            (name, lambda index, bad=bad: index.index_fill(-1, torch.tensor(2), bad), IndexError)
            for name in ("positive", "negatives", "exclude")
            for bad in (-1, 29, 2**32)
        ],
        ("query", lambda query: query[0], ValueError),
        ("query", lambda query: query[:, :0], ValueError),
        ("query", lambda query: query.long(), TypeError),
        ("keys", lambda keys: keys[:, 1:], ValueError),
        ("keys", lambda keys: keys.double(), TypeError),
        ("keys", lambda keys: keys.to("meta"), ValueError),
        ("positive", lambda positive: positive[1:], ValueError),
        ("positive", lambda positive: positive.float(), TypeError),
        ("negatives", lambda _: torch.zeros(10, 3, dtype=torch.int64), ValueError),
        ("negatives", lambda negatives: negatives.tolist(), TypeError),
        ("exclude", lambda exclude: exclude[:, None], ValueError),
        ("bias", lambda bias: bias[1:], ValueError),
        ("temperature", lambda temperature: temperature[1:], ValueError),
        ("temperature", lambda _: 0, ValueError),
        ("temperature", lambda _: torch.nan, ValueError),
        ("temperature", lambda _: "1", TypeError),
        ("reduction", lambda _: "max", ValueError),
    ],
)
def test_bad_argument_is_named(backend, layout, name, change, error):
    arguments = make_loss_inputs(layout)
    with kgfast.use_backend(backend), pytest.raises(error, match=name):
        info_nce(**arguments | {name: change(arguments.get(name))})


def test_keys_processed_in_blocks_match_reference_at_any_thread_count(native, threads):
    arguments = add_extra_entries(make_loss_inputs("rows", rows=60, keys=4200, count=290, width=1024))
    arguments["negatives"][:2] = torch.tensor([[0], [4199]])  # rows with no negative in one of the blocks
    runs = []
    for thread_count in (1, 3):
        threads(thread_count)
        runs.append(assert_matches_reference(info_nce, arguments, native.device))
    assert all(map(torch.equal, runs[0].values(), runs[1].values()))
