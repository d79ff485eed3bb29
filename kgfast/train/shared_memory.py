"""Shared memory for the workers on one machine: files in a temporary directory, which each worker memory-maps.

The lowest rank on a machine is its leader, and writes the files. The operating system can evict their pages, so
the files may be larger than the machine's memory.
"""

import dataclasses
import mmap
import os
import socket
import tempfile
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager, nullcontext
from pathlib import Path
from typing import BinaryIO, TypeVar

import torch
from filelock import FileLock
from torch import Tensor

from kgfast import _budgets
from kgfast.errors import InputError
from kgfast.io.atomic import create_staging_file
from kgfast.train.workers import WorkerLostError, Workers

ResultT = TypeVar("ResultT")


@contextmanager
def enable_shared_memory(workers: Workers, input_key: str | None) -> Iterator[Workers]:
    """Yields `workers` with a leader and a shared directory, which exists until the block exits.

    Workers share a directory if they are on the same machine and have the same `input_key`, which identifies their
    input data. A worker whose `input_key` is None shares with no other.
    """
    if workers.size == 1:
        yield workers
        return
    # Staging also removes the directories that killed workers left behind.
    with create_staging_file(Path(tempfile.gettempdir())) as staged_path:
        own_directory = staged_path.parent
        group_key = [socket.gethostname(), input_key or own_directory.name]
        leader_rank, shared_directory = _find_leader(workers, group_key, own_directory)
        leader_ranks = tuple(workers.all_gather_json(leader_rank))
        yield dataclasses.replace(workers, leader_ranks=leader_ranks, shared_directory=shared_directory)


def _find_leader(workers: Workers, group_key: list[str], own_directory: Path) -> tuple[int, Path]:
    """Returns the lowest rank that has the same `group_key` and an accessible directory, and that directory."""
    for rank, (other_key, directory_name) in enumerate(workers.all_gather_json([group_key, own_directory.name])):
        directory = own_directory.with_name(directory_name)
        # Containers may have the same host name but separate file systems, so equal keys are not sufficient.
        if other_key == group_key and directory.is_dir() and directory.stat().st_uid == os.getuid():
            return rank, directory
    raise OSError(f"the temporary directory {own_directory} is missing or belongs to another user; set TMPDIR")


def compute_on_leader(workers: Workers, compute: Callable[[], ResultT]) -> ResultT:
    """Calls `compute` on each leader only, and returns its result on every worker with the tensors memory-mapped.

    Every worker also gets its leader's CPU random state, and raises its leader's `InputError` or `OSError`.
    `compute` must not communicate with other workers.
    """
    if workers.shared_directory is None:
        return compute()
    result_path = workers.shared_directory / "result"
    # The other workers wait on a file lock. Unlike a barrier it has no timeout, and it is released if the leader dies.
    lock = FileLock(workers.shared_directory / "result.lock")
    with lock if workers.is_leader else nullcontext():
        workers.barrier()  # no other worker requests the lock before the leader holds it
        if workers.is_leader:
            _save_result(compute, result_path)
    try:
        with lock, torch.serialization.set_default_mmap_options(mmap.MAP_SHARED):
            # Unpickling is safe because only the current user can write to the directory.
            result, random_state = torch.load(result_path, mmap=True, weights_only=False)
    except FileNotFoundError:
        leader_rank = workers.leader_ranks[workers.rank]
        raise WorkerLostError(f"worker {leader_rank} has failed; see its error message") from None
    if isinstance(result, InputError | OSError):
        workers.barrier()
        raise result
    _unlink_after_barrier(workers, result_path)
    torch.set_rng_state(random_state.clone())
    return result


def _save_result(compute: Callable[[], object], path: Path) -> None:
    """Atomically writes the result or error of `compute`, and the random state that follows it, to `path`."""
    result = _get_result_or_error(compute)
    partial_path = path.with_suffix(".part")
    with _open_shared_file(partial_path) as file:
        torch.save((result, torch.get_rng_state()), file)
    partial_path.rename(path)


def _get_result_or_error(compute: Callable[[], ResultT]) -> ResultT | InputError | OSError:
    try:
        return compute()
    except InputError as error:
        return InputError(str(error))
    except OSError as error:
        return error


@contextmanager
def _open_shared_file(path: Path) -> Iterator[BinaryIO]:
    """Opens `path` for writing, and converts a failed write to an `OSError` that names the temporary directory."""
    try:
        with path.open("wb") as file:
            yield file
    except (OSError, RuntimeError) as error:
        # After a failed write, torch.save raises a RuntimeError while it finalizes the file.
        cause = error.__context__ or error
        if isinstance(error, WorkerLostError) or not isinstance(cause, OSError):
            raise
        raise OSError(
            f"cannot write the workers' shared files in {path.parents[1]}; free disk space or set TMPDIR: {cause}"
        ) from None


def _unlink_after_barrier(workers: Workers, path: Path) -> None:
    """Unlinks `path` once every worker has mapped it. Its disk space is freed when the last mapping is closed."""
    workers.barrier()
    if workers.is_leader:
        path.unlink(missing_ok=True)


def _write_and_map_chunks(
    workers: Workers, chunks: Iterable[Tensor | None], shape: Iterable[int], dtype: torch.dtype
) -> Tensor:
    """Concatenates the leader's `chunks` in a file, and returns it as a memory-mapped tensor of `shape` and `dtype`.

    Every worker iterates over `chunks`, because producing one is a collective operation. If all of the leader's
    chunks are None, the result is an empty tensor.
    """
    assert workers.shared_directory is not None
    path = workers.shared_directory / "tensor"
    size = torch.Size(shape)
    # On a full disk, `write` raises an error, whereas writing through a mapping would crash the process.
    with _open_shared_file(path) if workers.is_leader else nullcontext() as file:
        for chunk in chunks:
            if file is not None and chunk is not None:
                chunk_bytes = chunk.cpu().contiguous().view(-1).view(torch.uint8)
                file.write(chunk_bytes.numpy().data)
    workers.barrier()
    if path.stat().st_size > 0 or size.numel() == 0:
        tensor = torch.from_file(str(path), shared=True, size=size.numel(), dtype=dtype).view(size)
    else:
        tensor = torch.empty(0)
    _unlink_after_barrier(workers, path)
    return tensor


def gather_table(workers: Workers, shard: Tensor, num_rows: int, only_first: bool = False) -> Tensor:
    """Assembles a full table from the workers' shards, in shared CPU memory. A single worker gets `shard` itself.

    Args:
        workers: All of them must call this together.
        shard: This worker's rows, `table[rank::size]`.
        num_rows: The length of the full table.
        only_first: Send the table only to rank 0. Workers with another leader get an empty tensor.

    Returns:
        The table, of shape `[num_rows, *shard.shape[1:]]`.
    """
    if workers.size == 1:
        return shard
    row_shape = shard.shape[1:]
    max_shard_length = -(-num_rows // workers.size)  # rounded up
    chunk_length = max(_budgets.MAX_TILE_ELEMENTS // (row_shape.numel() * workers.size), 1)
    destination_ranks = [0] if only_first else sorted(set(workers.leader_ranks))

    def gather_chunk(start: int) -> Tensor | None:
        """Returns the table rows held in `shard[start : start + chunk_length]` of all workers, on a destination."""
        # A gather needs equal shapes, so a shard that is one row shorter is padded with zeros.
        own_rows = shard[start : start + chunk_length]
        padded_rows = shard.new_zeros(min(chunk_length, max_shard_length - start), *row_shape)
        padded_rows[: len(own_rows)] = own_rows
        chunk = None
        for destination_rank in destination_ranks:
            rows_by_rank = workers.gather_tensors(padded_rows, destination_rank)
            if rows_by_rank is not None:
                # Row i of rank r is table row `i * size + r`, so interleaving the ranks restores the table's order.
                interleaved_rows = torch.stack(rows_by_rank, 1).flatten(0, 1)
                # The padding is then at the end of the last chunk.
                chunk = interleaved_rows[: num_rows - start * workers.size]
        return chunk

    chunks = map(gather_chunk, range(0, max_shard_length, chunk_length))
    return _write_and_map_chunks(workers, chunks, (num_rows, *row_shape), shard.dtype)


def broadcast_tensors(workers: Workers, tensors: dict[str, Tensor]) -> dict[str, Tensor]:
    """Returns the CPU `tensors` of rank 0 on every worker, in shared memory."""
    if workers.size == 1:
        return tensors

    def broadcast_chunks(name: str, num_elements: int, dtype: torch.dtype) -> Iterator[Tensor]:
        for start in range(0, num_elements, _budgets.MAX_TILE_ELEMENTS):
            chunk = torch.empty(min(_budgets.MAX_TILE_ELEMENTS, num_elements - start), dtype=dtype)
            if workers.is_rank_zero:
                chunk.copy_(tensors[name].view(-1)[start : start + len(chunk)])
            workers.exchange_tensors(sent=[(chunk.view(torch.uint8), 0)])
            yield chunk

    own_metadata = {name: (str(tensor.dtype).removeprefix("torch."), tensor.shape) for name, tensor in tensors.items()}
    shared_tensors = {}
    for name, (dtype_name, shape) in workers.broadcast_json(own_metadata).items():
        dtype = getattr(torch, dtype_name)
        chunks = broadcast_chunks(name, torch.Size(shape).numel(), dtype)
        shared_tensors[name] = _write_and_map_chunks(workers, chunks, shape, dtype)
    return shared_tensors
