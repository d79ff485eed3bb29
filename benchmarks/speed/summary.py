"""Formats the results of the speed benchmark as text."""

from common.records import Record

from speed.harness import KGFAST, PASSES


def format_hardware(environment: Record) -> str:
    if environment["device"].startswith("cuda"):
        return environment["cuda_device"]
    return f"{environment['processor']}, {environment['cpu_isa']}, {environment['threads']} threads"


def format_label(result: Record) -> str:
    """Returns the name of the case, with the fields in which its shape differs from the base shape."""
    varied_fields = [f"{field} {value}" for field, value in result["varied"].items()]
    return ", ".join([result["case"], *varied_fields])


def get_best_baseline_ratio(pass_metrics: Record) -> float:
    """Returns the fastest baseline's time divided by kgfast's, or NaN if no baseline ran."""
    best_baseline = pass_metrics["best_baseline"]
    return pass_metrics["implementations"][best_baseline]["ratio"] if best_baseline else float("nan")


def _format_pass(pass_name: str, pass_metrics: Record) -> str:
    kgfast_metrics = pass_metrics["implementations"][KGFAST]
    costs = [f"{kgfast_metrics['ms'][1]:.2f} ms", f"{kgfast_metrics['peak_mb']} MB"]
    if pass_metrics["bandwidth_fraction"]:
        costs.append(f"{pass_metrics['bandwidth_fraction']:.0%} of copy bandwidth")
    if "matmul_fraction" in pass_metrics:
        costs.append(f"{pass_metrics['matmul_fraction']:.0%} in matrix products")

    speed_ups = []
    for name, metrics in pass_metrics["implementations"].items():
        if name != KGFAST:
            suffix = " (best)" if name == pass_metrics["best_baseline"] else ""
            speed_ups.append(f"{metrics['ratio']:.1f}x {name}{suffix}")
    prefix = "SLOWER " if get_best_baseline_ratio(pass_metrics) < 1 else ""
    return f"  {prefix}{pass_name}: {', '.join(costs)}; {', '.join(speed_ups)}"


def format_result(result: Record) -> str:
    """Returns a heading, a line per pass, and a line per baseline that cannot run."""
    lines = [format_label(result)]
    lines += [_format_pass(pass_name, result[pass_name]) for pass_name in PASSES]
    lines += [f"  {name} cannot run: {message}" for name, message in result["cannot_run"].items()]
    return "\n".join(lines)
