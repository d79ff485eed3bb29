"""Runs kgfast commands as child processes, and measures their time and peak memory. It needs Linux's /proc."""

import json
import multiprocessing
import os
import subprocess
import sys
import time
from collections.abc import Callable
from concurrent.futures import ProcessPoolExecutor, ThreadPoolExecutor
from contextlib import suppress
from pathlib import Path
from typing import Any

from common.measurement import ResultT, get_peak_gigabytes
from common.records import Record

_POLL_SECONDS = 0.05


def call_in_subprocess(function: Callable[..., ResultT], *args: Any) -> ResultT:
    """Returns `function(*args)` from a new process.

    This keeps the calling process small. A command that it starts inherits its peak resident set size.
    """
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as pool:
        return pool.submit(function, *args).result()


def _poll_private_peaks(pid: int, measure_children: bool) -> list[float]:
    """Returns the peak anonymous memory in GB of process `pid`, or of each of its children, once it has been reaped.

    Anonymous memory excludes mapped files.
    """
    peaks: dict[str, float] = {}
    with suppress(OSError):  # ends the loop when /proc/PID disappears
        while True:
            child_pids = Path(f"/proc/{pid}/task/{pid}/children").read_text().split()
            for measured_pid in child_pids if measure_children else [str(pid)]:
                with suppress(OSError, IndexError):  # a process that has exited has no status, or no RssAnon in it
                    status = Path(f"/proc/{measured_pid}/status").read_text()
                    kibibytes = int(status.split("RssAnon:")[1].split()[0])
                    peaks[measured_pid] = max(peaks.get(measured_pid, 0), kibibytes * 1024 / 1e9)
            time.sleep(_POLL_SECONDS)
    return list(peaks.values())


def measure_command(command_line: str, num_workers: int = 0) -> Record:
    """Runs `kgfast COMMAND_LINE`. With `num_workers`, torchrun starts that many single-threaded workers.

    Returns:
        The duration, the time to the first line of output, the peak resident memory, and the peak private memory of
        each process. If the command has `--json`, its output is the `result`.
    """
    command = [sys.executable]
    environment = dict(os.environ)
    if num_workers:
        command += ["-m", "torch.distributed.run", f"--nproc-per-node={num_workers}", "--master-addr=127.0.0.1"]
        environment["OMP_NUM_THREADS"] = "1"
    command += ["-m", "kgfast", *command_line.split()]

    start = time.perf_counter()
    with (
        subprocess.Popen(command, stdout=subprocess.PIPE, text=True, env=environment) as process,
        ThreadPoolExecutor() as pool,
    ):
        private_peaks = pool.submit(_poll_private_peaks, process.pid, num_workers > 0)
        output = process.stdout.readline()
        seconds_to_first_line = time.perf_counter() - start
        output += process.stdout.read()
        _, wait_status, usage = os.wait4(process.pid, 0)
        seconds = time.perf_counter() - start
    if wait_status:
        sys.exit(f"`kgfast {command_line}` failed with exit code {os.waitstatus_to_exitcode(wait_status)}")

    metrics = {
        "seconds": seconds,
        "seconds_to_first_line": seconds_to_first_line,
        "peak_gb": get_peak_gigabytes(usage),
        "private_gb": private_peaks.result(),
    }
    print(command_line, metrics, flush=True)
    if "--json" in command_line:
        metrics["result"] = json.loads(output)
    return metrics
