"""Segments around the size at which CUDA splits them into chunks: 256 edges, in graphs as small as these."""

import pytest
import torch

from kgfast import _native, neighbor_aggregate, neighbor_attention, segment_softmax
from support.comparison import assert_matches_reference
from support.op_inputs import make_aggregate_inputs, make_attention_inputs, make_graph, make_softmax_inputs

# The segments end at 256, 513, 513, 768, 1280, 1281, 1792, 1795, 2308 and 2308. So hubs start and end on a chunk's
# boundary, just before one and just after one, and are adjacent to empty segments, short ones and each other.
BOUNDARY_DEGREES = [256, 257, 0, 255, 512, 1, 511, 3, 513, 0]
each_degree_list = pytest.mark.parametrize(
    ("degrees", "heads"),
    [
        (BOUNDARY_DEGREES, 1),
        (BOUNDARY_DEGREES, 3),
        ([257], 2),
        ([0, 0, 255, 258, 257], 33),
        ([1] * 255 + [257, 40] + [0] * 300, 1),
    ],
    ids=["boundaries", "three heads", "one segment", "two groups of heads", "among short ones"],
)


@each_degree_list
def test_softmax(kernels, degrees, heads):
    assert_matches_reference(segment_softmax, make_softmax_inputs(degrees, heads), kernels.device, 2e-6)


@each_degree_list
def test_attention(kernels, degrees, heads):
    # With two sources in use, those are hubs too.
    arguments = make_attention_inputs(make_graph(degrees, sources=3), heads, width=1)
    assert_matches_reference(neighbor_attention, arguments | {"dropout": 0.2, "return_weights": True}, kernels.device)


@each_degree_list
def test_mean(kernels, degrees, heads):
    arguments = make_aggregate_inputs("mean", make_graph(degrees), heads=heads, width=1)
    assert_matches_reference(neighbor_aggregate, arguments, kernels.device)


@pytest.mark.parametrize("other_score", [-torch.inf, 0.0])
@pytest.mark.parametrize("extreme_score", [-torch.inf, 3e38, torch.inf, torch.nan])
def test_an_extreme_score_in_one_chunk_affects_only_its_hub_and_head(kernels, extreme_score, other_score):
    arguments = make_softmax_inputs([300, 600, 300], heads=4)
    arguments["scores"][300:900, :3] = other_score
    arguments["scores"][[300, 512, 899], [0, 1, 2]] = extreme_score
    out = assert_matches_reference(segment_softmax, arguments, kernels.device)["out"]
    assert out[:300].isfinite().all() and out[900:].isfinite().all() and out[:, 3].isfinite().all()


@pytest.mark.parametrize(("degrees", "expected_sums"), [([5, 256, 700], [507, 193]), ([66_000], [512] * 128 + [464])])
def test_only_cuda_splits_hubs_and_its_chunks_grow_with_the_graph(kernels, monkeypatch, degrees, expected_sums):
    scratch = []
    allocate = _native.allocate_hub_partials
    monkeypatch.setattr(_native, "allocate_hub_partials", lambda like: scratch.append(allocate(like)) or scratch[-1])
    ptr = make_softmax_inputs(degrees)["ptr"].to(kernels.device)
    segment_softmax(torch.zeros(sum(degrees), device=kernels.device), ptr)
    if kernels.name == "cuda":
        # Each chunk's sum of exponentials is its length. The fixture fills what is never written with NaN.
        chunk_sums = scratch[0].view(2, -1)[1]
        assert chunk_sums[~chunk_sums.isnan()].tolist() == expected_sums
    else:
        assert scratch == [None]
