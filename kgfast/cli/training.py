"""The commands `train`, `align` and `split`, which read a graph from files."""

import time
from pathlib import Path
from typing import Annotated

import typer
from typer import Argument, Option

import kgfast
from kgfast.cli import options
from kgfast.cli.output import check_table_path
from kgfast.data.splits import Split
from kgfast.train.task import find_best_epoch, get_validation_metric
from kgfast.train.workers import detect_workers


def train(
    out: options.OutputDirectory,
    triples: Annotated[Path | None, Argument(metavar="[TRIPLES]", help="The graph: head, relation, tail.")] = None,
    valid: Annotated[
        Path | None, Option(help="Validation triples, for early stopping. Default: a random sample.")
    ] = None,
    values: options.Values = None,
    start_run: Annotated[
        Path | None,
        Option("--from", help="A run to start from, with its weights, graph and settings. TRIPLES are added."),
    ] = None,
    model: Annotated[
        str | None,
        Option(help="auto (the default; an ensemble of dan and paths), dan, paths, lan, neighbor-t, mean or lstm."),
    ] = None,
    task: Annotated[
        str | None, Option(help="prediction (the default), or classification, for which --valid has labels.")
    ] = None,
    decoder: Annotated[str | None, Option(help="For auto and dan: complex (the default), distmult or transe.")] = None,
    recipe: Annotated[str | None, Option(help="The named settings to start from: default or paper.")] = None,
    config: options.Config = None,
    epochs: Annotated[int | None, Option(help="Train for this many epochs, without early stopping.")] = None,
    dim: options.Dim = None,
    mini_batch: options.MiniBatch = None,
    seed: options.Seed = 0,
    device: options.Device = "cpu",
    resume: options.Resume = False,
    overwrite: options.OverwriteRun = False,
) -> None:
    """Train a model for link prediction or triple classification."""
    start_time = time.perf_counter()
    predictor = kgfast.fit(
        triples,
        model=model,
        task=task,
        valid=valid,
        values=values,
        start=start_run,
        out=out,
        overwrite=overwrite,
        resume=resume,
        recipe=recipe,
        config=config,
        seed=seed,
        device=device,
        progress=True,
        distributed=True,
        decoder=decoder,
        epochs=epochs,
        dim=dim,
        mini_batch=mini_batch,
    )
    if not detect_workers().is_rank_zero:
        return
    _print_validation_result(predictor)
    typer.echo(f"Saved {predictor} to {out} after {time.perf_counter() - start_time:.0f} s")


def _print_validation_result(predictor: kgfast.Predictor) -> None:
    best = find_best_epoch(predictor.history)
    metric = get_validation_metric(best) if best else None
    if best is None or metric is None:
        return
    metric_name, metric_value = metric
    typer.echo(
        f"Kept epoch {best['epoch']} of {len(predictor.history)}, with validation {metric_name} {metric_value:.3f}"
    )
    mix = predictor.mix
    if mix and "auto" in mix:
        typer.echo(
            f"Validation {metric_name} of the path model alone: {mix['paths']:.3f}. "
            f"Of the ensemble, in which the path model has {mix['path_share']:.0%} of the weight: {mix['auto']:.3f}"
        )


def align(
    out: options.OutputDirectory,
    left: Annotated[
        Path | None, Argument(metavar="[LEFT]", help="Triples of one graph, or a DBP15K or OpenEA directory.")
    ] = None,
    right: Annotated[Path | None, Argument(metavar="[RIGHT]", help="Triples of the other graph.")] = None,
    pairs: Annotated[
        Path | None, Option(help="Entities known to be the same: left and right, owl:sameAs or SSSOM.")
    ] = None,
    left_values: options.LeftValues = None,
    right_values: options.RightValues = None,
    no_text: Annotated[bool, Option("--no-text", help="Use only graph structure and known pairs.")] = False,
    text_model: options.TextModel = None,
    bootstrap: options.Bootstrap = False,
    recipe: Annotated[str, Option(help="default, paper (decentRL's model) or gat (its baseline).")] = "default",
    config: options.Config = None,
    epochs: Annotated[int | None, Option(help="The number of passes over the known pairs.")] = None,
    dim: options.Dim = None,
    mini_batch: options.MiniBatch = None,
    seed: options.Seed = 0,
    device: options.Device = "cpu",
    resume: options.Resume = False,
    overwrite: options.OverwriteRun = False,
) -> None:
    """Train a model that matches the entities of two graphs, from their text, structure and any known pairs."""
    start_time = time.perf_counter()
    aligner = kgfast.align(
        left,
        right,
        pairs,
        left_values=left_values,
        right_values=right_values,
        text=not no_text,
        text_model=text_model,
        out=out,
        overwrite=overwrite,
        resume=resume,
        recipe=recipe,
        config=config,
        seed=seed,
        device=device,
        progress=True,
        distributed=True,
        bootstrap=bootstrap or None,
        epochs=epochs,
        dim=dim,
        mini_batch=mini_batch,
    )
    if not detect_workers().is_rank_zero:
        return
    typer.echo(f"Saved {aligner} to {out} after {time.perf_counter() - start_time:.0f} s")
    evidence = (
        "graph structure only" if aligner.text_weights is None else "text, and by graph structure if there is any"
    )
    typer.echo(f"Entities are matched by {evidence}")


def split(
    triples: Annotated[Path, Argument(metavar="TRIPLES", help="The graph: head, relation, tail.")],
    out: Annotated[Path, Option(help="The directory for train.tsv, valid.tsv, new.tsv and test.tsv.")],
    unseen: Annotated[float, Option(help="The fraction of the entities to hold out.")] = 0.1,
    test: Annotated[float, Option(help="The fraction of their triples to test on.")] = 0.2,
    task: Annotated[str, Option(help="prediction, or classification to add labels and false triples.")] = "prediction",
    seed: options.Seed = 0,
    overwrite: Annotated[bool, Option("--overwrite", help="Replace existing files.")] = False,
) -> None:
    """Split a graph so that the test set is about entities that are not seen in training."""
    for name in Split._fields:
        check_table_path(out / f"{name}.tsv", overwrite, triples)
    tables = kgfast.split(triples, unseen=unseen, test=test, task=task, seed=seed)
    tables.save(out, overwrite=overwrite)
    row_counts = ", ".join(f"{len(rows):,} rows in {name}.tsv" for name, rows in tables._asdict().items())
    typer.echo(f"Wrote to {out}: {row_counts}")
