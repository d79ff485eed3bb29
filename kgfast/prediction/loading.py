"""Builds a `Predictor` from a saved run. `Predictor.save` is the inverse."""

from pathlib import Path

import torch

from kgfast.data import KnowledgeGraph, Vocabulary
from kgfast.errors import InputError
from kgfast.prediction.calibration import ScoreCalibrator
from kgfast.prediction.classify import Thresholds
from kgfast.prediction.models import MODELS, build_recipes
from kgfast.prediction.predictor import Predictor
from kgfast.prediction.updates import GraphMetadata
from kgfast.storage.saved_run import SavedRun, report_restore_errors


def restore_loaded_predictor(run: SavedRun, directory: Path, device: torch.device) -> Predictor:
    """Like `restore_predictor`, but raises an `InputError` that names `directory` if the run is unusable."""
    model_name = run.details.get("model")
    if model_name is not None and model_name not in MODELS:
        raise InputError(f"{directory} holds a {model_name!r} model, which this kgfast does not know; upgrade kgfast")
    with report_restore_errors(directory):
        return restore_predictor(run, device)


def restore_predictor(run: SavedRun, device: torch.device) -> Predictor:
    details = run.details
    tensors = run.tensors
    recipe_class = type(build_recipes(details["model"], details["task"])[details["recipe_name"]])
    recipe = recipe_class(**details["recipe"])
    graph = KnowledgeGraph(Vocabulary(run.names["entities"]), Vocabulary(run.names["relations"]), tensors["triples"])

    calibrator = None
    if "chances.weights" in tensors:
        calibrator = ScoreCalibrator(tensors["chances.weights"])
    thresholds = None
    if "thresholds.cut" in tensors:
        thresholds = Thresholds(
            tensors["thresholds.cut"], tensors["thresholds.guess"], tensors.get("thresholds.least_fit")
        )
    return Predictor(
        _model=recipe.restore_model(graph, run, device),
        _metadata=GraphMetadata.from_saved_run(run),
        _calibrator=calibrator,
        _thresholds=thresholds,
        _input_digests=details["data"],
        _origin=run.origin,
        model=details["model"],
        task=details["task"],
        recipe_name=details["recipe_name"],
        recipe=recipe,
        seed=details["seed"],
        history=details["history"],
    )
