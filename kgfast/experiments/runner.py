"""Runs an experiment or a study, and returns its record. docs/reproducing.md describes the protocols."""

import dataclasses
import sys
import time
from collections.abc import Sequence
from dataclasses import dataclass
from itertools import product
from pathlib import Path
from typing import Any, NamedTuple

import torch

import kgfast
from kgfast._checks import as_choice, as_count
from kgfast.alignment.decoders import MATCH_DECODERS, CosineMatrix, rank_pairs
from kgfast.data.ranks import compute_rank_metrics
from kgfast.errors import InputError, log
from kgfast.experiments import Experiment, PublishedResults, Record, Study, Variant, load_catalogue, plots
from kgfast.experiments.datasets import DATASETS, NameRows, read_dbp15k, read_split
from kgfast.prediction.models import MODELS
from kgfast.train.recipes import Recipe, resolve_overrides, resolve_recipe

# The values of `min_score` at which matches among all unpaired entities are evaluated.
_MIN_SCORES = (0.0, 0.5, 0.9)


@dataclass(frozen=True, kw_only=True)
class RunOptions:
    """The flags of `kgfast reproduce`."""

    data_directory: Path
    quick: bool
    model: str | None
    recipe: str | None
    config: Path | None
    settings: dict[str, Any]
    seed: int
    device: str
    output_directory: Path | None
    resume: bool
    overwrite: bool


class _RunResult(NamedTuple):
    model: kgfast.Aligner | kgfast.Predictor
    # Values of `time.perf_counter`.
    training_start_time: float
    training_end_time: float
    measurements: Record  # the record's task-specific keys


def run_experiment(
    experiment: Experiment, options: RunOptions, evaluations: Sequence[str] = (*MATCH_DECODERS, "unpaired")
) -> Record:
    """Trains and evaluates one model, and returns its record.

    `evaluations` applies only to alignment. It may contain names of match decoders, "unpaired" and "layers".
    """
    # An alignment experiment has recipes, but no choice of model.
    model_name = as_choice("model", options.model or experiment.models[0], MODELS) if experiment.models else None
    recipes = experiment.build_recipes(model_name, options.quick)
    recipe_name = options.recipe or ("paper" if "paper" in recipes else "default")
    user_overrides = resolve_overrides(recipes, recipe_name, options.config, options.settings)
    base_recipe = experiment.get_base_recipes(model_name)[recipe_name]
    experiment_overrides = _diff_settings(recipes[recipe_name], base_recipe)
    training_arguments = {
        **experiment_overrides,
        **user_overrides,
        "seed": options.seed,
        "device": options.device,
        "out": options.output_directory,
        "resume": options.resume,
        "overwrite": options.overwrite,
        "recipe": recipe_name,
        "progress": True,
    }
    if options.quick and recipe_name == "default":
        log.warning("--quick has no effect on the default recipe")

    if model_name is None:
        run = _run_alignment(experiment, options.data_directory, evaluations, training_arguments)
    else:
        run = _run_prediction(experiment, options.data_directory, model_name, training_arguments)

    trained_recipe = run.model.recipe
    # Training sets `mini_batch` to a boolean. The papers train on the full graph, so False is not a change.
    changed_settings = _diff_settings(trained_recipe, dataclasses.replace(recipes[recipe_name], mini_batch=False))
    changed_settings.pop("decoder", None)
    is_timed = not options.resume  # the time before a run was interrupted is unknown
    return {
        "experiment": experiment.name,
        "about": experiment.description,
        **({"model": model_name} if model_name else {}),
        "recipe": recipe_name,
        "size": "quick" if options.quick and recipe_name != "default" else "full",
        "changed": changed_settings,
        "settings": dataclasses.asdict(trained_recipe),
        "seed": run.model.seed,
        "kgfast": kgfast.__version__,
        "device": str(torch.device(options.device)),
        "backend": kgfast.backend_info(),
        "training_seconds": round(run.training_end_time - run.training_start_time, 1) if is_timed else None,
        "total_seconds": round(time.perf_counter() - run.training_start_time, 1) if is_timed else None,
        "history": run.model.history,
        **run.measurements,
        "published": _select_published_results(experiment, getattr(trained_recipe, "decoder", "")),
    }


def _diff_settings(recipe: Recipe, base_recipe: Recipe) -> dict[str, Any]:
    """Returns the settings of `recipe` whose values differ from those of `base_recipe`."""
    return {name: value for name, value in dataclasses.asdict(recipe).items() if value != getattr(base_recipe, name)}


def _select_published_results(experiment: Experiment, decoder: str) -> PublishedResults:
    """Returns the published results, except those named "SYSTEM + DECODER" for a decoder other than `decoder`."""
    selected_results = {}
    for system, metrics in experiment.published.items():
        _, _, system_decoder = system.partition(" + ")
        if system_decoder in ("", decoder):
            selected_results[system] = metrics
    return selected_results


def _run_prediction(
    experiment: Experiment, data_directory: Path, model_name: str, training_arguments: dict[str, Any]
) -> _RunResult:
    """Trains and evaluates a link prediction or triple classification model."""
    dataset = DATASETS[experiment.data]
    split = read_split(dataset, data_directory, experiment.subset, experiment.is_open)
    start_time = time.perf_counter()
    trained_entities = {name for triple in split.train for name in triple[::2]}
    valid = [triple for triple in split.valid if trained_entities.issuperset(triple[::2])]
    predictor = kgfast.fit(split.train, model_name, task=experiment.task, valid=valid, **training_arguments)
    end_time = time.perf_counter()

    if split.new:
        # decentRL's protocol encodes all entities on the extended graph. In LAN's, trained entities are unchanged.
        predictor = predictor.extend(split.new, refresh=experiment.is_open)
    if experiment.task == "classification":
        # Calibrate again on all validation triples, including those whose entities have just been added.
        result = predictor.calibrate(split.valid).evaluate(split.test)
    else:
        candidates = "trained" if dataset.is_ookb else "all"
        result = predictor.evaluate(split.test, known=split.valid, candidates=candidates)

    num_added = len(predictor.entities) - len(trained_entities)
    measurements: Record = {"entities": {"trained": len(trained_entities), "added": num_added}}
    if predictor.mix:
        measurements["mix"] = predictor.mix
    measurements["result"] = result
    return _RunResult(predictor, start_time, end_time, measurements)


def _run_alignment(
    experiment: Experiment, data_directory: Path, evaluations: Sequence[str], training_arguments: dict[str, Any]
) -> _RunResult:
    """Trains an aligner on DBP15K without text, and runs each of `evaluations`."""
    split = read_dbp15k(data_directory, experiment.subset, experiment.is_open)
    start_time = time.perf_counter()
    aligner = kgfast.align(split.left, split.right, split.known, text=False, **training_arguments)
    end_time = time.perf_counter()

    if experiment.is_open:
        aligner = aligner.extend(split.new_left, split.new_right, refresh=True)
    result: dict[str, Any] = {
        decoder: aligner.evaluate(split.test, decoder=decoder) for decoder in MATCH_DECODERS if decoder in evaluations
    }
    if "unpaired" in evaluations and aligner.is_calibrated:
        result["unpaired"] = {}
        for min_score in _MIN_SCORES:
            metrics = aligner.evaluate(split.test, candidates="unpaired", min_score=min_score, one_to_one=min_score > 0)
            result["unpaired"][str(min_score)] = metrics
    if "layers" in evaluations:
        result["layers"] = _evaluate_layers(aligner, split.test)
    return _RunResult(aligner, start_time, end_time, {"result": result})


def _evaluate_layers(aligner: kgfast.Aligner, test_pairs: NameRows) -> list[dict[str, float]]:
    """Returns CSLS ranking metrics for each block of `dim` channels in the embeddings, which is one layer's output."""
    recipe = aligner.recipe
    # Both are `[len(test_pairs), num_blocks * dim]`, and row i on the left matches row i on the right.
    left_embeddings = aligner.embed([pair[0] for pair in test_pairs], side="left")
    right_embeddings = aligner.embed([pair[1] for pair in test_pairs], side="right")
    row_index = torch.arange(len(test_pairs))
    index_pairs = row_index.expand(2, -1).T
    left_blocks = left_embeddings.split(recipe.dim, 1)
    right_blocks = right_embeddings.split(recipe.dim, 1)
    metrics_by_block = []
    for left_block, right_block in zip(left_blocks, right_blocks, strict=True):
        cosines = CosineMatrix(left_block, row_index, right_block, row_index, recipe.csls_neighbors)
        ranks = rank_pairs(cosines, index_pairs, "csls")
        metrics_by_block.append(compute_rank_metrics(ranks, 0))
    return metrics_by_block


def run_study(study: Study, options: RunOptions, language_pairs: Sequence[str] | None, num_seeds: int) -> Record:
    """Runs each variant on each experiment with `num_seeds` seeds, and returns the study's record.

    `language_pairs` selects experiments by subset. Each run is saved in a subdirectory of `options.output_directory`.
    """
    experiments = _select_experiments(study, language_pairs)
    variants = _select_variants(study, options.model)
    num_runs = len(experiments) * len(variants) * as_count("seeds", num_seeds, maximum=100)
    evaluations = ("csls", "layers") if study.rows == "layers" else ("csls",)

    records: list[Record] = []
    trials = []
    for base_experiment, (heading, variant) in product(experiments, variants.items()):
        experiment = load_catalogue()[f"open-{base_experiment.name}"] if variant.is_open else base_experiment
        assert isinstance(experiment, Experiment)
        for seed in range(options.seed, options.seed + num_seeds):
            run_options = dataclasses.replace(
                options,
                model=variant.model,
                recipe=variant.recipe or options.recipe,
                settings=options.settings | variant.settings,
                seed=seed,
            )
            run_name = _format_run_name(experiment, variant, run_options)
            print(f"Run {len(records) + 1} of {num_runs}: {run_name}", file=sys.stderr)
            if options.output_directory is not None:
                run_options = dataclasses.replace(run_options, output_directory=options.output_directory / run_name)
            records.append(run_experiment(experiment, run_options, evaluations))
        trials.append(plots.Trial(experiment, heading, variant, records[-num_seeds:]))
    return {"experiment": study.name, "about": study.description, **plots.build_table(study, trials), "runs": records}


def _select_experiments(study: Study, language_pairs: Sequence[str] | None) -> list[Experiment]:
    """Returns the study's experiments on `language_pairs`, without repeats, or all of them for None."""
    if language_pairs is None:
        return study.experiments
    experiments_by_subset = {experiment.subset: experiment for experiment in study.experiments}
    subsets = dict.fromkeys(as_choice("languages", pair, experiments_by_subset) for pair in language_pairs)
    return [experiments_by_subset[subset] for subset in subsets]


def _select_variants(study: Study, model_name: str | None) -> dict[str, Variant]:
    """Returns the study's variants, or a single variant for `model_name`."""
    if model_name is None:
        return study.variants
    if study.plot:  # a plot needs all the variants, whereas a table can show a single model
        raise InputError(f"{study.name} compares a fixed set of models, so --model does not apply")
    model_name = as_choice("model", model_name, MODELS)
    return {model_name: study.variants.get(model_name, Variant(model=model_name))}


def _format_run_name(experiment: Experiment, variant: Variant, options: RunOptions) -> str:
    """Returns a run's directory name. It does not depend on the study, so one study can reuse another's runs."""
    if experiment.task == "alignment":
        recipe_name = options.recipe or "paper"
        recipes = experiment.build_recipes(None, options.quick)
        dim = resolve_recipe(recipes, recipe_name, options.config, options.settings).dim
        prefix = f"{experiment.name}-{recipe_name}"
        settings = {"dim": dim} | variant.settings | {"seed": options.seed}
    else:
        prefix = f"{experiment.name}-{options.model}"
        settings = variant.settings
    return prefix + "".join(f"-{name}-{value}".lower() for name, value in settings.items())
