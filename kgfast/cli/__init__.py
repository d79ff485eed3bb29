"""The `kgfast` command."""

import json
import logging
import os
import sys
from pathlib import Path

import torch
import typer

import kgfast
from kgfast.cli import demo, extend, inference, options, reproduce, runs, training
from kgfast.errors import InputError
from kgfast.io.table import escape_control_characters
from kgfast.train.workers import detect_workers


def info(as_json: options.AsJson = False) -> None:
    """Show which kernel backends are available on this machine, and why the others are not."""
    backend = kgfast.backend_info()
    if as_json:
        typer.echo(json.dumps({"version": kgfast.__version__, **backend}))
        return
    cpu_kernels = f"{backend['cpu_isa']} (this machine supports {', '.join(backend['cpu_isas'])})"
    lines = {
        "kgfast": f"{kgfast.__version__}, on torch {backend['torch']}",
        "CPU kernels": cpu_kernels
        if backend["native"]
        else f"none, so ops run on plain torch: {backend['native_reason']}",
        "Threads": backend["threads"],
        "CUDA kernels": f"compiled for {', '.join(backend['cuda_architectures'])}"
        if backend["cuda_compiled"]
        else "not compiled",
        "CUDA": f"usable, on {backend['cuda_device']}"
        if backend["cuda_usable"]
        else f"not usable: {backend['cuda_reason']}",
    }
    for heading, text in lines.items():
        typer.echo(f"{heading:14}{text}")


app = typer.Typer(
    help="Link prediction, auditing and entity alignment for knowledge graphs.",
    no_args_is_help=True,
    add_completion=False,
    pretty_exceptions_enable=False,
    context_settings={"help_option_names": ["-h", "--help"]},
)
for command in (
    demo.demo,
    training.train,
    extend.extend,
    inference.predict,
    inference.suggest,
    inference.audit,
    inference.similar,
    inference.classify,
    training.align,
    runs.match,
    runs.embed,
    runs.evaluate,
    runs.report,
    training.split,
    reproduce.reproduce,
    info,
):
    app.command()(command)


class _EscapingFormatter(logging.Formatter):
    def format(self, record: logging.LogRecord) -> str:
        return escape_control_characters(super().format(record))


def main() -> None:
    # Page faults take up to a third of a training step, so enable huge pages before torch allocates its first tensor.
    if Path("/sys/kernel/mm/transparent_hugepage").exists():
        os.environ.setdefault("THP_MEM_ALLOC_ENABLE", "1")
    handler = logging.StreamHandler()
    handler.setFormatter(_EscapingFormatter("Warning: %(message)s"))
    logging.basicConfig(handlers=[handler], level=logging.WARNING if detect_workers().is_rank_zero else logging.ERROR)
    try:
        app(prog_name="kgfast")
    except OSError as error:
        sys.exit(
            escape_control_characters(
                f"Error: {error.filename}: {error.strerror}" if error.filename else f"Error: {error}"
            )
        )
    except (InputError, FloatingPointError, torch.OutOfMemoryError, torch.AcceleratorError) as error:
        sys.exit(escape_control_characters(f"Error: {error}"))
    except MemoryError:
        sys.exit("Error: out of memory")
