"""Writes the JSON records in benchmarks/results, each with a description of the machine and the commit."""

import json
import platform
import subprocess
from collections.abc import Callable
from pathlib import Path
from typing import Any

import kgfast

Record = dict[str, Any]

RESULTS_DIRECTORY = Path(__file__).resolve().parents[1] / "results"


def describe_environment() -> Record:
    return {
        "commit": _describe_commit(),
        "processor": _describe_processor(),
        "python": platform.python_version(),
        **kgfast.backend_info(),
    }


def _describe_commit() -> str | None:
    command = ["git", "-C", str(Path(__file__).parent), "describe", "--always", "--dirty"]
    try:
        return subprocess.run(command, capture_output=True, text=True, check=True).stdout.strip()
    except (OSError, subprocess.CalledProcessError):
        return None


def _describe_processor() -> str:
    cpuinfo_path = Path("/proc/cpuinfo")
    lines = cpuinfo_path.read_text().splitlines() if cpuinfo_path.exists() else []
    fields = {}
    for line in lines:
        key, _, value = line.partition(":")
        fields[key.strip()] = value.strip()
    if "model name" not in fields:
        return platform.processor() or platform.machine()
    return f"{fields['model name']} (family {fields.get('cpu family')}, model {fields.get('model')})"


def _round_floats(value: Any) -> Any:
    if isinstance(value, dict):
        return {key: _round_floats(item) for key, item in value.items()}
    if isinstance(value, list):
        return [_round_floats(item) for item in value]
    return round(value, 4) if isinstance(value, float) else value


def get_record_path(group: str, name: str) -> Path:
    return RESULTS_DIRECTORY / group / f"{name}.json"


def save_record(group: str, name: str, record: Record) -> None:
    """Writes `record` with one line per top-level key, and with floats rounded to four decimals."""
    path = get_record_path(group, name)
    path.parent.mkdir(parents=True, exist_ok=True)
    lines = [f" {json.dumps(key)}: {json.dumps(value)}" for key, value in _round_floats(record).items()]
    path.write_text("{\n" + ",\n".join(lines) + "\n}\n")


def record_measurement(group: str, name: str, measure: Callable[..., Record], *args: Any) -> None:
    """Prints `measure(*args)` and saves it as the record `group/name`."""
    environment = describe_environment()  # first, because the commit can change during a long measurement
    metrics = measure(*args)
    print(_round_floats(metrics))
    save_record(group, name, {"environment": environment, **metrics})
