"""The processes that train one model together, and their collective operations on `torch.distributed`."""

import itertools
import json
import os
import re
from collections.abc import Iterable, Iterator
from contextlib import contextmanager, nullcontext
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, distributed

from kgfast.errors import InputError

_job_counter = itertools.count()
# Gloo raises a plain RuntimeError for every failure, so only the message identifies a lost connection.
_CONNECTION_ERROR_PATTERN = re.compile(
    "connection (closed|reset|refused)|broken pipe|timed out|remote process exited", re.IGNORECASE
)


class WorkerLostError(ConnectionError):
    """Another worker has failed or cannot be reached."""


@dataclass(frozen=True)
class Workers:
    """A group of `size` worker processes, in which this process has `rank`.

    A method that communicates is a collective operation: all workers must call it, in the same order.
    """

    rank: int = 0
    size: int = 1
    # These two are set when shared memory is enabled. A leader writes the files that the workers on its machine map.
    leader_ranks: tuple[int, ...] = ()  # for each rank, the rank of its leader
    shared_directory: Path | None = None  # the directory of this worker's leader

    @property
    def is_rank_zero(self) -> bool:
        return self.rank == 0

    @property
    def is_leader(self) -> bool:
        return self.leader_ranks[self.rank] == self.rank

    @property
    def num_sharing_workers(self) -> int:
        """The number of workers that map the same shared files as this one, including itself."""
        if not self.leader_ranks:
            return 1
        return self.leader_ranks.count(self.leader_ranks[self.rank])

    def get_shard(self, table: Tensor) -> Tensor:
        """Returns this worker's shard of `table`.

        Rows are assigned round-robin, so that hubs with consecutive ids are spread over the workers.
        """
        return table[self.rank :: self.size]

    @contextmanager
    def _translate_connection_errors(self) -> Iterator[None]:
        try:
            yield
        except RuntimeError as error:
            if not _CONNECTION_ERROR_PATTERN.search(str(error)):
                raise
            raise WorkerLostError(
                f"worker {self.rank} lost its connection to another worker; see that worker's error message. "
                f"torch.distributed reported: {error}"
            ) from error

    def exchange_tensors(self, summed: Iterable[Tensor] = (), sent: Iterable[tuple[Tensor, int]] = ()) -> None:
        """Runs all-reduces and broadcasts in place, and waits for them. Does nothing for a single worker.

        Args:
            summed: Tensors to sum over all workers.
            sent: `(tensor, source_rank)` pairs. Each tensor is overwritten with its value on `source_rank`.
        """
        if self.size == 1:
            return
        with self._translate_connection_errors():
            requests = [distributed.all_reduce(tensor, async_op=True) for tensor in summed]
            for tensor, source_rank in sent:
                if tensor.numel():
                    requests.append(distributed.broadcast(tensor, source_rank, async_op=True))
            for request in requests:
                request.wait()

    def barrier(self) -> None:
        """Blocks until every worker has called it."""
        self.exchange_tensors(summed=[torch.zeros(1)])

    def all_to_all(self, rows: Tensor, send_counts: list[int], receive_counts: list[int]) -> Tensor:
        """Splits `rows` into consecutive slices of `send_counts[r]` rows, and sends slice `r` to rank `r`.

        Returns the received rows, concatenated in rank order. `receive_counts[r]` of them are from rank `r`.
        """
        received_rows = rows.new_empty(sum(receive_counts), *rows.shape[1:])
        with self._translate_connection_errors():
            distributed.all_to_all_single(received_rows, rows, receive_counts, send_counts)
        return received_rows

    def gather_tensors(self, tensor: Tensor, destination_rank: int) -> list[Tensor] | None:
        """Returns every worker's `tensor` in rank order on `destination_rank`, and None on other ranks."""
        tensors = [torch.empty_like(tensor) for _ in range(self.size)] if self.rank == destination_rank else None
        with self._translate_connection_errors():
            distributed.gather(tensor, tensors, destination_rank)
        return tensors

    def broadcast_json(self, value: Any, source_rank: int = 0) -> Any:
        """Returns the `value` of `source_rank`. It is sent as JSON, because unpickling could execute code."""
        if self.size == 1:
            return value
        payload = bytearray(json.dumps(value).encode())
        length = torch.tensor([len(payload)])
        self.exchange_tensors(sent=[(length, source_rank)])
        if self.rank != source_rank:
            payload = bytearray(int(length))
        self.exchange_tensors(sent=[(torch.frombuffer(payload, dtype=torch.uint8), source_rank)])
        return json.loads(payload)

    def all_gather_json(self, value: Any) -> list[Any]:
        """Returns every worker's JSON-serializable `value`, in rank order."""
        return [self.broadcast_json(value, rank) for rank in range(self.size)]


SINGLE_WORKER = Workers()


def detect_workers() -> Workers:
    """Returns this process's rank and the world size, from the process group or else the launcher's environment."""
    if _has_process_group():
        return Workers(distributed.get_rank(), distributed.get_world_size())
    if _has_launcher_environment():
        return Workers(int(os.environ["RANK"]), int(os.environ["WORLD_SIZE"]))
    return SINGLE_WORKER


def _has_process_group() -> bool:
    return distributed.is_available() and distributed.is_initialized()


def _has_launcher_environment() -> bool:
    # Cluster schedulers also set RANK and WORLD_SIZE for independent processes, but set no address for those.
    return all(name in os.environ for name in ("RANK", "WORLD_SIZE", "MASTER_ADDR", "MASTER_PORT"))


def get_local_gpu_index() -> int:
    """Returns the index of this worker's GPU.

    That is `LOCAL_RANK`, which only torchrun sets; or else the current CUDA device, if the caller has selected one
    other than 0; or else the rank modulo the number of GPUs.
    """
    if "LOCAL_RANK" in os.environ:
        return int(os.environ["LOCAL_RANK"])
    return torch.cuda.current_device() or detect_workers().rank % torch.cuda.device_count()


def count_local_workers(workers: Workers) -> int:
    """Returns the number of workers that run on this machine."""
    return int(os.environ.get("LOCAL_WORLD_SIZE", 1)) if workers.size > 1 else 1


@contextmanager
def join_process_group(is_distributed: bool, device: torch.device) -> Iterator[Workers]:
    """Yields the workers of the caller's process group, or else of a group that exists until the block exits.

    Yields a single worker if `is_distributed` is false or no launcher started this process.
    """
    workers = detect_workers() if is_distributed else SINGLE_WORKER
    if workers.size == 1 or _has_process_group():
        yield workers
        return
    if device.type not in ("cpu", "cuda"):
        raise InputError(f"distributed training requires a CPU or CUDA device, but device='{device}'")
    store, rank, world_size = next(distributed.rendezvous("env://"))  # type: ignore[attr-defined]
    # torchrun's store persists across restarts and keeps the addresses of dead workers, so each group has a new prefix.
    restart_count = os.environ.get("TORCHELASTIC_RESTART_COUNT", 0)
    key_prefix = f"kgfast/{restart_count}/{next(_job_counter)}"
    store = distributed.PrefixStore(key_prefix, store)  # type: ignore[attr-defined]
    backend = "cpu:gloo,cuda:nccl" if device.type == "cuda" else "gloo"
    with torch.cuda.device(device) if device.type == "cuda" else nullcontext():
        distributed.init_process_group(backend, store=store, rank=rank, world_size=world_size)
        try:
            yield workers
        finally:
            distributed.destroy_process_group()
