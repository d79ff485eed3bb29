"""The command `kgfast reproduce`. It imports `kgfast.experiments` lazily, because no other command needs it."""

import json
from pathlib import Path
from typing import Annotated, Any

import typer
from typer import Argument, Option

from kgfast.cli import options
from kgfast.cli.output import ALIGNMENT_COLUMNS, MATCHING_COLUMNS, print_metrics, print_prediction_result
from kgfast.errors import InputError, log
from kgfast.io.atomic import check_output_path, write_atomically
from kgfast.storage.saved_run import RECORD_FILE


def reproduce(
    experiment: Annotated[
        str | None, Argument(metavar="[EXPERIMENT]", help="The experiment or study to run. Omit it to list them all.")
    ] = None,
    data: Annotated[Path, Option(envvar="KGFAST_DATA", help="The directory of the data sets.")] = Path("data"),
    quick: Annotated[
        bool, Option("--quick", help="Train a smaller model for fewer epochs, on the full data set.")
    ] = False,
    model: Annotated[str | None, Option(help="A model that `kgfast train` accepts. Default: the paper's.")] = None,
    decoder: Annotated[str | None, Option(help="complex, distmult or transe. Default: the paper's.")] = None,
    recipe: Annotated[
        str | None, Option(help="paper for the paper's settings, or default for those of `kgfast train` and `align`.")
    ] = None,
    config: options.Config = None,
    epochs: Annotated[int | None, Option(help="Train for this number of epochs, without early stopping.")] = None,
    dim: options.Dim = None,
    bootstrap: options.Bootstrap = False,
    languages: Annotated[
        str | None, Option(help="For an alignment study: the language pairs, such as zh-en,fr-en. Default: all.")
    ] = None,
    seeds: Annotated[int | None, Option(help="For an alignment study: the number of seeds to average over.")] = None,
    seed: options.Seed = 0,
    device: options.Device = "cpu",
    out: Annotated[
        Path | None, Option(help="The output directory for the model, its checkpoints and record.json.")
    ] = None,
    resume: options.Resume = False,
    overwrite: options.OverwriteRun = False,
    as_json: options.AsJson = False,
) -> None:
    """Run an experiment from a paper, and print its metrics together with the published ones."""
    from kgfast.experiments import Study, load_catalogue, plots, runner

    entries = load_catalogue()
    if experiment is None:
        for listed_entry in entries.values():
            typer.echo(f"{listed_entry.name:22}{listed_entry.description}")
        return
    name = experiment.lower()
    if name not in entries:
        raise InputError(f"there is no experiment {experiment!r}; the experiments are {', '.join(entries)}")
    entry = entries[name]
    if entry.task != "alignment":
        _reject_flags(name, bootstrap=bootstrap or None, languages=languages, seeds=seeds)
    elif isinstance(entry, Study):
        _reject_flags(name, model=model, decoder=decoder, recipe=recipe)
    else:
        _reject_flags(name, model=model, decoder=decoder, languages=languages, seeds=seeds)
    if out is not None:
        record_path = out / (f"{name}.json" if isinstance(entry, Study) else RECORD_FILE)
        plot_path = out / f"{name}.png"
        check_output_path(record_path, overwrite or resume)
        if isinstance(entry, Study) and entry.plot:
            check_output_path(plot_path, overwrite or resume)

    run_options = runner.RunOptions(
        data_directory=data,
        quick=quick,
        model=model,
        recipe=recipe,
        config=config,
        settings={"decoder": decoder, "epochs": epochs, "dim": dim, "bootstrap": bootstrap or None},
        seed=seed,
        device=device,
        output_directory=out,
        resume=resume,
        overwrite=overwrite,
    )
    if isinstance(entry, Study):
        language_pairs = None if languages is None else _parse_language_pairs(languages)
        num_seeds = 1 if seeds is None else seeds
        record = runner.run_study(entry, run_options, language_pairs, num_seeds)
    else:
        record = runner.run_experiment(entry, run_options)

    if as_json:
        typer.echo(json.dumps(record))
    elif isinstance(entry, Study):
        typer.echo(f"{name} ({record['about']})")
        print_metrics(_format_recipe(record["runs"][-1]), record["rows"], record["columns"])
    else:
        _print_run(record)
        if entry.caveat:
            typer.echo(entry.caveat)
    if out is not None:
        if _should_write_results(record_path, overwrite):
            with write_atomically(record_path, overwrite=overwrite) as staged_path:
                staged_path.write_text(json.dumps(record, indent=1) + "\n", encoding="utf-8")
        if isinstance(entry, Study) and entry.plot and _should_write_results(plot_path, overwrite):
            plots.save_plot(entry, record["rows"], plot_path, overwrite)


def _should_write_results(path: Path, overwrite: bool) -> bool:
    """`--resume` may find the output of an earlier call, which is kept unless `overwrite` is true."""
    if path.exists() and not overwrite:
        log.warning("%s exists and was not updated; replace it with --overwrite", path)
        return False
    return True


def _reject_flags(experiment_name: str, **flags: Any) -> None:
    """Raises `InputError` if any of `flags` is not None."""
    for flag, value in flags.items():
        if value is not None:
            raise InputError(f"--{flag} does not apply to {experiment_name}")


def _parse_language_pairs(text: str) -> list[str]:
    """Splits `text` at commas and spaces. Blank text gives one empty name, which the runner reports as invalid."""
    return text.replace("_", "-").replace(",", " ").split() or [""]


def _format_recipe(record: dict[str, Any]) -> str:
    return f"Recipe {record['recipe']} at the {record['size']} size"


def _print_run(record: dict[str, Any]) -> None:
    """Prints an experiment's settings, its metrics and the published results."""
    settings = record["settings"]
    details = []
    decoder_or_model = settings.get("decoder", record.get("model"))
    if decoder_or_model:
        details.append(decoder_or_model)
    if settings.get("dim"):
        details.append(f"width {settings['dim']}")
    details.append(f"{len(record['history'])} epochs")
    if record["training_seconds"] is not None:
        details.append(f"{record['training_seconds']:.0f} s")
    changed_settings = "".join(f", {name} changed" for name in record["changed"])
    typer.echo(f"{record['experiment']} ({record['about']})")
    typer.echo(f"{_format_recipe(record)}{changed_settings}: {', '.join(details)}")

    published_rows = [(f"published: {system}", metrics) for system, metrics in record["published"].items()]
    if "model" in record:
        print_prediction_result(record["result"], published_rows)
    else:
        _print_alignment_metrics(record["result"], published_rows)


def _print_alignment_metrics(result: dict[str, Any], published_rows: list[tuple[str, dict[str, Any]]]) -> None:
    decoder_rows = [(f"kgfast, {decoder}", metrics) for decoder, metrics in result.items() if decoder != "unpaired"]
    print_metrics(f"All: {result['csls']['pairs']:,} test pairs", decoder_rows + published_rows, ALIGNMENT_COLUMNS)
    unseen_metrics = result["csls"]["unseen"]
    if unseen_metrics:
        unseen_rows = [(heading, metrics["unseen"]) for heading, metrics in decoder_rows]
        print_metrics(f"Unseen: {unseen_metrics['pairs']:,} test pairs", unseen_rows, ALIGNMENT_COLUMNS)
    if "unpaired" in result:
        unpaired_rows = []
        for min_score, metrics in result["unpaired"].items():
            heading = f"one-to-one, min_score {min_score}" if float(min_score) else "all matches"
            unpaired_rows.append((heading, metrics))
        print_metrics("All unpaired entities, with CSLS", unpaired_rows, MATCHING_COLUMNS)
