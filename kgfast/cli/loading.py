"""Loads a command's RUN argument, which is a saved run or a file of triples."""

from pathlib import Path
from typing import Any, TypeVar

import kgfast
from kgfast import Aligner, InputError, Predictor
from kgfast.storage.saved_run import has_run

Model = TypeVar("Model", Aligner, Predictor)
_TRAINING_COMMANDS = {Aligner: "kgfast align", Predictor: "kgfast train"}


def load_model(run: Path, device: str = "cpu", values: Path | None = None) -> Aligner | Predictor:
    """Loads a saved run, or applies the pretrained model to a file of triples. `values` are added to a predictor."""
    if run.is_dir() or not run.exists():
        model = kgfast.load(run, device=device)
        if isinstance(model, Aligner):
            reject_flags(model, {"--values": values})
            return model
        return model if values is None else model.extend(values=values)
    if has_run(run.parent) and run.suffix in (".json", ".safetensors"):
        raise InputError(f"{run} is a file of a saved run; give its directory, {run.parent}")
    return kgfast.from_triples(run, values=values, device=device)


def load_model_as(model_class: type[Model], run: Path, device: str, values: Path | None = None) -> Model:
    """Loads `run`, and raises `InputError` unless it is a `model_class`."""
    requirement = f"this command needs a run from `{_TRAINING_COMMANDS[model_class]}`"
    if model_class is Aligner and run.is_file():
        raise InputError(f"{requirement}, and {run} is a file")
    model = load_model(run, device, values)
    if not isinstance(model, model_class):
        raise InputError(f"{requirement}, and {run} is from `{_TRAINING_COMMANDS[type(model)]}`")
    return model


def reject_flags(model: Aligner | Predictor, flags: dict[str, Any]) -> None:
    """Raises `InputError` if any of `flags`, which do not apply to `model`, has a value other than None."""
    for name, value in flags.items():
        if value is not None:
            raise InputError(f"{name} does not apply to a run from `{_TRAINING_COMMANDS[type(model)]}`; see --help")
