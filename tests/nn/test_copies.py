"""Copying and pickling the layers."""

import copy
import pickle

import pytest
import torch
from nn.cases import LAYERS


@pytest.mark.parametrize("name", LAYERS)
def test_copy_after_a_forward_pass_gives_the_same_output(name):
    make_layer, make_arguments = LAYERS[name]
    layer = make_layer()
    inputs = make_arguments(9, 7, 30)
    out = layer(*inputs)
    for layer_copy in (copy.deepcopy(layer), pickle.loads(pickle.dumps(layer))):
        assert torch.equal(layer_copy(*inputs), out)
