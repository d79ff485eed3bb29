"""Records an experiment of `kgfast reproduce`, with its hardware, commit and peak memory.

The record is NAME.json in benchmarks/results/prediction or benchmarks/results/alignment.
"""

import argparse
import json
import resource
import subprocess
import sys

from common.measurement import get_peak_gigabytes
from common.records import describe_environment, save_record


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("name", help="the name of the record")
    parser.add_argument("experiment", help="an experiment or a study that `kgfast reproduce` lists")
    parser.add_argument("options", nargs=argparse.REMAINDER, help="passed to `kgfast reproduce`")


def run_benchmark(arguments: argparse.Namespace) -> None:
    environment = describe_environment()
    command = [sys.executable, "-P", "-m", "kgfast", "reproduce", arguments.experiment, *arguments.options, "--json"]
    record = json.loads(subprocess.run(command, stdout=subprocess.PIPE, check=True).stdout)
    peak_gb = get_peak_gigabytes(resource.getrusage(resource.RUSAGE_CHILDREN))

    is_study = "runs" in record
    runs = record["runs"] if is_study else [record]
    for run in runs:
        del run["backend"]  # `environment` has it
        if is_study:
            run["epochs"] = len(run.pop("history"))
    group = "alignment" if "dbp15k" in runs[-1]["experiment"] else "prediction"
    save_record(group, arguments.name, {"environment": environment, "peak_gb": peak_gb, **record})
