"""The sparse term of `info_nce`: `extra_keys` and `extra_logits`."""

import pytest
import torch
from torch.nn.functional import one_hot

import kgfast
from kgfast import _budgets, _native, info_nce
from support.comparison import (
    DTYPES,
    Frozen,
    assert_matches_reference,
    assert_same_bits,
    compute_results,
    format_test_id,
    move_arguments,
)
from support.op_inputs import NEGATIVE_LAYOUTS, add_extra_entries, get_loss_kernel_names, make_loss_inputs
from support.pairwise import parametrize_pairwise

each_layout = pytest.mark.parametrize("layout", NEGATIVE_LAYOUTS)


def make_inputs(layout, entries=7, **sizes):
    return add_extra_entries(make_loss_inputs(layout, **sizes), entries)


def compute_dense_loss(
    query, keys, positive, negatives, temperature, bias, exclude, extra_keys, extra_logits, **options
):
    """The definition, on a dense `[B, N]` matrix of logits. It shares no code with the reference implementation."""
    count = len(keys)
    rows = torch.arange(len(query))
    term = torch.where(one_hot(extra_keys, count).bool(), extra_logits[..., None], 0).sum(1)
    exps = (query @ keys.T / temperature[:, None] + bias + term).exp()
    negatives = torch.arange(count) if negatives is None else negatives
    multiplicity = one_hot(negatives.expand(len(query), -1), count).sum(1)
    multiplicity[rows, exclude] = 0
    multiplicity[rows, positive] = 0 if options["decoupled"] else 1
    loss = ((exps * multiplicity).sum(1) / exps[rows, positive]).log()
    return {"none": loss, "sum": loss.sum(), "mean": loss.mean()}[options["reduction"]]


def assert_matches_definition(layout, reduction, decoupled, device):
    arguments = make_inputs(layout) | {"reduction": reduction, "decoupled": decoupled}
    # Half of the rows remove a key that also has a finite entry.
    is_removed = (arguments["extra_keys"][:, 0] != arguments["positive"]) & (torch.arange(11) % 2 == 0)
    arguments["extra_logits"][is_removed, 0] = -torch.inf
    actual = compute_results(info_nce, move_arguments(arguments, device))
    expected = compute_results(compute_dense_loss, move_arguments(arguments, "cpu", torch.float64))
    torch.testing.assert_close(actual, expected, check_dtype=False, rtol=1e-4, atol=1e-4)
    assert torch.equal(actual["extra_logits"] == 0, expected["extra_logits"] == 0)


@parametrize_pairwise(layout=NEGATIVE_LAYOUTS, reduction=["none", "sum", "mean"], decoupled=[False, True])
def test_kernels_match_the_definition(kernels, layout, reduction, decoupled):
    assert_matches_definition(layout, reduction, decoupled, kernels.device)
    assert set(kernels.launched_kernels) == get_loss_kernel_names(layout, kernels.device)


@pytest.mark.parametrize("decoupled", [False, True])
@each_layout
def test_reference_matches_the_definition(layout, decoupled):
    with kgfast.use_backend("reference"):
        assert_matches_definition(layout, "none", decoupled, "cpu")


@parametrize_pairwise(
    layout=NEGATIVE_LAYOUTS, sizes=[(0, 29, 21), (1, 29, 21), (70, 29, 21), (5, 29, 0), (300, 2100, 2500)], dtype=DTYPES
)
def test_matches_reference(kernels, layout, sizes, dtype):
    entries, keys, count = sizes
    arguments = make_inputs(layout, entries, rows=5, keys=keys, count=count, dtype=dtype)
    tolerance = 2e-5 if layout == "rows" or dtype == torch.float32 else 3 * torch.finfo(dtype).eps
    actual = assert_matches_reference(info_nce, arguments, kernels.device, tolerance)
    assert (actual["extra_logits"].shape, actual["extra_logits"].dtype) == ((5, entries), dtype)


@pytest.mark.parametrize("trained", ["extra_logits", "temperature"])
@each_layout
def test_only_one_input_requires_grad(native, layout, trained):
    arguments = make_inputs(layout)
    for name in {"query", "keys", "temperature", "bias", "extra_logits"} - {trained}:
        arguments[name] = Frozen(arguments[name])
    assert set(assert_matches_reference(info_nce, arguments, native.device)) == {"out", trained}


@each_layout
def test_with_no_other_option(native, layout):
    arguments = make_inputs(layout, has_options=False)
    assert_matches_reference(info_nce, arguments | {"extra_keys": arguments["extra_keys"].int()}, native.device)


@each_layout
def test_padding_changes_nothing(kernels, layout):
    plain = make_loss_inputs(layout)
    padded = add_extra_entries(plain) | {"extra_logits": Frozen(torch.zeros(11, 7))}
    torch.testing.assert_close(
        *(compute_results(info_nce, move_arguments(case, kernels.device)) for case in (padded, plain))
    )


@pytest.mark.parametrize(("layout", "decoupled"), [("rows", False), ("rows", True), ("shared", False), ("all", True)])
def test_row_with_every_negative_removed_adds_zero(kernels, layout, decoupled):
    arguments = make_loss_inputs(layout) | {"decoupled": decoupled, "extra_keys": torch.arange(29).repeat(11, 2)}
    is_removed = (arguments["extra_keys"] != arguments["positive"][:, None]) & (torch.arange(58) < 29)
    arguments["extra_logits"] = torch.randn(11, 58).masked_fill(is_removed, -torch.inf)
    assert not any(tensor.any() for tensor in assert_matches_reference(info_nce, arguments, kernels.device).values())


@pytest.mark.parametrize(("layout", "dtype"), [("shared", torch.bfloat16), ("all", torch.float16)], ids=format_test_id)
def test_half_precision_tile_does_not_round_the_term(kernels, monkeypatch, layout, dtype):
    monkeypatch.setattr(_native, "get_matmul_dtype", lambda _: dtype)
    arguments = make_inputs(layout, dtype=dtype, has_options=False) | {"reduction": "none"}
    arguments |= {"query": torch.zeros(11, 12, dtype=dtype), "extra_logits": 100 + torch.randn(11, 7)}
    arguments["extra_keys"][:, -1] = (arguments["extra_keys"][:, 0] + 1) % 29
    expected = info_nce(**move_arguments(arguments, "cpu", torch.float64))
    torch.testing.assert_close(
        info_nce(**move_arguments(arguments, kernels.device)).cpu().double(), expected, rtol=0, atol=1e-4
    )


@pytest.mark.parametrize(("layout", "reduction"), [("shared", "none"), ("all", "sum")])
def test_several_tiles(kernels, monkeypatch, layout, reduction):
    monkeypatch.setattr(_budgets, "MAX_TILE_ELEMENTS", 1)  # the smallest tile has 16 rows
    assert_matches_reference(info_nce, make_inputs(layout, rows=33) | {"reduction": reduction}, kernels.device)
    assert kernels.launched_kernels.count("info_nce_tile") == (6 if reduction == "none" else 3)


def test_same_bits_at_any_thread_count(kernels, threads, monkeypatch):
    """Small integers make torch's product exact, so that only the kernel could differ."""
    rows = 5 if kernels.name == "cuda" else 150
    arguments = make_inputs("shared", 300, rows=rows, keys=2100, count=2100) | {"reduction": "none"}
    arguments |= {name: Frozen(torch.randint_like(arguments[name], -1, 2)) for name in ("query", "keys")}
    arguments |= {name: Frozen(arguments[name]) for name in ("temperature", "bias")}
    runs = []
    for thread_count, emulated_order in ((1, "forward"), (2, "reverse"), (5, "random")):
        threads(thread_count)
        monkeypatch.setenv("SIMT_ORDER", emulated_order)
        runs.append(compute_results(info_nce, move_arguments(arguments, kernels.device)))
    assert all(tensor.isfinite().all() for tensor in runs[0].values())
    for run in runs[1:]:
        assert_same_bits(run, runs[0])


@each_layout
def test_nan_entry_propagates_only_to_its_own_loss(kernels, layout):
    arguments = make_inputs(layout, 29)
    arguments["extra_keys"][4] = torch.arange(29)
    arguments["extra_logits"][4, torch.arange(29) != arguments["positive"][4]] = torch.nan
    assert info_nce(**move_arguments(arguments, kernels.device), reduction="none").isnan().nonzero().tolist() == [[4]]


@each_layout
def test_no_rows(layout):
    actual = assert_matches_reference(info_nce, make_inputs(layout, rows=0) | {"reduction": "sum"}, "cpu")
    assert actual["out"] == 0 and actual["extra_logits"].shape == (0, 7)


@pytest.mark.parametrize(("backend", "layout"), [("native", "rows"), ("native", "shared"), ("reference", "rows")])
@pytest.mark.parametrize(
    ("name", "change", "error"),
    [
        *[
            ("extra_keys", lambda index, bad=bad: index.index_fill(1, torch.tensor(2), bad), IndexError)
            for bad in (-1, 29, 2**32)
        ],
        ("extra_keys", lambda _: None, ValueError),
        ("extra_keys", lambda index: index[1:], ValueError),
        ("extra_keys", lambda index: index[:, 0], ValueError),
        ("extra_keys", lambda index: index.float(), TypeError),
        ("extra_keys", lambda index: index.tolist(), TypeError),
        ("extra_logits", lambda _: None, ValueError),
        ("extra_logits", lambda logits: logits[:, 1:], ValueError),
        ("extra_logits", lambda logits: logits.double(), TypeError),
        ("extra_logits", lambda logits: logits.to("meta"), ValueError),
    ],
)
def test_bad_argument_is_named(backend, layout, name, change, error):
    arguments = make_inputs(layout)
    with kgfast.use_backend(backend), pytest.raises(error, match=name):
        info_nce(**arguments | {name: change(arguments[name])})
