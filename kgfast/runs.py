"""`kgfast.load`, which opens a saved run of either kind."""

import os
from pathlib import Path

import torch

from kgfast._torch_state import use_default_torch_modes
from kgfast.alignment import aligner
from kgfast.alignment.aligner import Aligner
from kgfast.errors import InputError
from kgfast.prediction import predictor
from kgfast.prediction.loading import restore_loaded_predictor
from kgfast.prediction.predictor import Predictor
from kgfast.storage.saved_run import read_run, report_restore_errors
from kgfast.train.resources import resolve_device


@use_default_torch_modes()
def load(
    path: str | os.PathLike[str], *, device: str | torch.device = "cpu", verify: bool = False
) -> Aligner | Predictor:
    """Opens a saved run. Nothing in it is executed: it holds only JSON and safetensors.

    Args:
        path: The run's directory.
        device: Where to compute. On the CPU, large tensors are memory-mapped, and read only as they are used.
        verify: Verify all checksums now. Otherwise, in a run of over 256 MiB, large tensors are verified on first use.
    """
    directory = Path(path)
    device = resolve_device(device)
    run = read_run(directory, verify=verify or device.type != "cpu")
    if run.kind == predictor.RUN_KIND:
        return restore_loaded_predictor(run, directory, device)
    if run.kind == aligner.RUN_KIND:
        with report_restore_errors(directory):
            return aligner.restore_aligner(run, device)
    raise InputError(f"{path} holds a model of kind {run.kind!r}, which this kgfast does not know; upgrade kgfast")
