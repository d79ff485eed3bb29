"""Readers of input files and writers of result tables."""

from kgfast.io.columns import LABELLED, PAIRS, QUERIES, REMOVALS, TRIPLES, VALUES
from kgfast.io.rows import Rows, Source, read_names, read_rows
from kgfast.io.table import Table

__all__ = [
    "LABELLED",
    "PAIRS",
    "QUERIES",
    "REMOVALS",
    "TRIPLES",
    "VALUES",
    "Rows",
    "Source",
    "Table",
    "read_names",
    "read_rows",
]
