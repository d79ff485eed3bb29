"""The commands `match`, `embed`, `evaluate` and `report`."""

import json
from pathlib import Path
from typing import Annotated, Any

import torch
import typer
from typer import Argument, Option

import kgfast
from kgfast import Aligner, InputError, Predictor
from kgfast.cli import options
from kgfast.cli.loading import load_model, load_model_as, reject_flags
from kgfast.cli.output import check_table_path, print_alignment_result, print_prediction_result, write_table
from kgfast.io.atomic import check_output_path, write_atomically
from kgfast.io.table import IDENTITY_MIN_SCORE, write_npz, write_parquet
from kgfast.storage.saved_run import REPORT_FILE

_ARRAY_WRITERS = {".npz": write_npz, ".parquet": write_parquet}
_DECODER_HELP = "nearest, csls or sinkhorn. Sinkhorn assumes that entities match one to one."
_MIN_SCORE_HELP = f"Omit matches that score lower. Default: {IDENTITY_MIN_SCORE} for .nt and .sssom.tsv, else none."
_TEST_HELP = "Held-out triples or pairs, as for `evaluate`. Default: the run's validation triples."


def match(
    run: options.Run,
    left: Annotated[Path | None, Option(help="Names to match, one per line. Default: every unpaired entity.")] = None,
    right: Annotated[Path | None, Option(help="Candidates, one per line. Default: every unpaired entity.")] = None,
    decoder: Annotated[str, Option(help=_DECODER_HELP)] = "csls",
    top: Annotated[int, Option(help="The number of candidates for each entity.")] = 1,
    min_score: Annotated[float | None, Option(help=_MIN_SCORE_HELP)] = None,
    one_to_one: options.OneToOne = False,
    raw: Annotated[bool, Option("--raw", help="Output the decoder's raw score instead of the probability.")] = False,
    explain: Annotated[bool, Option("--explain", help="Add the texts and neighbours that support each match.")] = False,
    out: Annotated[
        Path | None, Option(help="A .tsv, .csv, .npz, .parquet, .nt or .sssom.tsv file. Default: standard output.")
    ] = None,
    overwrite: options.OverwriteFile = False,
    device: options.Device = "cpu",
) -> None:
    """List each left entity's best matches in the right graph, each with its probability."""
    check_table_path(out, overwrite, left, right, is_match_table=True)
    aligner = load_model_as(Aligner, run, device)
    table = aligner.match(
        left, right, decoder=decoder, top=top, min_score=min_score, one_to_one=one_to_one, raw=raw, explain=explain
    )
    write_table(table, out, overwrite, "matches")


def embed(
    run: options.Run,
    out: Annotated[Path, Option(help="A .npz or .parquet file, with names and vectors.")],
    overwrite: options.OverwriteFile = False,
) -> None:
    """Write every entity's embedding. For a run from `align`, the column sides gives each entity's graph."""
    write_arrays = _ARRAY_WRITERS.get(out.suffix.lower())
    if write_arrays is None:
        raise InputError(f"cannot write {out}: the name must end in .npz or .parquet")
    check_output_path(out, overwrite)
    if run.is_file():
        raise InputError(f"vectors need a run from `kgfast train` or `align`, and {run} is a file")
    model = kgfast.load(run)
    arrays: dict[str, Any]
    if isinstance(model, Predictor):
        arrays = {"names": model.entities, "vectors": model.embed().numpy()}
    else:
        entities = model.entities
        arrays = {
            "names": [name for names in entities.values() for name in names],
            "sides": [side for side, names in entities.items() for _ in names],
            "vectors": torch.cat([model.embed(side=side) for side in entities]).numpy(),
        }
    with write_atomically(out, overwrite=overwrite) as staged_path:
        write_arrays(arrays, staged_path)
    typer.echo(f"Wrote {len(arrays['names']):,} vectors of width {arrays['vectors'].shape[1]} to {out}", err=True)


def evaluate(
    run: options.RunOrTriples,
    test: Annotated[
        Path, Argument(metavar="TEST", help="Held-out triples, which may have labels, or pairs for a run from `align`.")
    ],
    known: options.KnownTriples = None,
    calibrate: options.Calibrate = None,
    decoder: options.PairDecoder = None,
    candidates: options.Candidates = None,
    min_score: options.MinScore = None,
    one_to_one: options.OneToOne = False,
    as_json: options.AsJson = False,
    device: options.Device = "cpu",
) -> None:
    """Evaluate a run on held-out data."""
    model = load_model(run, device)
    if isinstance(model, Predictor):
        reject_flags(model, {"--decoder": decoder, "--min-score": min_score, "--one-to-one": one_to_one or None})
        model = model if calibrate is None else model.calibrate(calibrate)
        result = model.evaluate(test, known=known, candidates=candidates or "all")
    else:
        reject_flags(model, {"--known": known, "--calibrate": calibrate})
        result = model.evaluate(
            test, decoder=decoder or "csls", candidates=candidates or "test", min_score=min_score, one_to_one=one_to_one
        )
    if as_json:
        typer.echo(json.dumps(result))
    elif isinstance(model, Predictor):
        print_prediction_result(result)
    else:
        print_alignment_result(result)


def report(
    run: options.RunOrTriples,
    test: Annotated[Path | None, Argument(metavar="[TEST]", help=_TEST_HELP)] = None,
    test_option: Annotated[Path | None, Option("--test", help="The same as TEST.")] = None,
    out: Annotated[
        Path | None, Option(help="A .html file. Default: RUN/report.html, or a file next to the triples.")
    ] = None,
    overwrite: options.OverwriteFile = False,
    known: options.KnownTriples = None,
    calibrate: options.Calibrate = None,
    decoder: options.PairDecoder = None,
    candidates: options.Candidates = None,
    values: options.Values = None,
    device: options.Device = "cpu",
) -> None:
    """Write one HTML page with a run's training curves, its accuracy by relation and by degree, and the baselines."""
    if test and test_option:
        raise InputError("give TEST or --test, not both")
    test = test or test_option
    if out is None:
        out = run.with_name(f"{run.stem}-{REPORT_FILE}") if run.is_file() else run / REPORT_FILE
    title = run.resolve().name
    model = load_model(run, device, values)
    if isinstance(model, Predictor):
        reject_flags(model, {"--decoder": decoder})
        model = model if calibrate is None else model.calibrate(calibrate)
        model.report(out, test, known=known, candidates=candidates or "all", title=title, overwrite=overwrite)
    else:
        reject_flags(model, {"--known": known, "--calibrate": calibrate})
        model.report(
            out, test, decoder=decoder or "csls", candidates=candidates or "test", title=title, overwrite=overwrite
        )
    typer.echo(f"Wrote the report to {out}", err=True)
