"""Compares DAN's fused mini-batch kernel with autograd on the torch implementation."""

import pytest
import torch

from kgfast import _native
from kgfast._torch_state import use_seed
from kgfast.data.edges import Adjacency
from kgfast.prediction.evaluate import RankingValidation
from kgfast.prediction.models import dan
from kgfast.train.task import Task

NUM_ENTITIES = 40
NUM_RELATIONS = 3


def build_task(**settings):
    """Returns a mini-batch task with perturbed weights, on a random graph with every special case of the kernel."""
    triples = torch.randint(NUM_ENTITIES - 1, (200, 3))
    triples[:, 1] %= NUM_RELATIONS
    triples[:30, 0] = 0  # a hub
    triples[30:35, 2] = triples[30:35, 0]  # self-loops
    triples[35:60, ::2] = triples[60:85, ::2]  # parallel edges
    leaf_triple = torch.tensor([[NUM_ENTITIES - 1, 0, 1]])  # its head has no other edge
    triples = torch.cat([triples, leaf_triple]).unique(dim=0)
    recipe = dan.DANRecipe(mini_batch=True, **{"neighbors": 12, "negatives": 70} | settings)
    validation = RankingValidation(triples, triples[:0], NUM_ENTITIES, NUM_RELATIONS, 0)
    task = recipe.build_task(Adjacency(triples, NUM_ENTITIES, NUM_RELATIONS), validation)
    task._pair_masking_fraction = 0.3
    for weight in task.live.parameters():
        weight.data += 0.1 * torch.randn_like(weight)
    return task


def compute_gradients(task, backward):
    """Returns the loss and the dense gradients by name, and resets the task's gradients."""
    with use_seed(1, torch.device("cpu")):
        loss = backward(task, torch.arange(len(task.adjacency)), 0.5)
    task.sparse_tables.finish_micro_batch()
    rows, *pending = (buffer[: task.sparse_tables._pending_count] for buffer in task.sparse_tables._pending_buffers)
    gradients = {name: weight.grad for name, weight in task.live.network.named_parameters()}
    for name, gradient in zip(task.sparse_tables.tables, pending, strict=True):
        gradients[name] = gradient.new_zeros(NUM_ENTITIES, gradient.shape[1]).index_add_(0, rows, gradient)
    task.sparse_tables._pending_count = 0
    task.optimizer.zero_grad()
    return gradients | {"loss": loss}


@pytest.mark.parametrize(
    "settings",
    [
        {"dim": 64},
        {"dim": 6, "heads": 3, "neighbors": 40, "negatives": 1},
        {"dim": 21, "decoder": "transe", "dropout": 0.0},
        {"dim": 80, "decoder": "distmult", "heads": 1, "copy": False, "neighbors": 1},
    ],
    ids=str,
)
def test_loss_and_gradients_equal_those_of_autograd(simd, settings, monkeypatch):
    monkeypatch.setattr(_native, "get_loss_dtype", lambda device: torch.float32)
    monkeypatch.setattr(torch, "get_num_threads", lambda: 3)
    task = build_task(**settings)
    fused = compute_gradients(task, dan.DANTask.backward)
    assert simd.launched_kernels == ["dan_step"]
    torch.testing.assert_close(fused, compute_gradients(task, Task.backward), atol=2e-6, rtol=2e-4)
    assert simd.launched_kernels.count("dan_step") == 1 and fused["embedding"].abs().max() > 1e-3


def test_gradients_do_not_depend_on_the_registration_order_of_parameters(simd):
    task = build_task(dim=8)
    expected = compute_gradients(task, dan.DANTask.backward)
    network = task.live.network
    shift = network.shift
    del network.shift
    network.shift = shift  # now after `gate`, which has the same shape
    torch.testing.assert_close(compute_gradients(task, dan.DANTask.backward), expected, rtol=0, atol=0)


def test_a_parameter_that_the_kernel_does_not_implement_is_rejected(simd):
    task = build_task(dim=8)
    task.live.network.extra = torch.nn.Parameter(torch.zeros(3))
    with pytest.raises(ValueError, match="parameter that dan_step does not implement"):
        compute_gradients(task, dan.DANTask.backward)
