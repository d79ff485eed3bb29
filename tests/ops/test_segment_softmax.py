from itertools import pairwise, product
from math import inf, nan

import pytest
import torch

import kgfast
from kgfast import segment_softmax
from support.comparison import DTYPES, assert_matches_reference, format_test_id, move_arguments
from support.op_inputs import make_softmax_inputs


@pytest.mark.parametrize(
    ("heads", "dtype"), [*product([1, 2, 3, 8, 16, 37], DTYPES), (1000, torch.float32)], ids=format_test_id
)
def test_matches_reference(kernels, heads, dtype):
    # The backward pass starts from the rounded output, as torch's own does.
    tolerance = max(torch.finfo(dtype).eps, 2e-6)
    actual = assert_matches_reference(
        segment_softmax, make_softmax_inputs(heads=heads, dtype=dtype), kernels.device, tolerance
    )
    assert actual["out"].dtype == dtype
    assert kernels.launched_kernels == ["segment_softmax"] * 2


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16], ids=format_test_id)
def test_half_precision_is_rounded_only_once(kernels, dtype):
    scores, ptr = (tensor.to(kernels.device) for tensor in make_softmax_inputs(dtype=dtype).values())
    assert torch.equal(segment_softmax(scores, ptr), segment_softmax(scores.float(), ptr).to(dtype))


def test_one_dimension_and_int32_ptr(kernels):
    scores, ptr = make_softmax_inputs(heads=1).values()
    actual = assert_matches_reference(segment_softmax, {"scores": scores[:, 0], "ptr": ptr.int()}, kernels.device)
    assert actual["out"].shape == (len(scores),)


def test_many_short_segments(kernels):
    assert_matches_reference(
        segment_softmax, make_softmax_inputs([*torch.randint(3, (700,)).tolist(), 50], 1), kernels.device
    )


@pytest.mark.parametrize("heads", [1, 2, 3])
def test_a_segments_bits_do_not_depend_on_its_offset(kernels, heads):
    """The CPU works in blocks of 4,096 elements, and has a separate code path for the segments at a block's end."""
    degrees = [*range(18), 4096 // heads, 4096 // heads + 1, *range(18)]
    arguments = move_arguments(make_softmax_inputs(degrees, heads), kernels.device)
    assert_matches_reference(segment_softmax, arguments, kernels.device)
    if kernels.name == "cuda":
        return  # the size of its thread groups depends on the mean length
    scores = arguments["scores"].detach().requires_grad_()
    ptr = arguments["ptr"]
    upstream = torch.randn_like(scores)
    out = segment_softmax(scores, ptr)
    (grad,) = torch.autograd.grad(out, scores, upstream)
    for begin, end in pairwise(ptr[1:19].tolist()):
        segment = scores[begin:end]
        segment_out = segment_softmax(segment, ptr.new_tensor([0, end - begin]))
        assert torch.equal(segment_out, out[begin:end])
        assert torch.equal(torch.autograd.grad(segment_out, segment, upstream[begin:end])[0], grad[begin:end])


@pytest.mark.parametrize("heads", [1, 3])
def test_segment_of_100_000(kernels, heads):
    out = assert_matches_reference(segment_softmax, make_softmax_inputs([1, 100_000, 2], heads), kernels.device)["out"]
    torch.testing.assert_close(out.double().sum(0), torch.full((heads,), 3.0).double(), rtol=1e-6, atol=0)


@pytest.mark.parametrize(("degrees", "heads"), [([], 2), ([0, 0], 2), ([3], 0)])
def test_empty_scores(degrees, heads):
    actual = assert_matches_reference(segment_softmax, make_softmax_inputs(degrees, heads), "cpu")
    assert actual["out"].shape == (sum(degrees), heads)


@pytest.mark.parametrize("length", [1, 40, 3000])
def test_extreme_scores(kernels, length):
    cases = [
        ([3e38, -3e38, 3e38], [0.5, 0, 0.5]),
        ([-3e38, -inf, -3e38], [0.5, 0, 0.5]),
        ([-inf, -inf, -inf], [0, 0, 0]),
        ([nan, -inf, -inf], [nan, nan, nan]),
        ([1, inf, 2], [nan, nan, nan]),
        ([0, -200, -inf], [1, 0, 0]),
    ]
    scores, expected = (torch.tensor(column).repeat(1, length).flatten() for column in zip(*cases, strict=True))
    arguments = {"scores": scores, "ptr": 3 * length * torch.arange(len(cases) + 1)}
    actual = assert_matches_reference(segment_softmax, arguments, kernels.device)
    torch.testing.assert_close(actual["out"], expected / length, equal_nan=True)


@pytest.mark.parametrize("backend", ["native", "reference"])
@pytest.mark.parametrize(
    ("name", "bad_value", "error"),
    [
        ("ptr", torch.tensor([1, 2, 5]), ValueError),
        ("ptr", torch.tensor([-1, 2, 5]), ValueError),
        ("ptr", torch.tensor([0, 2, 4]), ValueError),
        ("ptr", torch.tensor([0, 2, 6]), ValueError),
        ("ptr", torch.tensor([0, 3, 2, 5]), ValueError),
        ("ptr", torch.tensor([0, 2**63 - 1, -(2**63), 5]), ValueError),
        ("ptr", torch.tensor([], dtype=torch.int64), ValueError),
        ("ptr", torch.tensor([[0, 5]]), ValueError),
        ("ptr", torch.tensor([0, 5], device="meta"), ValueError),
        ("ptr", torch.tensor([0.0, 5.0]), TypeError),
        ("ptr", [0, 5], TypeError),
        ("scores", torch.ones(5, 1, 1), ValueError),
        ("scores", torch.ones(5, dtype=torch.int64), TypeError),
    ],
)
def test_bad_argument_is_named(backend, name, bad_value, error):
    with kgfast.use_backend(backend), pytest.raises(error, match=name):
        segment_softmax(**{"scores": torch.ones(5), "ptr": torch.tensor([0, 2, 5]), name: bad_value})
