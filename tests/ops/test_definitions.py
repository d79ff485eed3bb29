"""Checks the reference implementations, which the other tests rely on, against the formulas, one row at a time."""

import pytest
import torch
from torch.nn.functional import cross_entropy, leaky_relu

import kgfast
from support.op_inputs import make_aggregate_inputs, make_attention_inputs, make_loss_inputs, make_softmax_inputs

MATRICES = {
    "project": lambda r: torch.eye(len(r)) - r.outer(r),
    "reflect": lambda r: torch.eye(len(r)) - 2 * r.outer(r),
    "multiply": torch.diag,
}


def test_segment_softmax():
    scores, ptr = make_softmax_inputs(dtype=torch.float64).values()
    expected = torch.cat([segment.softmax(0) for segment in scores.split(ptr.diff().tolist())])
    torch.testing.assert_close(kgfast.segment_softmax(scores, ptr), expected)


@pytest.mark.parametrize("compose", ["add", *MATRICES])
def test_neighbor_attention(compose):
    inputs = make_attention_inputs(width=5, dtype=torch.float64, compose=compose)
    out, weights = kgfast.neighbor_attention(**inputs, return_weights=True)
    source, target = inputs["graph"].edge_index
    edge_type = inputs["graph"].edge_type
    for node, head in [(0, 0), (1, 1), (4, 0), (8, 1)]:
        edges = (target == node).nonzero()[:, 0]
        scores = inputs["query_score"][node] + inputs["key_score"][source[edges]] + inputs["edge_score"][edges]
        alpha = (leaky_relu(scores, 0.2) + inputs["edge_bias"][edges])[:, head].softmax(0)
        expected = torch.zeros(5, dtype=torch.float64)
        for weight, edge in zip(alpha, edges, strict=True):
            value = inputs["value"][source[edge], head]
            relation = inputs["relation"][edge_type[edge], head]
            expected += weight * (value + relation if compose == "add" else MATRICES[compose](relation) @ value)
        torch.testing.assert_close(weights[edges, head], alpha)
        torch.testing.assert_close(out[node, head], expected)


@pytest.mark.parametrize("reduce", ["sum", "mean", "max"])
@pytest.mark.parametrize("compose", ["add", *MATRICES])
def test_neighbor_aggregate(compose, reduce):
    inputs = make_aggregate_inputs(reduce, width=5, dtype=torch.float64, compose=compose)
    out = kgfast.neighbor_aggregate(**inputs)
    source, target = inputs["graph"].edge_index
    edge_type = inputs["graph"].edge_type
    for node, head in [(1, 1), (4, 0), (8, 1)]:
        messages = []
        for edge in (target == node).nonzero()[:, 0]:
            value = inputs["value"][source[edge], head]
            relation = inputs["relation"][edge_type[edge], head]
            composed = value + relation if compose == "add" else MATRICES[compose](relation) @ value
            messages.append(inputs["weight"][edge, head] * composed)
        reduction = {"sum": torch.sum, "mean": torch.mean, "max": torch.amax}[reduce]
        torch.testing.assert_close(out[node, head], reduction(torch.stack(messages), 0))
    assert not out[0].any()


@pytest.mark.parametrize("decoupled", [False, True])
@pytest.mark.parametrize("layout", ["rows", "shared", "all"])
def test_info_nce(layout, decoupled):
    inputs = make_loss_inputs(layout, dtype=torch.float64)
    loss = kgfast.info_nce(**inputs, decoupled=decoupled, reduction="none")
    negatives = (torch.arange(29) if layout == "all" else inputs["negatives"]).expand(len(loss), -1)
    for row, (positive, exclude) in enumerate(zip(inputs["positive"], inputs["exclude"], strict=True)):
        exps = (inputs["keys"] @ inputs["query"][row] / inputs["temperature"][row] + inputs["bias"]).exp()
        negative_sum = sum(exps[key] for key in negatives[row] if key not in (positive, exclude))
        torch.testing.assert_close(
            loss[row], -(exps[positive] / (negative_sum + (not decoupled) * exps[positive])).log()
        )


def test_info_nce_over_all_keys_is_cross_entropy():
    inputs = make_loss_inputs("all", dtype=torch.float64, has_options=False)
    expected = cross_entropy(inputs["query"] @ inputs["keys"].T, inputs["positive"])
    torch.testing.assert_close(kgfast.info_nce(**inputs), expected)


def test_dropout_scales_the_weights_that_it_keeps():
    inputs = make_attention_inputs(dtype=torch.float64) | {"return_weights": True}
    ratio = kgfast.neighbor_attention(**inputs, dropout=0.75)[1] / kgfast.neighbor_attention(**inputs)[1]
    assert ratio.round(decimals=9).unique().tolist() == [0, 4]
    assert ratio.mean().item() == pytest.approx(1, abs=0.15)
