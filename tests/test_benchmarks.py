"""The benchmarks run, and their baselines compute the same results as kgfast. No test asserts on a real duration."""

import importlib
import json
from pathlib import Path

import pytest
import run
import torch
from common import measurement, records
from common.baseline_training import compute_filtered_mrr
from speed import benchmark, harness, launch_shapes, training_step
from speed.graphs import load_edges
from speed.ops import info_nce
from speed.shapes import Shape
from speed.summary import format_result

from kgfast import _native
from kgfast.data.edges import Adjacency

pytestmark = pytest.mark.filterwarnings("ignore:Sparse CSR tensor support")


@pytest.fixture(autouse=True)
def small_inputs(monkeypatch):
    monkeypatch.setattr(info_nce, "NUM_QUERIES", 16)
    monkeypatch.setattr(training_step, "NUM_GENERATED_ENTITIES", 40)
    monkeypatch.setattr(measurement, "_COPY_BYTES", 1024)


@pytest.mark.parametrize("name", run.BENCHMARKS)
def test_every_benchmark_imports_and_prints_its_help(name, capsys):
    with pytest.raises(SystemExit) as exit_info:
        run.parse_arguments([name, "--help"])
    module_name, _ = run.BENCHMARKS[name]
    assert exit_info.value.code == 0
    assert importlib.import_module(module_name).__doc__.splitlines()[0] in capsys.readouterr().out


def test_the_entry_point_lists_every_benchmark():
    root = Path(run.__file__).parent
    paths = [path for path in root.rglob("*.py") if "\ndef run_benchmark(" in path.read_text()]
    module_names = {".".join(path.relative_to(root).with_suffix("").parts) for path in paths}
    assert module_names == {module_name for module_name, _ in run.BENCHMARKS.values()}


@pytest.mark.parametrize("name", benchmark.OPS_AND_LAYERS)
@pytest.mark.parametrize("heads", [1, 4])
def test_every_baseline_agrees_with_kgfast(native, monkeypatch, name, heads):
    monkeypatch.setattr(torch, "compile", lambda function, **_: function)  # compiling would take minutes
    edges = load_edges("power-law-2k", None, native.device)
    for case in benchmark.OPS_AND_LAYERS[name].build_cases(Shape(heads=heads), edges, include_slow=True):
        result = harness.measure_case(case, max_runs=1)
        assert result["differences"]
        # `torch.sparse.mm` does not support `reduce` on CUDA.
        assert native.device.type == "cuda" or not result["cannot_run"]


def test_every_launch_shape_is_measured(native, monkeypatch):
    shifts = set()
    launch = _native.launch_kernel

    def record_shift_and_launch(*args, **kwargs):
        shifts.add(_native.group_size_shift)
        return launch(*args, **kwargs)

    monkeypatch.setattr(_native, "launch_kernel", record_shift_and_launch)
    edges = load_edges("power-law-2k", None, native.device)
    for case in launch_shapes.build_cases(Shape(), edges, include_slow=False):
        assert len(harness.measure_case(case, max_runs=1)["differences"]) == 4
    assert shifts == {-2, -1, 0, 1, 2}
    assert _native.group_size_shift == 0


def test_each_training_step_has_the_loss_of_the_reference_implementation(native):
    cases = training_step.build_cases(None, native.device)
    compared_names = {case.name for case in cases if harness.measure_case(case, max_runs=1)["differences"]}
    assert len(compared_names) == 9


def test_a_baseline_is_reported_by_its_fastest_variant_and_a_slower_kgfast_is_flagged(monkeypatch, tmp_path):
    x = torch.ones(3, requires_grad=True)
    fake_durations = []

    def make_implementation(seconds):
        def compute_output():
            fake_durations.append(seconds)
            return x * 2

        return compute_output

    def measure_fake_seconds(call, device):
        call()
        return fake_durations[-1]

    monkeypatch.setattr(harness, "measure_seconds", measure_fake_seconds)
    seconds_by_name = {"kgfast": 4.0, "a/slow": 3.0, "a/fast": 2.0, "b": 8.0}
    implementations = {name: make_implementation(seconds) for name, seconds in seconds_by_name.items()}
    case = harness.Case("case", [x], implementations | {"broken": lambda: x @ x[:2]})
    result = harness.measure_case(case, max_runs=5) | {"varied": {}, "allocator": "default"}

    baseline_metrics = result["forward"]["implementations"]["a"]
    assert result["forward"]["best_baseline"] == "a"
    assert (baseline_metrics["variant"], baseline_metrics["ratio"]) == ("fast", 0.5)
    assert "SLOWER" in format_result(result)
    assert "broken cannot run" in format_result(result)
    benchmark.save_results({"device": "cpu", **records.describe_environment()}, [result], tmp_path / "speed.json")
    assert json.loads((tmp_path / "speed.json").read_text())["results"] == [result]


def test_the_scores_of_a_baseline_are_ranked_with_filtering():
    triples = torch.tensor([[0, 0, 2], [0, 0, 1]])

    def score_by_id(entity, relation):
        return torch.arange(3.0).repeat(len(entity), 1)

    # The tail has rank 1, because entity 2 is filtered out. The head has rank 3.
    assert compute_filtered_mrr(score_by_id, triples[1:], Adjacency(triples, 3, 1)) == pytest.approx((1 + 1 / 3) / 2)


def test_the_peak_includes_memory_that_has_been_freed():
    assert 45e6 < measurement.measure_peak_bytes(lambda: torch.ones(12_500_000).sum(), torch.device("cpu")) < 70e6


def test_a_baseline_with_a_different_result_is_rejected():
    x = torch.ones(3, requires_grad=True)
    case = harness.Case("case", [x], {"kgfast": lambda: x * 2, "baseline": lambda: x + 1})
    with pytest.raises(AssertionError, match="differ"):
        harness.measure_case(case, max_runs=1)
