"""`label_smoothing` in `info_nce`, against torch's `cross_entropy`. It has no kernel of its own."""

import pytest
import torch
from torch.nn.functional import cross_entropy, one_hot

import kgfast
from kgfast import info_nce
from support.comparison import DTYPES, Frozen, assert_matches_reference, compute_results, move_arguments
from support.op_inputs import NEGATIVE_LAYOUTS, add_extra_entries, make_loss_inputs
from support.pairwise import parametrize_pairwise

each_layout = pytest.mark.parametrize("layout", NEGATIVE_LAYOUTS)


def make_inputs(layout, entries=7, **sizes):
    return add_extra_entries(make_loss_inputs(layout, **sizes), entries) | {"label_smoothing": 0.3}


def compute_loss_per_row(query, keys, positive, negatives, label_smoothing, reduction="mean", **terms):
    """Lists each row's candidates, and passes their logits to `cross_entropy`."""
    logits = query @ keys.T / terms.get("temperature", query.new_ones(len(query)))[:, None] + terms.get("bias", 0)
    if "extra_keys" in terms:
        is_entry_key = one_hot(terms["extra_keys"], len(keys)).bool()
        logits = logits + torch.where(is_entry_key, terms["extra_logits"][..., None], 0).sum(1)
    negatives = (torch.arange(len(keys)) if negatives is None else negatives).expand(len(query), -1)
    losses = []
    excluded = terms.get("exclude", positive)
    for row, positive_key, excluded_key, row_keys in zip(logits, positive, excluded, negatives, strict=True):
        is_negative = (row_keys != positive_key) & (row_keys != excluded_key) & (row[row_keys] != -torch.inf)
        candidates = row[torch.cat([positive_key[None], row_keys[is_negative]])]
        losses.append(cross_entropy(candidates, torch.tensor(0), label_smoothing=label_smoothing))
    loss = torch.stack(losses)
    return {"none": loss, "sum": loss.sum(), "mean": loss.mean()}[reduction]


def assert_is_cross_entropy(arguments, device):
    expected = compute_results(compute_loss_per_row, move_arguments(arguments, "cpu", torch.float64))
    assert expected["out"].isfinite().all()
    for backend in ("native", "reference"):
        with kgfast.use_backend(backend):
            actual = compute_results(info_nce, move_arguments(arguments, device))
        torch.testing.assert_close(actual, expected, check_dtype=False, rtol=1e-4, atol=2e-5)


@pytest.mark.parametrize("label_smoothing", [0.1, 1])
@each_layout
def test_with_no_other_option(native, layout, label_smoothing):
    assert_is_cross_entropy(
        make_loss_inputs(layout, has_options=False) | {"label_smoothing": label_smoothing}, native.device
    )


@pytest.mark.parametrize("reduction", ["none", "sum", "mean"])
@each_layout
def test_with_every_option(native, layout, reduction):
    arguments = make_inputs(layout) | {"reduction": reduction}
    arguments["exclude"][:2] = arguments["positive"][:2]
    arguments["extra_keys"][:, 2] = arguments["exclude"]
    assert_is_cross_entropy(arguments, native.device)
    assert set(native.launched_kernels) == {"info_nce_rows" if layout == "rows" else "info_nce_tile", "gather"}


@each_layout
def test_removed_negatives_get_no_target_probability(native, layout):
    """Keys are removed by their bias, by one entry or several, by both, and while excluded as well."""
    arguments = make_inputs(layout, 20) | {"reduction": "none"}
    arguments["positive"] %= 5
    arguments["bias"][5:12] = -torch.inf
    arguments["extra_keys"][:, 2] = arguments["exclude"]
    is_removed = (arguments["extra_keys"] != arguments["positive"][:, None]) & (torch.rand(11, 20) < 0.5)
    arguments["extra_logits"][is_removed] = -torch.inf
    assert_is_cross_entropy(arguments, native.device)


def test_over_all_keys_it_is_one_call_of_cross_entropy(native):
    arguments = move_arguments(make_loss_inputs("all", keys=5003, has_options=False), native.device)
    expected = cross_entropy(arguments["query"] @ arguments["keys"].T, arguments["positive"], label_smoothing=0.1)
    torch.testing.assert_close(info_nce(**arguments, label_smoothing=0.1), expected)


@pytest.mark.parametrize("layout", ["shared", "all"])
def test_logits_are_computed_once(native, layout):
    compute_results(info_nce, move_arguments(make_inputs(layout), native.device))
    assert native.launched_kernels.count("info_nce_tile") == 1


@parametrize_pairwise(layout=NEGATIVE_LAYOUTS, sizes=[(0, 29, 21), (5, 29, 0), (150, 700, 300)], dtype=DTYPES)
def test_matches_reference(kernels, layout, sizes, dtype):
    entries, keys, count = sizes
    arguments = make_inputs(layout, entries, rows=5, keys=keys, count=count, dtype=dtype)
    # A half-precision gradient is the sum of two rounded parts.
    assert_matches_reference(info_nce, arguments, kernels.device, max(2e-5, 3 * torch.finfo(dtype).eps))


@pytest.mark.parametrize("trained", ["query", "keys", "temperature", "bias", "extra_logits"])
@each_layout
def test_only_one_input_requires_grad(native, layout, trained):
    arguments = make_inputs(layout)
    for name in {"query", "keys", "temperature", "bias", "extra_logits"} - {trained}:
        arguments[name] = Frozen(arguments[name])
    assert set(assert_matches_reference(info_nce, arguments, native.device)) == {"out", trained}


@each_layout
def test_row_with_no_negative_adds_zero(native, layout):
    arguments = make_inputs(layout, keys=2, count=5)
    arguments["exclude"] = 1 - arguments["positive"]
    assert not any(tensor.any() for tensor in assert_matches_reference(info_nce, arguments, native.device).values())


@each_layout
def test_no_rows(layout):
    actual = assert_matches_reference(info_nce, make_inputs(layout, rows=0) | {"reduction": "sum"}, "cpu")
    assert actual["out"] == 0 and not actual["keys"].any()


@each_layout
def test_nan_query_propagates_only_to_its_own_loss(native, layout):
    arguments = make_inputs(layout)
    arguments["query"][4, 0] = torch.nan
    assert info_nce(**move_arguments(arguments, native.device), reduction="none").isnan().nonzero().tolist() == [[4]]


@pytest.mark.parametrize(
    ("options", "error"),
    [
        *[({"label_smoothing": bad}, ValueError) for bad in (-0.1, 1.1, torch.nan)],
        *[({"label_smoothing": bad}, TypeError) for bad in (None, "0.1", torch.tensor(0.1))],
        ({"label_smoothing": 0.1, "decoupled": True}, ValueError),
    ],
)
def test_bad_argument_is_named(options, error):
    with pytest.raises(error, match="label_smoothing"):
        info_nce(**make_loss_inputs("all"), **options)
