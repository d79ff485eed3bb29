"""Writes DBP15K as input files for `kgfast align`, in which neither the names nor the row order leak the alignment.

The files are left.tsv, right.tsv, known.tsv and test.tsv, and the test entities in test-left.txt and test-right.txt.
"""

import argparse
from pathlib import Path

from common.datasets import add_data_argument, write_tsv

from kgfast.experiments.datasets import LANGUAGE_PAIRS, AlignmentSplit, read_dbp15k


def write_split(split: AlignmentSplit, output_directory: Path) -> None:
    output_directory.mkdir(parents=True, exist_ok=True)
    for role in ("left", "right", "known", "test"):
        write_tsv(output_directory / f"{role}.tsv", getattr(split, role))
    for column, side in enumerate(("left", "right")):
        write_tsv(output_directory / f"test-{side}.txt", sorted([pair[column]] for pair in split.test))


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add_data_argument(parser)
    parser.add_argument("output_directory", type=Path)
    parser.add_argument("--languages", choices=LANGUAGE_PAIRS, default="zh-en")


def run_benchmark(arguments: argparse.Namespace) -> None:
    write_split(read_dbp15k(arguments.data, arguments.languages), arguments.output_directory)
