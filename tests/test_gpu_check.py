import asyncio
import json
import subprocess
import sys
import time

import pytest
from gpu_check import IGNORED_TESTS, PASSED_PATTERN, ROOT, Step, report_floors, run_stages


def build_python_command(code):
    return [sys.executable, "-c", code]


def test_a_failing_step_does_not_stop_later_steps(tmp_path):
    steps = [
        Step("crash", 60, build_python_command("raise SystemExit('broken')")),
        Step("hang", 0.2, build_python_command("import time; time.sleep(600)")),
        Step("missing", 60, [str(tmp_path / "no-such-tool")]),
        Step("skipped", 60, build_python_command("print('3 skipped')"), PASSED_PATTERN),
        Step("fine", 60, build_python_command("print('3 passed')"), PASSED_PATTERN),
    ]
    assert not asyncio.run(run_stages([steps[:1], steps[1:]], tmp_path, time.monotonic() + 600))
    results = json.loads((tmp_path / "results.json").read_text())
    assert [results[step.name]["outcome"].partition(":")[0] for step in steps] == [
        "failed with status 1",
        "timed out",
        "could not start",
        "did not run on the GPU",
        "passed",
    ]
    assert results["crash"]["output"] == ["broken"]
    assert asyncio.run(run_stages([steps[-1:]], tmp_path, time.monotonic() + 600))


def test_each_floor_is_met_missed_or_not_measured(tmp_path):
    def build_result(case, baselines, bandwidth_fraction=None):
        implementations = {name: {"ratio": ratio} for name, ratio in baselines.items()}
        metrics = {"implementations": implementations, "bandwidth_fraction": bandwidth_fraction}
        return {"case": case, "shape": {"graph": "g"}, "forward and backward": metrics}

    assert [line.endswith("NOT MEASURED") for line in report_floors(tmp_path)] == [True] * 6
    records = {
        "attention": [build_result("neighbor_attention", {"PyG": 5.0}, 0.59)],
        "layers": [
            build_result("GATConv", {"PyG": 1.9}),
            build_result("GATv2Conv", {"PyG": 2.1}),
            build_result("RGCNConv", {"x": 9}),
        ],
    }
    for name, results in records.items():
        (tmp_path / f"{name}.json").write_text(json.dumps({"results": results}))
    verdicts = [line.partition(": ")[2] for line in report_floors(tmp_path)]
    assert verdicts == ["5, met", "0.59, MISSED", "1.9, MISSED", "2.1, met", "NOT MEASURED", "NOT MEASURED"]


@pytest.mark.slow
def test_cuda_tests_are_collected_without_the_optional_packages():
    absent = dict.fromkeys(["pandas", "pyoxigraph", "pykeen", "matplotlib"])
    arguments = ["--co", "-q", "-m", "cuda", *IGNORED_TESTS]
    collect = f"import sys, pytest; sys.modules.update({absent}); sys.exit(pytest.main({arguments}))"
    process = subprocess.run(
        [sys.executable, "-P", "-c", collect], cwd=ROOT, capture_output=True, text=True, check=False
    )
    assert process.returncode == 0 and "tests/prediction/" in process.stdout, process.stdout[-2000:]
