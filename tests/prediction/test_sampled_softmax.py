import math

import pytest
import torch
from torch.nn.functional import cross_entropy

from kgfast.data.edges import Adjacency
from kgfast.prediction.models.sampled_softmax import NegativeSample, compute_sampled_softmax_loss, sample_negatives


def test_loss_equals_a_dense_softmax_over_neighbors_and_corrected_negatives(native):
    device = native.device
    queries, keys, bias = (0.5 * torch.randn(shape, device=device) for shape in ((5, 4), (9, 4), (9, 1)))
    log_expected_counts = torch.rand(9, device=device).log()
    targets = torch.tensor([0, 1, 2, 3, 4], device=device)
    negatives = torch.tensor([2, 5, 5, 6, 0], device=device)
    neighbors = torch.tensor([[5, 7, 7], [1, 1, 8], [-1] * 3, [6, 6, -1], [4, -1, 2]], device=device)
    is_valid = neighbors >= 0
    neighbor_logits = torch.randn(5, 3, device=device) * is_valid
    neighbor_logits[3, 0] = -math.inf
    inputs = [tensor.requires_grad_() for tensor in (queries, keys, bias, neighbor_logits)]

    sample = NegativeSample(negatives, log_expected_counts[torch.cat([negatives, targets])])
    tables = {"embedding": keys, "bias": bias}
    actual = compute_sampled_softmax_loss(queries, tables, targets, sample, neighbors, neighbor_logits)

    is_neighbor = (neighbors[:, :, None] == torch.arange(9, device=device)).any(1)
    sample_counts = negatives.bincount(minlength=9).repeat(5, 1).scatter(1, targets[:, None], 1)
    logits = (queries @ keys.T + bias.T).scatter_add(1, neighbors.clamp(min=0), neighbor_logits * is_valid)
    expected = cross_entropy(logits + torch.where(is_neighbor, 0, sample_counts.log() - log_expected_counts), targets)
    assert actual.item() == pytest.approx(expected.item(), rel=0.01)  # the products are in bfloat16

    actual_gradients = list(torch.autograd.grad(actual, inputs))
    actual_gradients[-1] = actual_gradients[-1] * is_valid  # the gradient of padding is unspecified
    torch.testing.assert_close(actual_gradients, list(torch.autograd.grad(expected, inputs)), atol=0.005, rtol=0)


def test_negative_frequencies_match_their_expected_counts():
    star = Adjacency(torch.tensor([[0, 0, leaf] for leaf in range(1, 5)]), 6, 1)
    sample = sample_negatives(star, 20_001, torch.arange(6))
    assert sample.ids.bincount().tolist() == pytest.approx(sample.target_log_counts.exp().tolist(), rel=0.07)
    assert sample.negative_log_counts.equal(sample.target_log_counts[sample.ids])
