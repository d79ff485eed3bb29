"""Builds kgfast for this machine's GPU and checks it there, with no network, in under ten minutes.

It runs the tests, compute-sanitizer and the benchmarks, and compares each speed with its floor.
The exit status is 0 if every step passed, whatever the speeds. Nothing is installed into the Python that runs this.
"""

import argparse
import asyncio
import importlib.util
import json
import os
import re
import shutil
import signal
import subprocess
import sys
import sysconfig
import time
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

ROOT = Path(__file__).resolve().parents[1]
SITE = ROOT / "build" / "gpu-check"
TOTAL_TIMEOUT_SECONDS = 570

PACKAGES = ["torch", "numpy", "pyarrow", "safetensors", "filelock", "typer", "rich", "jinja2"]
PACKAGES += ["scipy", "sparse_dot_topn", "anyascii"]
PACKAGES += ["pip", "scikit_build_core", "pybind11", "pytest", "torch_geometric"]
PROGRAMS = ["cmake", "ninja", "nvcc", "compute-sanitizer"]
OFFLINE_INSTALL_HINT = """Without a network, download them on a machine with the same Python, and copy them:
  there: pip download --dest wheels NAME ...
  here:  pip install --no-index --find-links wheels NAME ...
nvcc and compute-sanitizer are in the CUDA toolkit (set CUDA_HOME), and Python.h is in the system's python3-dev."""

# -P keeps the source directory, which has no compiled kernels, off sys.path.
PYTHON = [sys.executable, "-P"]
PYTEST = [*PYTHON, "-m", "pytest", "-q", "--tb=short", "-p", "no:cacheprovider"]
# The tests of file formats use no GPU, and import packages that this check does not require.
IGNORED_TESTS = [
    "--ignore",
    "tests/io",
    "--ignore",
    "tests/storage",
    "--ignore",
    "tests/data",
    "--ignore",
    "tests/rules",
]
PASSED_PATTERN = r"\b\d+ passed"  # pytest also succeeds when it skips everything

# For forward plus backward. Each case has its benchmark step and its minimum speed-up over PyG.
FLOORS = {"neighbor_attention": ("attention", 5)} | dict.fromkeys(
    ["GATConv", "GATv2Conv", "TransformerConv", "RGCNConv"], ("layers", 2)
)
ATTENTION_BANDWIDTH_FLOOR = 0.6


@dataclass(frozen=True)
class Step:
    name: str
    timeout: float
    command: list[str]
    required_output: str = ""
    environment: dict[str, str] = field(default_factory=dict)


def get_search_path() -> str:
    toolkits = filter(None, [os.environ.get("CUDA_HOME"), os.environ.get("CUDA_PATH"), "/usr/local/cuda"])
    return os.pathsep.join([sysconfig.get_path("scripts"), os.environ["PATH"], *(f"{root}/bin" for root in toolkits)])


def find_missing_requirements() -> list[str]:
    return [
        *(name for name in PACKAGES if not importlib.util.find_spec(name)),
        *(name for name in PROGRAMS if not shutil.which(name, path=get_search_path())),
        *([] if Path(sysconfig.get_path("include"), "Python.h").exists() else ["Python.h"]),
    ]


def query_gpu() -> tuple[str, int]:
    """Returns the GPU's architecture and bytes of memory, or `("", 0)`, which builds the default architectures."""
    code = "import torch; gpu = torch.cuda.get_device_properties(0); print(f'{gpu.major}{gpu.minor}', gpu.total_memory)"
    fields = subprocess.run([*PYTHON, "-c", code], capture_output=True, text=True, check=False).stdout.split()
    return (fields[0], int(fields[1])) if fields else ("", 0)


def build_test_steps() -> list[Step]:
    def build_test_step(name: str, *arguments: str) -> Step:
        return Step(name, 200, [*PYTEST, *arguments], PASSED_PATTERN, {"OMP_NUM_THREADS": "2"})

    def build_sanitizer_step(tool: str, test_filter: str) -> Step:
        sanitizer = ["compute-sanitizer", "--tool", tool, "--error-exitcode", "1", "--kernel-name", "kns=kgfast"]
        command = [*sanitizer, *PYTEST, "tests/ops", "-m", "cuda and not slow", "-k", test_filter]
        # Inside torch's pooled memory, a read past a tensor's end would not be detected.
        return Step(tool, 200, command, PASSED_PATTERN, {"OMP_NUM_THREADS": "2", "PYTORCH_NO_CUDA_MEMORY_CACHING": "1"})

    return [
        build_test_step("op-tests", "tests/ops", "-m", "cuda and not slow"),
        build_sanitizer_step(
            "memcheck", "(matches and reference and not float16) or wide_rows or no_edges or views or test_hubs or sort"
        ),
        build_sanitizer_step("racecheck", "wide_rows or test_hubs"),
        build_sanitizer_step("synccheck", "wide_rows or other_shapes or test_hubs or test_edge_scores"),
        build_test_step("pyg-tests", "tests/pyg", "-m", "cuda and not slow"),
        build_test_step(
            "job-tests", *IGNORED_TESTS, "--ignore=tests/ops", "--ignore=tests/pyg", "-m", "cuda and not slow"
        ),
        build_test_step("slow-tests", *IGNORED_TESTS, "-m", "cuda and slow"),
        Step("demo", 200, [*PYTHON, "-m", "kgfast", "demo", "--device", "cuda"], "", {"OMP_NUM_THREADS": "2"}),
    ]


def build_stages(output_directory: Path) -> list[list[Step]]:
    """The steps of one stage run concurrently. A benchmark has the GPU to itself."""
    architecture, memory = query_gpu()
    install = ["install", "--no-index", "--no-deps", "--no-build-isolation", "--target", str(SITE), "."]
    install += ["--config-settings", f"build-dir={SITE}-objects"]
    build_environment = {"KGFAST_CUDA": "ON", "KGFAST_CUDA_ARCHITECTURES": architecture, "CUDAFLAGS": "-lineinfo"}

    def build_benchmark_stage(name: str, timeout: float, arguments: str) -> list[Step]:
        command = [sys.executable, "benchmarks/run.py", "speed", "--device", "cuda", "--slow-baselines", "none"]
        command += ["--out", str(output_directory / f"{name}.json"), "--graph", "power-law-1m", *arguments.split()]
        return [Step(name, timeout, command)]

    # A large GPU's cache holds most of the smaller graph's values. PyG needs over 20 GB for the larger one.
    large_graph = "power-law-10m" if memory > 35e9 else ""
    return [
        [Step("build", 240, [*PYTHON, "-m", "pip", *install], environment=build_environment)],
        [Step("info", 30, [*PYTHON, "-m", "kgfast", "info", "--json"], '"cuda_usable": true')],
        build_test_steps(),
        build_benchmark_stage("attention", 80, f"{large_graph} --only neighbor_attention"),
        build_benchmark_stage("layers", 80, "--only pyg_layers rgcn_layer"),
        build_benchmark_stage(
            "others", 150, "--only neighbor_aggregate edge_scores segment_softmax info_nce dan_layer training_step"
        ),
        build_benchmark_stage("shapes", 60, "--only launch_shapes --width 32 128 512 --heads 1 8"),
    ]


async def run_step(step: Step, timeout: float, log: Path) -> str:
    """Returns "passed", or the reason for the failure."""
    modules = os.pathsep.join(filter(None, [str(SITE), os.environ.get("PYTHONPATH")]))
    environment = os.environ | {"PYTHONPATH": modules, "PATH": get_search_path(), "PYTHONUNBUFFERED": "1"}
    with log.open("w") as file:
        try:
            process = await asyncio.create_subprocess_exec(
                *step.command,
                cwd=ROOT,
                env=environment | step.environment,
                stdout=file,
                stderr=subprocess.STDOUT,
                start_new_session=True,
            )
        except OSError as error:
            return f"could not start: {error}"
        try:
            status = await asyncio.wait_for(process.wait(), timeout)
        except TimeoutError:
            return "timed out"
        finally:
            if process.returncode is None:
                os.killpg(process.pid, signal.SIGKILL)
                await process.wait()
    if status:
        return f"failed with status {status}"
    return "passed" if re.search(step.required_output, log.read_text(errors="replace")) else "did not run on the GPU"


async def run_stages(stages: list[list[Step]], output_directory: Path, deadline: float) -> bool:
    """Runs each step regardless of earlier failures, and rewrites the results after each."""
    results: dict[str, Any] = {}
    semaphore = asyncio.Semaphore(max((os.cpu_count() or 1) // 2, 1))

    async def run_and_record(step: Step) -> None:
        async with semaphore:
            start = time.monotonic()
            log = output_directory / f"{step.name}.log"
            outcome = await run_step(step, min(step.timeout, deadline - start), log)
        seconds = round(time.monotonic() - start, 1)
        tail = log.read_text(errors="replace").splitlines()[-25:]
        results[step.name] = {"outcome": outcome, "seconds": seconds, "output": tail}
        (output_directory / "results.json").write_text(json.dumps(results, indent=1) + "\n")
        print(f"{step.name:12}{seconds:6.0f} s  {outcome}", flush=True)

    for stage in stages:
        await asyncio.gather(*map(run_and_record, stage))
    return all(result["outcome"] == "passed" for result in results.values())


def _format_verdict(value: float | None, floor: float, unit: str) -> str:
    verdict = "NOT MEASURED" if value is None else f"{value:g}, {'met' if value >= floor else 'MISSED'}"
    return f"at least {floor:g} {unit}: {verdict}"


def report_floors(output_directory: Path) -> list[str]:
    """Returns a line for each floor and each shape that it was measured at."""
    lines = []
    for case, (step, floor) in FLOORS.items():
        record = output_directory / f"{step}.json"
        results = json.loads(record.read_text())["results"] if record.exists() else []
        for result in [entry for entry in results if entry["case"] == case] or [None]:
            metrics = result["forward and backward"] if result else {"implementations": {}, "bandwidth_fraction": None}
            name = f"{case} on {result['shape']['graph']}" if result else case
            speed_up = metrics["implementations"].get("PyG", {}).get("ratio")
            lines.append(f"{name}, {_format_verdict(speed_up, floor, 'times as fast as PyG')}")
            if step == "attention":
                fraction = metrics["bandwidth_fraction"]
                lines.append(f"{name}, {_format_verdict(fraction, ATTENTION_BANDWIDTH_FLOOR, 'of copy bandwidth')}")
    return lines


def main() -> None:
    deadline = time.monotonic() + TOTAL_TIMEOUT_SECONDS
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--out", type=Path, default=ROOT / "build" / "gpu-results", help="for results.json and logs")
    parser.add_argument("--only", nargs="+", metavar="STEP", help="run only these steps, after an incremental build")
    arguments = parser.parse_args()
    output_directory = arguments.out.resolve()
    stages = build_stages(output_directory)
    names = [step.name for stage in stages for step in stage]
    if arguments.only:
        if not {*arguments.only} <= {*names}:
            parser.error(f"the steps are: {' '.join(names)}")
        stages = [[step for step in stage if step.name in ("build", *arguments.only)] for stage in stages]
    missing = find_missing_requirements()
    if missing:
        print(
            f"Some steps will fail because these are missing: {', '.join(missing)}.\n{OFFLINE_INSTALL_HINT}", flush=True
        )
    output_directory.mkdir(parents=True, exist_ok=True)
    for name in names:
        (output_directory / f"{name}.json").unlink(missing_ok=True)
    shutil.rmtree(SITE, ignore_errors=True)
    passed = asyncio.run(run_stages(stages, output_directory, deadline))
    report = "\n".join(report_floors(output_directory)) + "\n"
    (output_directory / "floors.txt").write_text(report)
    print(f"{report}Results and logs are in {output_directory}")
    sys.exit(not passed)


if __name__ == "__main__":
    main()
