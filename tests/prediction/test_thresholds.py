"""Fitting classification thresholds to scores."""

import pytest
import torch

from kgfast.prediction.classify import Thresholds, find_best_threshold


@pytest.mark.parametrize("seed", range(20))
def test_no_threshold_is_more_accurate(seed):
    torch.manual_seed(seed)
    scores = torch.randint(6, (15,)).float()
    labels = torch.rand(15) < seed / 19
    max_correct_count = max(((scores >= threshold) == labels).sum() for threshold in range(7))
    assert ((scores >= find_best_threshold(scores, labels)) == labels).sum() == max_correct_count


def test_the_threshold_is_the_midpoint_and_separates_adjacent_floats():
    labels = torch.tensor([False, True])
    assert find_best_threshold(torch.tensor([-4.0, -2.0]), labels) == -3
    lower = torch.tensor(1.0)
    scores = torch.stack([lower, lower.nextafter(lower + 1)])
    assert (scores >= find_best_threshold(scores, labels)).tolist() == [False, True]


def test_a_relation_with_too_few_of_either_label_gets_the_common_threshold():
    examples = [(0, 0.0, False)] * 20 + [(0, 2.0, True)] * 30  # many of each label
    examples += [(1, 10.0, False)] * 6 + [(1, 12.0, True)] * 5  # the minimum
    examples += [(2, 20.0, False)] * 4 + [(2, 22.0, True)] * 9  # too few false examples; relation 3 has none
    relation, scores, labels = map(torch.tensor, zip(*examples, strict=True))
    thresholds = Thresholds.fit(scores, relation, labels, 4)
    assert thresholds.cut.tolist() == [1, 11, 1, 1]
    assert thresholds.guess.tolist() == [True, False, True, True]
