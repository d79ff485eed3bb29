"""Checks, before a job starts, that its device exists and that its estimated memory is available."""

import dataclasses
import os
from collections.abc import Callable, Iterator
from contextlib import suppress
from pathlib import Path

import torch

from kgfast.errors import InputError
from kgfast.io import Source
from kgfast.train.recipes import RecipeT
from kgfast.train.workers import get_local_gpu_index

# The memory limit of a container, under cgroup v2 and v1.
_CGROUP_LIMIT_PATHS = (Path("/sys/fs/cgroup/memory.max"), Path("/sys/fs/cgroup/memory/memory.limit_in_bytes"))
_PLAIN_TEXT_SUFFIXES = (".tsv", ".csv", ".txt", "")
_BYTES_PER_LINE = 48  # of memory, to read a line
_SAMPLE_BYTES = 1 << 20  # from the start of a file, to estimate its number of lines
_MIN_SUGGESTED_DIM = 8


def resolve_device(name: str | torch.device, distributed: bool = False) -> torch.device:
    """Returns the device `name`, or raises `InputError` if it is malformed or not available.

    With `distributed`, "cuda" without an index means this worker's own GPU.
    """
    try:
        device = torch.device(name)
    except (RuntimeError, TypeError):
        raise InputError(f"device must be something like 'cpu', 'cuda' or 'cuda:1', not {name!r}") from None
    if device.type == "cuda" and not torch.cuda.is_available():
        reason = "finds no GPU, or no driver that is new enough" if torch.version.cuda else "was built without CUDA"
        raise InputError(f"cannot use device '{device}': torch {torch.__version__} {reason}")
    if distributed and device == torch.device("cuda"):
        device = torch.device("cuda", get_local_gpu_index())
    if device.type != "cpu":
        accelerator = torch.accelerator.current_accelerator()
        device_count = torch.accelerator.device_count() if accelerator and accelerator.type == device.type else 0
        if (device.index or 0) >= device_count:
            raise InputError(f"cannot use device '{device}': torch finds {device_count} devices of type {device.type}")
    return device


def get_total_memory(device: torch.device) -> int:
    """Returns the bytes of memory of a GPU, or else the lower of the physical memory and the container's limit."""
    if device.type == "cuda":
        return torch.cuda.get_device_properties(device).total_memory
    limits = [os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE")]
    for path in _CGROUP_LIMIT_PATHS:
        with suppress(OSError, ValueError):  # the file is missing, or contains "max"
            limits.append(int(path.read_text()))
    return min(limits)


def require_memory(required_bytes: int, device: torch.device, remedy: str) -> None:
    """Raises `InputError`, with `remedy` as its advice, if `device` has less than `required_bytes` in total."""
    total_bytes = get_total_memory(device)
    if required_bytes > total_bytes:
        raise InputError(
            f"this job needs about {_format_bytes(required_bytes)}, and {device} has {_format_bytes(total_bytes)}; "
            f"{remedy}"
        )


def require_memory_to_read(num_readers: int, *sources: Source | None) -> None:
    """Raises `InputError` if `num_readers` processes cannot each read the plain text files among `sources`."""
    paths = [Path(source) for source in sources if isinstance(source, str | os.PathLike)]
    text_paths = [path for path in paths if path.is_file() and path.suffix.lower() in _PLAIN_TEXT_SUFFIXES]
    line_count = sum(map(_estimate_line_count, text_paths))
    remedy = f"that is only to read about {line_count:,} lines, so no setting helps; use fewer triples or more memory"
    require_memory(num_readers * _BYTES_PER_LINE * line_count, torch.device("cpu"), remedy)


def _estimate_line_count(path: Path) -> int:
    """Extrapolates from the start of the file, so that a file which is too large is rejected without being read."""
    with path.open("rb") as file:
        sample = file.read(_SAMPLE_BYTES)
    return sample.count(b"\n") * path.stat().st_size // max(len(sample), 1)


def require_memory_to_train(
    recipe: RecipeT, estimate_bytes: Callable[[RecipeT], int], device: torch.device, num_local_workers: int
) -> None:
    """Raises `InputError` if training would not fit on `device`. The message names the smallest change that would.

    Args:
        recipe: The settings to train with.
        estimate_bytes: Returns the memory that one worker needs with a recipe.
        device: The device of this worker.
        num_local_workers: The number of workers on this machine. They share the CPU's memory, but not a GPU's.
    """
    num_processes = num_local_workers if device.type == "cpu" else 1
    required_bytes = num_processes * estimate_bytes(recipe)
    total_bytes = get_total_memory(device)
    if required_bytes <= total_bytes:
        return
    remedies = _iterate_remedies(recipe, estimate_bytes, num_processes)
    sufficient_remedies = (remedy for remedy, reduced_bytes in remedies if reduced_bytes <= total_bytes)
    remedy = next(sufficient_remedies, "no lower dim is enough; use fewer triples or a larger machine")
    require_memory(required_bytes, device, remedy)


def _iterate_remedies(
    recipe: RecipeT, estimate_bytes: Callable[[RecipeT], int], num_processes: int
) -> Iterator[tuple[str, int]]:
    """Yields advice that reduces the memory of training, and the bytes then required. The smallest change is first."""
    mini_batch_recipe = dataclasses.replace(recipe, mini_batch=True)
    process_bytes = estimate_bytes(mini_batch_recipe)
    yield f"use mini-batches (--mini-batch), which need {_format_bytes(process_bytes)}", num_processes * process_bytes
    yield f"run fewer than {num_processes} processes on this machine", process_bytes

    mini_batch_advice = "" if recipe.mini_batch else " and use mini-batches (--mini-batch)"
    # Try each power of two below the recipe's `dim`, if it has that setting.
    dim = 1 << (vars(recipe).get("dim", 1) - 1).bit_length() >> 1
    while dim >= _MIN_SUGGESTED_DIM:
        reduced_bytes = num_processes * estimate_bytes(dataclasses.replace(mini_batch_recipe, **{"dim": dim}))
        advice = f"lower dim to {dim} (--dim){mini_batch_advice}, which needs {_format_bytes(reduced_bytes)}"
        yield advice, reduced_bytes
        dim //= 2


def _format_bytes(byte_count: int) -> str:
    return f"{byte_count / 2**30:,.1f} GiB"
