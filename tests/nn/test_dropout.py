"""The dropout masks that are sampled from 16 bits per element."""

import pytest
import torch
from torch.testing import assert_close

from kgfast.nn._dropout import sample_keep_mask
from kgfast.nn.neighbor_t import NeighborTransformer


@pytest.mark.parametrize("rate", [0, 0.3, 0.999])
def test_mask_drops_the_expected_fraction_of_each_column(rate):
    mask = sample_keep_mask(torch.empty(20_001, 7, dtype=torch.bfloat16), rate)
    assert mask.dtype == torch.bfloat16
    assert set(mask.unique().tolist()) <= {0, 1}
    assert_close((mask == 0).float().mean(0), torch.full((7,), float(rate)), rtol=0, atol=0.015 * (rate > 0))


def test_transformer_dropout_rescales_in_training_and_is_off_in_evaluation():
    layer = NeighborTransformer(4, 4, dropout=0.5)
    ones = torch.ones(100, 4)
    assert layer._add_with_dropout(ones, ones).unique().tolist() == [1, 3]
    assert layer.eval()._add_with_dropout(ones, ones).unique().tolist() == [2]
