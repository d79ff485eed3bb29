"""`kgfast.fit`, which trains a predictor, and `kgfast.from_triples`, which makes one with pretrained weights."""

import dataclasses
import os
from collections.abc import Container
from copy import copy
from functools import partial
from pathlib import Path
from typing import Any

import torch

from kgfast._checks import as_choice, as_seed
from kgfast._torch_state import use_default_torch_modes, use_seed
from kgfast.data import KnowledgeGraph
from kgfast.data.edges import Adjacency
from kgfast.data.knowledge_graph import deduplicate_triples, is_among
from kgfast.data.labels import LabelledTriples
from kgfast.data.splits import TASKS
from kgfast.data.values import Values
from kgfast.errors import InputError, log
from kgfast.io import Source
from kgfast.prediction.calibration import ScoreCalibrator, fit_calibrator
from kgfast.prediction.classify import ClassificationValidation, add_hard_negatives, fit_thresholds
from kgfast.prediction.evaluate import RankingValidation
from kgfast.prediction.loading import restore_loaded_predictor, restore_predictor
from kgfast.prediction.model import MemoryFraction, PredictionRecipe, PredictionTask, Validation
from kgfast.prediction.models import MODELS, build_recipes, load_pretrained_model
from kgfast.prediction.predictor import RUN_KIND, Predictor
from kgfast.prediction.training_data import make_graph_rebuilder, read_graph, read_training_inputs, split_training_data
from kgfast.prediction.updates import GraphMetadata
from kgfast.prediction.warm_start import WarmStart
from kgfast.storage.saved_run import lock_for_writing, read_run
from kgfast.train.checkpoints import RunDirectory, build_job_details
from kgfast.train.loop import train_task
from kgfast.train.recipes import resolve_batching, resolve_overrides
from kgfast.train.resources import require_memory_to_read, require_memory_to_train, resolve_device
from kgfast.train.shared_memory import compute_on_leader, enable_shared_memory
from kgfast.train.workers import Workers, count_local_workers, join_process_group


@use_default_torch_modes()
def fit(
    triples: Source | None = None,
    model: str | None = None,
    *,
    task: str | None = None,
    valid: Source | None = None,
    values: Source | None = None,
    start: "str | os.PathLike[str] | Predictor | None" = None,
    out: str | os.PathLike[str] | None = None,
    overwrite: bool = False,
    resume: bool = False,
    recipe: str | None = None,
    config: str | os.PathLike[str] | None = None,
    seed: int = 0,
    device: str | torch.device = "cpu",
    progress: bool | None = None,
    distributed: bool = False,
    **settings: Any,
) -> Predictor:
    """Trains a model for link prediction and triple classification, which also handles entities that are added later.

    Args:
        triples: A file, rows of three names, or a DataFrame.
        model: `"auto"` (the default), which mixes the next two, `"dan"`, `"paths"`, `"lan"`, `"neighbor-t"`, `"mean"`
            or `"lstm"`.
        task: `"prediction"` (the default), or `"classification"`, which selects the epoch by accuracy and not by MRR,
            and calibrates the model on `valid`, which then has a column of labels.
        valid: Validation triples, for selecting the epoch and stopping early. Default: a few of `triples`, which are
            put back in the graph after training.
        values: Rows of entity, attribute and value, such as labels. Literals among `triples` are values too.
        start: An earlier run, or its directory, for a warm start in about a fifth of the epochs. Any `triples` are
            added to its graph, and its model, task, settings, validation triples and values are the defaults.
        out: A directory to save the run and its checkpoints in.
        overwrite: Replace a run that is already in `out`.
        resume: Continue from the checkpoint in `out`, if there is one. The data and settings must be the same.
        recipe: The named settings to start from: `"default"`, or `"paper"`, with which `"auto"` means `"dan"`.
        config: A TOML file of settings.
        seed: On a CPU, the same seed, data and thread count give the same model.
        device: Where to train and predict.
        progress: Show progress on standard error. Default: if that is a terminal or a notebook.
        distributed: Train together with the other processes that `torchrun` started, or those of torch's process
            group. Each makes the same call and gets the model, and rank 0 saves it.
        **settings: Such as `decoder`, `epochs` and `dim`. They override `recipe` and `config`.
    """
    if triples is None and start is None:
        raise InputError("training needs triples, or an earlier run to start from")
    seed = as_seed(seed)
    device = resolve_device(device, distributed)
    with (
        join_process_group(distributed, device) as process_group,
        enable_shared_memory(process_group, _make_input_key(device, task, triples, valid, values, start)) as workers,
        use_seed(seed, device),
        RunDirectory(out, overwrite, resume, workers) as run_directory,
    ):
        progress = progress if workers.is_rank_zero else False

        # Resolve the settings before the input is read, so that a mistake in them is reported at once.
        earlier_run = None if start is None else _load_earlier_run(start, run_directory, device)
        model_name, task, recipe_name = _resolve_job_names(model, task, recipe, earlier_run)
        recipes = _get_recipes(model_name, task, recipe_name, earlier_run)
        overrides = resolve_overrides(recipes, recipe_name, config, settings)
        if earlier_run is not None:
            _warn_if_thresholds_are_lost(earlier_run, task)
            overrides = _get_mini_batch_settings(earlier_run.recipe, overrides, vars(recipes[recipe_name])) | overrides

        require_memory_to_read(max(count_local_workers(workers) // workers.num_sharing_workers, 1), triples)
        graph, metadata, warm_start, user_validation, input_digests = compute_on_leader(
            workers, partial(read_training_inputs, triples, values, valid, task, earlier_run)
        )
        final_recipe = resolve_batching(
            recipes[recipe_name], overrides, len(graph.entities), len(graph.triples), workers.size
        )
        _check_training_memory(final_recipe, graph, workers, device)
        finished_run = run_directory.begin_job(
            build_job_details(final_recipe, seed, input_digests) | {"task": task}, progress
        )
        if finished_run is not None:
            return _update_values(restore_predictor(finished_run, device), metadata.values, run_directory.path)

        adjacency, validation, is_held_out = compute_on_leader(
            workers, partial(split_training_data, graph, user_validation, task, device, warm_start)
        )
        training_recipe = final_recipe
        if warm_start is not None and "epochs" not in overrides:
            training_recipe = final_recipe.scale_epochs(warm_start.epoch_fraction)
        training_task = _build_task(adjacency, validation, task, training_recipe, warm_start, workers)
        if workers.size == 1:
            rebuild_graph = make_graph_rebuilder(graph, adjacency.triples, is_held_out)
        else:
            rebuild_graph = partial(copy, graph)  # several workers map one copy of the graph, which can stay
        del earlier_run, warm_start, adjacency, graph  # they are as large as the model

        history = train_task(
            training_task, progress, run_directory.resume_snapshot, run_directory.checkpoint_callback, workers
        )
        training_task.finish_training(len(history), progress)

        # Calibrate on the graph without the held-out triples, which would otherwise leak into their own scores.
        scorer = training_task.build_best_scorer()
        thresholds = None
        if task == "classification":
            examples = add_hard_negatives(scorer, validation) if user_validation is None else validation
            thresholds = fit_thresholds(scorer, examples).adapt_to_recipe(recipe_name)
        calibrator = compute_on_leader(workers, partial(fit_calibrator, scorer, validation.triples[validation.labels]))
        graph = rebuild_graph()
        del scorer, rebuild_graph

        predictor = Predictor(
            _model=training_task.build_model(graph),
            _metadata=_record_training(metadata, graph, validation),
            _calibrator=calibrator,
            _thresholds=thresholds,
            _input_digests=input_digests,
            model=model_name,
            task=task,
            recipe_name=recipe_name,
            recipe=final_recipe,
            seed=seed,
            history=history,
        )
        if run_directory.path is not None:
            predictor.save(run_directory.path, overwrite=True)  # `begin_job` has checked the destination
    return predictor


@use_default_torch_modes()
def from_triples(triples: Source, *, values: Source | None = None, device: str | torch.device = "cpu") -> Predictor:
    """Returns a predictor with no training: the `"paths"` model with the pretrained weights that kgfast includes.

    Args:
        triples: A file, rows of three names, or a DataFrame.
        values: Rows of entity, attribute and value, such as labels. Literals among `triples` are values too.
        device: Where to predict.
    """
    device = resolve_device(device)
    require_memory_to_read(1, triples)
    graph, metadata, _ = read_graph(triples, values, None)
    return Predictor(
        _model=load_pretrained_model(graph, device),
        _metadata=metadata,
        _calibrator=ScoreCalibrator.load_pretrained(),
        _thresholds=None,
        _input_digests=None,
        model="paths",
        task="prediction",
        recipe_name="default",
        recipe=build_recipes("paths", "prediction")["default"],
        seed=0,
        history=[],
    )


def _make_input_key(device: torch.device, task: str | None, *sources: Any) -> str | None:
    """Returns a key that is equal for workers that would read the same files, and so can share the result.

    Returns None if the input cannot be shared: on a GPU, or if a source is not a path.
    """
    if device.type != "cpu" or not all(source is None or isinstance(source, str | os.PathLike) for source in sources):
        return None
    return repr([task, *(source and os.path.realpath(source) for source in sources)])


def _load_earlier_run(
    start: "str | os.PathLike[str] | Predictor", run_directory: RunDirectory, device: torch.device
) -> Predictor:
    if isinstance(start, Predictor):
        return start
    if not isinstance(start, str | os.PathLike):
        raise InputError(f"training can start only from a run of `kgfast train`, not from {start!r}")

    start_directory = Path(start)
    output_directory = run_directory.path
    is_in_place = output_directory is not None and output_directory.resolve() == start_directory.resolve()
    if is_in_place and start_directory.exists():
        # Lock the run before reading it, so that no `extend` can save in between and be overwritten.
        run_directory.enter_context(lock_for_writing(start_directory))
    run = read_run(start_directory)
    if run.kind != RUN_KIND:
        raise InputError(f"training can start only from a run of `kgfast train`, but {start} is of kind {run.kind!r}")
    return restore_loaded_predictor(run, start_directory, device)


def _resolve_job_names(
    model_name: str | None, task: str | None, recipe_name: str | None, earlier_run: Predictor | None
) -> tuple[str, str, str]:
    """Returns the three names. One that is None defaults to that of `earlier_run`, if there is one."""
    if model_name is None:
        model_name = "auto" if earlier_run is None else earlier_run.model
    if task is None:
        task = "prediction" if earlier_run is None else earlier_run.task
    if recipe_name is None:
        recipe_name = "default" if earlier_run is None else earlier_run.recipe_name
    model_name = as_choice("model", model_name, MODELS)
    if model_name == "auto" and recipe_name == "paper":
        model_name = "dan"
    return model_name, as_choice("task", task, TASKS), recipe_name


def _get_recipes(
    model_name: str, task: str, recipe_name: str, earlier_run: Predictor | None
) -> dict[str, PredictionRecipe]:
    """Returns the model's recipes by name. The one that `earlier_run` also used gets that run's settings."""
    recipes = build_recipes(model_name, task)
    if earlier_run is None or recipe_name != earlier_run.recipe_name or recipe_name not in recipes:
        return recipes
    recipe = recipes[recipe_name]
    if recipe.is_compatible_with(earlier_run.recipe):
        # Batching is chosen again, for the new graph and number of workers.
        settings: dict[str, Any] = dataclasses.asdict(earlier_run.recipe) | {"mini_batch": None, "parts": None}
        common_settings = {name: value for name, value in settings.items() if name in vars(recipe)}
        recipes[recipe_name] = dataclasses.replace(recipe, **common_settings)
    return recipes


def _warn_if_thresholds_are_lost(earlier_run: Predictor, task: str) -> None:
    """Training for classification refits the thresholds, but cannot repeat a later call of `calibrate`."""
    if earlier_run._thresholds is not None and (task != "classification" or earlier_run._input_digests is None):
        log.warning("Thresholds are not carried over to new weights, so repeat any calibration of your own")


def _get_mini_batch_settings(
    earlier_recipe: PredictionRecipe, overrides: dict[str, Any], valid_names: Container[str]
) -> dict[str, Any]:
    """If training stays in mini-batches, returns the earlier settings that the mini-batch defaults would replace."""
    if not (earlier_recipe.mini_batch and overrides.get("mini_batch", True)):
        return {}
    names = ("mini_batch", *earlier_recipe.get_mini_batch_defaults(True))
    return {name: getattr(earlier_recipe, name) for name in names if name in valid_names}


def _check_training_memory(
    recipe: PredictionRecipe, graph: KnowledgeGraph, workers: Workers, device: torch.device
) -> None:
    table_fraction = 1 / workers.size
    if device.type != "cpu":  # to validate, a GPU also holds one of the three copies of the tables unsharded
        table_fraction = min(table_fraction + 1 / 3, 1)
    memory_fraction = MemoryFraction(table_fraction, 1 / workers.num_sharing_workers)

    def estimate_bytes(candidate: PredictionRecipe) -> int:
        return candidate.estimate_training_bytes(
            len(graph.entities), len(graph.relations), len(graph.triples), memory_fraction
        )

    require_memory_to_train(recipe, estimate_bytes, device, count_local_workers(workers))


def _update_values(predictor: Predictor, new_values: Values, directory: Path | None) -> Predictor:
    """Values affect no weight, so resuming a finished run with other values only stores them."""
    metadata = predictor._metadata
    values = metadata.values.replace_values(new_values.rows)
    if values != metadata.values:
        predictor = dataclasses.replace(predictor, _metadata=dataclasses.replace(metadata, values=values))
        if directory is not None:
            predictor.save(directory, overwrite=True)
    return predictor


def _build_task(
    adjacency: Adjacency,
    examples: LabelledTriples,
    task: str,
    recipe: PredictionRecipe,
    warm_start: WarmStart | None,
    workers: Workers,
) -> PredictionTask:
    device = adjacency.triples.device
    validation: Validation
    if task == "classification":
        validation = ClassificationValidation(examples, device)
    else:
        validation = RankingValidation(
            adjacency.triples,
            examples.triples.to(device),
            adjacency.num_entities,
            adjacency.num_relations,
            recipe.max_validation_triples,
        )
    training_task = recipe.build_task(adjacency, validation, workers)
    if warm_start is not None:
        training_task.load_initial_weights(warm_start.initial_weights)
    return training_task


def _record_training(metadata: GraphMetadata, graph: KnowledgeGraph, validation: LabelledTriples) -> GraphMetadata:
    """Returns the metadata of a model that was trained on `graph` and validated on `validation`."""
    true_triples = torch.cat([metadata.true_validation_triples, validation.triples[validation.labels]])
    true_triples = deduplicate_triples(true_triples)
    return dataclasses.replace(
        metadata,
        true_validation_triples=true_triples[~is_among(true_triples, graph.triples)],
        validation=validation,
        num_training_triples=len(graph.triples),
    )
