"""Tests of the fake CUDA device: it rejects the same calls as CUDA, and counts synchronizations as torch does."""

import copy

import pytest
import torch

from kgfast import _library
from support.prediction import fit_economy

INVALID_CALLS = {
    "add": lambda x, index: x + torch.ones(3),
    "add to a CPU scalar": lambda x, index: torch.tensor(1.0).add_(x[0]),
    "stack with a CPU scalar": lambda x, index: torch.stack([x[0], torch.tensor(1.0)]),
    "missing device argument": lambda x, index: torch.cat([index, torch.arange(2)]),
    "result of an op": lambda x, index: x.sort().values.view(3, 1) @ torch.ones(1, 1),
    "deep copy": lambda x, index: copy.deepcopy(x) * torch.ones(3),
    "index into a CPU tensor": lambda x, index: torch.ones(3)[index],
    "index_select": lambda x, index: x.index_select(0, torch.tensor([0])),
    "CPU values": lambda x, index: x.index_put_((index,), torch.ones(2)),
    "module": lambda x, index: torch.nn.Linear(3, 1)(x),
    "numpy": lambda x, index: x.numpy(),
    "generator": lambda x, index: torch.rand(3, device="cuda", generator=torch.Generator()),
    "integer product": lambda x, index: index[None] @ index[:, None],
}
SYNC_COUNTS_AND_CALLS = {
    "CPU scalar": (0, lambda x, index: torch.where(x > 0, x * torch.tensor(2.0), 0.0)),
    "new tensors": (0, lambda x, index: x.new_ones(3) + torch.rand(3, device="cuda") + torch.ones_like(x)),
    "index": (0, lambda x, index: x[index]),
    "fill by a mask": (0, lambda x, index: x.__setitem__(x > 0, 1.0)),
    "repeat with output_size": (0, lambda x, index: x[:2].repeat_interleave(index, output_size=3)),
    "non-blocking": (0, lambda x, index: x + torch.ones(3).to("cuda", non_blocking=True)),
    "on the CPU": (0, lambda x, index: torch.ones_like(x, device="cpu").nonzero().tolist()),
    "item": (1, lambda x, index: x[0].item()),
    "bool": (1, lambda x, index: bool(x.any())),
    "tolist": (1, lambda x, index: x.tolist()),
    "cpu": (1, lambda x, index: x.cpu().numpy()),
    "to": (1, lambda x, index: torch.ones(3).to(x)),
    "copy_": (1, lambda x, index: x.copy_(torch.ones(3))),
    "list": (1, lambda x, index: x.new_tensor([1.0])),
    "CPU index": (1, lambda x, index: x[torch.tensor([0])]),
    "assign a scalar by index": (1, lambda x, index: x.__setitem__(index, 1.0)),
    "mask": (1, lambda x, index: x[x > 0]),
    "where": (1, lambda x, index: torch.where(x > 0)),
    "unique": (1, lambda x, index: index.unique()),
    "equal": (1, lambda x, index: x.equal(x)),
    "bincount": (2, lambda x, index: index.bincount()),
    "repeat": (2, lambda x, index: x[:2].repeat_interleave(index)),
}


@pytest.fixture
def gpu_tensors(gpu):
    return torch.randn(3, device="cuda"), torch.arange(1, 3, device="cuda")


@pytest.mark.parametrize("name", INVALID_CALLS)
def test_a_call_that_cuda_rejects_raises(gpu_tensors, name):
    with pytest.raises((RuntimeError, TypeError), match=r"(?i)cuda"):
        INVALID_CALLS[name](*gpu_tensors)


@pytest.mark.parametrize("name", SYNC_COUNTS_AND_CALLS)
def test_synchronizations_are_counted(gpu, gpu_tensors, name):
    expected_count, call = SYNC_COUNTS_AND_CALLS[name]
    call(*gpu_tensors)
    with torch.inference_mode():
        call(*gpu_tensors)
    assert len(gpu.syncs) == 2 * expected_count, gpu.syncs


def test_backward_passes_and_custom_ops_are_checked(gpu, monkeypatch):
    x = torch.ones(3, device="cuda", requires_grad=True)
    x.register_hook(lambda grad: grad * torch.ones(3))
    with pytest.raises(RuntimeError, match="same device"):
        x.sum().backward()
    monkeypatch.setattr(_library, "_LIBRARY", torch.library.Library("kgfast", "FRAGMENT"))
    untagged_op = _library.define_raw_op("synchronizing(Tensor x) -> Tensor", torch.empty_like)(
        lambda x: x * x.sum().item()
    )
    with pytest.raises(RuntimeError, match="capture of a CUDA graph: _local_scalar_dense at test_fake_cuda"):
        untagged_op(x.detach())


def test_an_asynchronous_copy_is_invalid_until_synchronization(gpu):
    copied = torch.ones((), device="cuda").to("cpu", non_blocking=True)
    copy_event = torch.cuda.current_stream().record_event()
    assert copied.isnan()
    copy_event.synchronize()
    assert copied == 1
    assert len(gpu.syncs) == 1


def test_the_gpu_has_a_separate_random_generator(gpu):
    cpu_state = torch.get_rng_state()
    gpu_state = torch.cuda.get_rng_state()
    first_sample = torch.rand(3, device="cuda")
    assert torch.get_rng_state().equal(cpu_state)
    assert not torch.rand(3, device="cuda").equal(first_sample)
    torch.cuda.set_rng_state(gpu_state)
    assert torch.rand(3, device="cuda").equal(first_sample)


@pytest.mark.parametrize(
    ("target", "faulty_function"),
    [
        (
            "kgfast.train.tables.TableReader.sample_negatives",
            lambda reader, max_count: torch.randperm(reader.num_entities),
        ),
        ("kgfast.nn._dropout.sample_keep_mask", lambda like, rate: torch.ones(like.shape)),
        ("kgfast.ops.gather._get_row_indices", lambda index: torch.arange(len(index))),  # inside a custom op
    ],
)
def test_a_device_bug_injected_into_a_job_is_detected(gpu, monkeypatch, target, faulty_function):
    monkeypatch.setattr(target, faulty_function)
    with pytest.raises((RuntimeError, ValueError), match=r"cuda:0.*cpu|is on cpu, but the op runs on cuda:0"):
        fit_economy(device="cuda")
