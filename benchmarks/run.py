"""Runs a benchmark. `NAME --help` describes its protocol and its arguments.

Each benchmark is a module that defines `add_arguments(parser)` and `run_benchmark(arguments)`. Most of them write a
JSON record to benchmarks/results, with the commit and the hardware.
"""

import argparse
import importlib
import sys
from collections.abc import Sequence

# The module and the summary of each benchmark. A module is imported only when it is selected, because some need an
# optional library, and because this process's memory counts towards the peak of the commands that it starts.
BENCHMARKS = {
    "speed": ("speed.benchmark", "ops, layers and training steps, compared with PyG and torch"),
    "plot-speed": ("speed.plots", "redraws the plots of the committed speed records"),
    "reproduce": ("common.reproduce", "records an experiment of `kgfast reproduce`"),
    "paper-epochs": ("prediction.paper_epochs", "an epoch of each paper's model, native and reference"),
    "path-model": ("prediction.path_model", "accuracy and speed of the pretrained path model"),
    "daily-job": ("prediction.daily_job", "latency of `load`, `extend`, `predict` and `explain`"),
    "suggest": ("prediction.suggest", "precision of `suggest`"),
    "audit": ("prediction.audit", "detection of injected errors by `audit`"),
    "type-check": ("prediction.type_check", "rejection of ill-typed triples by `classify`"),
    "warm-start": ("prediction.warm_start", "training from a saved run, compared with training from scratch"),
    "text-alignment": ("alignment.text", "alignment by names and attribute values"),
    "match-confidence": ("alignment.confidence", "precision and recall of `match --min-score`"),
    "export-dbp15k": ("alignment.export_dbp15k", "writes DBP15K as input files for `kgfast align`"),
    "scale-prediction": ("scale.link_prediction", "time and memory of each job on up to 20 million triples"),
    "scale-baselines": ("scale.baselines", "training time, compared with PyTorch-BigGraph and PyKEEN"),
    "scale-alignment": ("scale.entity_alignment", "time and accuracy of alignment with candidate generation"),
}


def parse_arguments(command_line: Sequence[str]) -> argparse.Namespace:
    """Parses `NAME ...`. The result has the benchmark's own arguments, and its function as `run_benchmark`."""
    formatter = argparse.RawDescriptionHelpFormatter
    summaries = "\n".join(f"  {name:18}{summary}" for name, (_, summary) in BENCHMARKS.items())
    parser = argparse.ArgumentParser(
        usage="%(prog)s NAME ...", description=__doc__, epilog=f"benchmarks:\n{summaries}", formatter_class=formatter
    )
    parser.add_argument("name", choices=BENCHMARKS, metavar="NAME", help="one of the benchmarks below")
    name = parser.parse_args(command_line[:1] or ["--help"]).name

    module_name, _ = BENCHMARKS[name]
    module = importlib.import_module(module_name)
    parser = argparse.ArgumentParser(f"{parser.prog} {name}", description=module.__doc__, formatter_class=formatter)
    module.add_arguments(parser)
    parser.set_defaults(run_benchmark=module.run_benchmark)
    return parser.parse_args(command_line[1:])


def main() -> None:
    arguments = parse_arguments(sys.argv[1:])
    arguments.run_benchmark(arguments)


if __name__ == "__main__":
    main()
