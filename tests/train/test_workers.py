"""Tests with real gloo process groups on the loopback interface, and with mocked GPUs."""

import sys
from concurrent.futures import ThreadPoolExecutor
from datetime import timedelta

import pytest
import torch
from torch import distributed

from kgfast.train.resources import resolve_device
from kgfast.train.workers import WorkerLostError, Workers, detect_workers, join_process_group

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="uses Linux's name for the loopback interface")


@pytest.fixture(autouse=True)
def clear_launcher_environment(monkeypatch):
    monkeypatch.setenv("GLOO_SOCKET_IFNAME", "lo")
    for name in ("RANK", "LOCAL_RANK", "WORLD_SIZE"):
        monkeypatch.delenv(name, raising=False)


@pytest.fixture
def other_worker():
    """Makes this process rank 1 of a group of two. Yields a list that holds rank 0; clearing it disconnects rank 0."""
    store = distributed.HashStore()
    timeout = timedelta(seconds=60)
    # The key prefix under which init_process_group stores the gloo addresses of the first group.
    gloo_store = distributed.PrefixStore("cpu/", distributed.PrefixStore("0/", store))
    with ThreadPoolExecutor() as pool:
        rank_zero_group = [pool.submit(distributed.ProcessGroupGloo, gloo_store, 0, 2, timeout)]
        distributed.init_process_group("gloo", store=store, rank=1, world_size=2, timeout=timeout)
    yield rank_zero_group
    distributed.destroy_process_group()


@pytest.fixture
def four_gpus(monkeypatch):
    monkeypatch.setattr(torch.accelerator, "current_accelerator", lambda: torch.device("cuda"))
    monkeypatch.setattr(torch.accelerator, "device_count", lambda: 4)
    for name, return_value in {"is_available": True, "device_count": 4, "current_device": 0}.items():
        monkeypatch.setattr(torch.cuda, name, lambda return_value=return_value: return_value)


def test_a_lost_connection_raises_worker_lost_error_with_the_torch_message(other_worker):
    other_worker.clear()
    with pytest.raises(WorkerLostError, match=r"worker 1 lost its connection.*(Connection (closed|reset)|Broken pipe)"):
        Workers(1, 2).exchange_tensors([torch.zeros(2)])


def test_other_runtime_errors_propagate_unchanged(other_worker):
    with pytest.raises(RuntimeError, match="Invalid scalar type"):
        Workers(1, 2).exchange_tensors([torch.zeros(2, dtype=torch.uint16)])


def test_an_existing_process_group_is_used_without_environment_variables(other_worker, four_gpus, monkeypatch):
    assert detect_workers() == Workers(1, 2)
    assert resolve_device("cuda", distributed=True) == torch.device("cuda:1")
    with join_process_group(True, torch.device("cuda:1")) as workers:
        assert workers == Workers(1, 2)
    assert distributed.is_initialized()
    monkeypatch.setattr(torch.cuda, "current_device", lambda: 3)
    assert resolve_device("cuda", distributed=True) == torch.device("cuda:3")


@pytest.mark.parametrize(("local_rank", "expected_gpu"), [(None, 2), ("1", 1)])
def test_a_launched_worker_selects_its_gpu_by_rank(four_gpus, monkeypatch, local_rank, expected_gpu):
    environment = {"RANK": "6", "WORLD_SIZE": "8", "MASTER_ADDR": "127.0.0.1", "MASTER_PORT": "0"}
    if local_rank is not None:
        environment["LOCAL_RANK"] = local_rank
    for name, value in environment.items():
        monkeypatch.setenv(name, value)
    selected_gpus = []
    monkeypatch.setattr(distributed, "rendezvous", lambda url: iter([(distributed.HashStore(), 6, 8)]))
    for name in ("init_process_group", "destroy_process_group"):
        monkeypatch.setattr(distributed, name, lambda *args, **kwargs: None)
    monkeypatch.setattr(torch.cuda.device, "__enter__", lambda context: selected_gpus.append(context.idx))
    monkeypatch.setattr(torch.cuda.device, "__exit__", lambda *args: False)
    with join_process_group(True, resolve_device("cuda", distributed=True)) as workers:
        assert (workers, selected_gpus) == (Workers(6, 8), [expected_gpu])
    assert resolve_device("cuda:0", distributed=True) == torch.device("cuda:0")
