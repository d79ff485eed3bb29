"""Measures time, peak memory and memory bandwidth."""

import ctypes
import functools
import platform
import re
import resource
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any, TypeVar

import torch

ResultT = TypeVar("ResultT")

CPU = torch.device("cpu")
_COPY_BYTES = 1 << 29
_MATMUL_OPS = ("aten::mm", "aten::addmm", "aten::addmm_", "aten::bmm", "aten::mv")


def time_call(function: Callable[..., ResultT], *args: Any, **kwargs: Any) -> tuple[ResultT, float]:
    """Returns `function(*args, **kwargs)` and its duration in seconds. It does not synchronise with a GPU."""
    start = time.perf_counter()
    result = function(*args, **kwargs)
    return result, time.perf_counter() - start


def measure_seconds(function: Callable[[], object], device: torch.device) -> float:
    """Returns the duration of `function`, including the work that it queues on `device`."""
    synchronize = torch.cuda.synchronize if device.type == "cuda" else lambda: None
    synchronize()
    start = time.perf_counter()
    function()
    synchronize()
    return time.perf_counter() - start


def measure_peak_bytes(function: Callable[[], object], device: torch.device) -> int | None:
    """Returns the peak memory that `function` adds, including its result.

    On a GPU this is the allocator's count. On a CPU it is the resident set size, or None without glibc.
    """
    if device.type == "cuda":
        torch.cuda.reset_peak_memory_stats(device)
        initial_bytes = torch.cuda.memory_allocated(device)
        function()
        return torch.cuda.max_memory_allocated(device) - initial_bytes
    if platform.libc_ver()[0] != "glibc":
        function()
        return None
    ctypes.CDLL(None).malloc_trim(0)  # reuse of freed pages that are still resident would not be counted
    Path("/proc/self/clear_refs").write_text("5")  # resets VmHWM
    initial_bytes = _read_peak_resident_bytes()
    _result = function()  # stays allocated until VmHWM is read, because Linux updates VmHWM lazily
    return _read_peak_resident_bytes() - initial_bytes


def _read_peak_resident_bytes() -> int:
    return 1024 * int(re.search(r"VmHWM:\s*(\d+)", Path("/proc/self/status").read_text())[1])


def get_peak_gigabytes(usage: resource.struct_rusage) -> float:
    """Returns the peak resident set size in `usage`, which Linux reports in KiB."""
    return usage.ru_maxrss * 1024 / 1e9


def measure_matmul_fraction(function: Callable[[], object], device: torch.device) -> float:
    """Returns the fraction of `function`'s time that torch's profiler attributes to matrix products, in three calls."""
    with torch.profiler.profile() as profile:
        total_seconds = sum(measure_seconds(function, device) for _ in range(3))
    events = [event for event in profile.key_averages() if event.key in _MATMUL_OPS]
    if device.type == "cpu":
        matmul_microseconds = sum(event.self_cpu_time_total for event in events)
    else:
        matmul_microseconds = sum(event.self_device_time_total for event in events)
    return round(matmul_microseconds / 1e6 / total_seconds, 2)


@functools.cache
def measure_copy_bandwidth(device: torch.device, num_threads: int) -> float:
    """Returns the bytes read and written per second by the fastest of five large copies.

    `num_threads` must be torch's current thread count. It serves only as a cache key.
    """
    source, target = torch.ones(2, _COPY_BYTES // 4, device=device)
    return 2 * _COPY_BYTES / min(measure_seconds(lambda: target.copy_(source), device) for _ in range(5))
