"""Times kgfast and its baselines in one process, on the same inputs.

Outputs and gradients are compared first. The timed calls of all implementations are then shuffled together.
"""

import random
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial
from typing import NamedTuple

import torch
from common.measurement import measure_copy_bandwidth, measure_matmul_fraction, measure_peak_bytes, measure_seconds
from common.records import Record
from torch import Tensor

KGFAST = "kgfast"
PASSES = ("forward", "forward and backward")
_MIN_RUNS = 3
# An implementation whose trial takes over this many times as long as another's is assumed to be the slower one.
_MAX_TRIAL_SLOWDOWN = 2

Implementation = Callable[[], Tensor]
TimedCall = Callable[[], object]


@dataclass(frozen=True)
class Case:
    """Several implementations of one computation.

    Attributes:
        name: The name of the case in the record.
        inputs: The tensors whose gradients are computed and compared.
        implementations: Functions that return the same tensor. One is named "kgfast". A baseline that has several
            variants names them "baseline/variant", and is reported by the fastest.
        traffic_bytes: For a memory-bound case, the minimum memory traffic of each of `PASSES`.
        weights: Tensors whose gradients are computed but not compared, as each implementation may have its own.
        update_weights: An optimiser step, timed with the backward pass. It takes the gradients of `weights`.
        compute_expected: Replaces kgfast's implementation in the comparison, if that computes a different function.
        tolerance: The limit on the relative difference from kgfast. The default depends on the dtype.
        profile_matmuls: Whether to report the fraction of kgfast's time that is spent in matrix products.
    """

    name: str
    inputs: Sequence[Tensor]
    implementations: dict[str, Implementation]
    traffic_bytes: tuple[int, int] | None = None
    weights: Sequence[Tensor] = ()
    update_weights: Callable[[Sequence[Tensor | None]], None] | None = None
    compute_expected: Implementation | None = None
    tolerance: float | None = None
    profile_matmuls: bool = False


class _Trial(NamedTuple):
    """The first measured call of an implementation."""

    seconds: float
    peak_bytes: int | None


def _strip_variant(name: str) -> str:
    return name.partition("/")[0]


def _run_forward_backward(case: Case, implementation: Implementation, grad_output: Tensor) -> Sequence[Tensor | None]:
    """Returns the output, then the gradients of `case.inputs`, then the gradients of `case.weights`."""
    output = implementation()
    grad_output = grad_output.to(output.dtype).view_as(output)
    gradients = torch.autograd.grad(output, [*case.inputs, *case.weights], grad_output, allow_unused=True)
    return output.detach(), *gradients


def _compare_baselines(case: Case, grad_output: Tensor) -> tuple[dict[str, float], dict[str, str]]:
    """Returns each baseline's largest relative difference from kgfast, and the error message of each that cannot run.

    Raises:
        AssertionError: A difference is not within the tolerance.
    """
    num_compared = 1 + len(case.inputs)
    compute_expected = case.compute_expected or case.implementations[KGFAST]
    expected_tensors = _run_forward_backward(case, compute_expected, grad_output)[:num_compared]
    # The baselines accumulate half-precision inputs in half precision, so their error is large at hubs.
    is_float32 = all(tensor.dtype == torch.float32 for tensor in case.inputs)
    tolerance = case.tolerance or (1e-3 if is_float32 else 0.25)

    differences = {}
    failures = {}
    for name, implementation in case.implementations.items():
        if name == KGFAST:
            continue
        try:
            actual_tensors = _run_forward_backward(case, implementation, grad_output)[:num_compared]
        except RuntimeError as error:
            failures[name] = str(error).strip().partition("\n")[0][:120]
            continue
        relative_errors = [
            (expected.float() - actual.view_as(expected)).norm() / expected.float().norm()
            for expected, actual in zip(expected_tensors, actual_tensors, strict=True)
        ]
        differences[name] = float(f"{float(torch.stack(relative_errors).max()):.1e}")
        if not differences[name] < tolerance:  # true for NaN
            raise AssertionError(
                f"{case.name}: kgfast and {name} differ by {differences[name]}, but the tolerance is {tolerance}"
            )
    return differences, failures


def _run_trial(call: TimedCall, device: torch.device) -> _Trial:
    outputs: list[object] = []  # keeps the output allocated until the peak is read
    durations: list[float] = []

    def time_and_keep_output() -> None:
        durations.append(measure_seconds(lambda: outputs.append(call()), device))

    peak_bytes = measure_peak_bytes(time_and_keep_output, device)
    return _Trial(durations[0], peak_bytes)


def _plan_run_counts(trials: dict[str, _Trial], max_runs: int, budget_seconds: float) -> dict[str, int]:
    """Returns the number of timed calls of each implementation: as many as fit in `budget_seconds`, up to `max_runs`.

    kgfast and any baseline that could be the fastest get at least `_MIN_RUNS`. A variant that is clearly slower than
    another variant of its baseline is omitted.
    """
    min_seconds: dict[str, float] = {}  # over the variants of each baseline
    for name, trial in trials.items():
        baseline = _strip_variant(name)
        min_seconds[baseline] = min(trial.seconds, min_seconds.get(baseline, trial.seconds))
    best_baseline_seconds = min((seconds for name, seconds in min_seconds.items() if name != KGFAST), default=0)

    run_counts = {}
    for name, trial in trials.items():
        if trial.seconds > _MAX_TRIAL_SLOWDOWN * min_seconds[_strip_variant(name)]:
            continue
        could_be_best = trial.seconds <= _MAX_TRIAL_SLOWDOWN * best_baseline_seconds
        min_runs = _MIN_RUNS if name == KGFAST or could_be_best else 1
        run_counts[name] = min(max_runs, max(int(budget_seconds / trial.seconds), min_runs))
    return run_counts


def _time_shuffled_calls(
    calls: dict[str, TimedCall], run_counts: dict[str, int], device: torch.device
) -> dict[str, list[float]]:
    """Returns the durations in seconds of `run_counts[name]` calls of each implementation."""
    durations: dict[str, list[float]] = {name: [] for name in run_counts}
    schedule = [name for name, run_count in run_counts.items() for _ in range(run_count)]
    # In a fixed order, the same implementation would always run after the one that evicts the most from the caches.
    for name in random.Random(0).sample(schedule, len(schedule)):
        durations[name].append(measure_seconds(calls[name], device))
    return durations


def _measure_pass(
    calls: dict[str, TimedCall], traffic_bytes: int | None, max_runs: int, budget_seconds: float, device: torch.device
) -> Record:
    """Times one of `PASSES`. The implementations are listed fastest first, each baseline by its fastest variant."""
    for name, call in calls.items():
        if "compile" in name:
            call()  # compiles it, which the trial must not include
    trials = {name: _run_trial(call, device) for name, call in calls.items()}
    durations = _time_shuffled_calls(calls, _plan_run_counts(trials, max_runs, budget_seconds), device)
    levels = torch.tensor([0.1, 0.5, 0.9])
    quantiles = {name: torch.tensor(seconds).quantile(levels) for name, seconds in durations.items()}
    medians = {name: values[1] for name, values in quantiles.items()}

    implementations: dict[str, Record] = {}
    for name in sorted(medians, key=lambda name: float(medians[name])):
        baseline, _, variant = name.partition("/")
        if baseline in implementations:
            continue
        peak_bytes = trials[name].peak_bytes
        implementations[baseline] = {
            "variant": variant or None,
            "runs": len(durations[name]),
            "ms": [float(f"{1000 * seconds:.4g}") for seconds in quantiles[name].tolist()],
            "peak_mb": None if peak_bytes is None else round(peak_bytes / 1e6, 1),
            "ratio": round(float(medians[name] / medians[KGFAST]), 2),
        }

    bandwidth_fraction = None
    if traffic_bytes:
        copy_bandwidth = measure_copy_bandwidth(device, torch.get_num_threads())
        bandwidth_fraction = round(traffic_bytes / float(medians[KGFAST]) / copy_bandwidth, 2)
    return {
        "bandwidth_fraction": bandwidth_fraction,
        "best_baseline": next((name for name in implementations if name != KGFAST), None),
        "implementations": implementations,
    }


def measure_case(case: Case, max_runs: int, budget_seconds: float = 0.5) -> Record:
    """Compares and times the implementations of `case`.

    For each of `PASSES` and each implementation, the result has the 10th, 50th and 90th percentile of the duration in
    `ms`, and the `ratio` of its median to kgfast's. `max_runs` and `budget_seconds` apply to each of those separately.
    """
    grad_output = torch.randn_like(case.implementations[KGFAST]())
    device = grad_output.device
    differences, failures = _compare_baselines(case, grad_output)

    def run_step(implementation: Implementation) -> object:
        tensors = _run_forward_backward(case, implementation, grad_output)
        if case.update_weights:
            return case.update_weights(tensors[1 + len(case.inputs) :])
        return tensors

    runnable = {name: implementation for name, implementation in case.implementations.items() if name not in failures}
    forward_calls = {name: torch.no_grad()(implementation) for name, implementation in runnable.items()}
    step_calls = {name: partial(run_step, implementation) for name, implementation in runnable.items()}

    result: Record = {"case": case.name, "differences": differences, "cannot_run": failures}
    passes = zip(PASSES, (forward_calls, step_calls), case.traffic_bytes or (None, None), strict=True)
    for pass_name, calls, traffic_bytes in passes:
        result[pass_name] = _measure_pass(calls, traffic_bytes, max_runs, budget_seconds, device)
        if case.profile_matmuls:
            result[pass_name]["matmul_fraction"] = measure_matmul_fraction(calls[KGFAST], device)
    return result
