"""A training job's output directory and checkpoints: saving the training state, and resuming from it."""

import dataclasses
import hashlib
import json
import os
import sys
from collections import defaultdict
from collections.abc import Callable, Container
from contextlib import ExitStack
from pathlib import Path
from typing import Any, NamedTuple

import torch
from torch import Tensor

from kgfast.data import KnowledgeGraph
from kgfast.errors import InputError, log
from kgfast.storage.manifest import CHECKPOINT_DIRECTORY
from kgfast.storage.saved_run import (
    SavedRun,
    add_key_prefix,
    check_destination,
    has_run,
    lock_for_writing,
    read_details,
    read_run,
    remove_run,
    select_by_prefix,
    write_run,
)
from kgfast.train.shared_memory import broadcast_tensors, gather_table
from kgfast.train.task import EpochRecord, Task
from kgfast.train.workers import Workers

JobDetails = dict[str, Any]


class EpochProgress(NamedTuple):
    """The progress within an epoch."""

    completed_steps: int  # completed so far
    loss_sum: float  # the sum over those steps
    seconds: float
    random_state: dict[str, Tensor]  # the random state at the epoch's start, from which its batches are drawn


class Snapshot(NamedTuple):
    """The training state that a checkpoint holds."""

    history: list[EpochRecord]
    tensors: dict[str, Tensor]  # weights, optimizer state and random state
    epoch_progress: EpochProgress | None  # None between epochs


def get_random_state(task: Task) -> dict[str, Tensor]:
    """Returns the states of the random generators that `task` uses, by device type."""
    state = {"cpu": torch.get_rng_state()}
    device = _get_device(task)
    if device.type == "cuda":
        state["cuda"] = torch.cuda.get_rng_state(device)
    return state


def restore_random_state(task: Task, state: dict[str, Tensor]) -> None:
    torch.set_rng_state(state["cpu"].clone())
    device = _get_device(task)
    if device.type == "cuda" and "cuda" in state:
        torch.cuda.set_rng_state(state["cuda"].clone(), device)


def _get_device(task: Task) -> torch.device:
    return next(task.module.parameters()).device


def take_snapshot(task: Task, history: list[EpochRecord], epoch_progress: EpochProgress | None) -> Snapshot:
    """All workers must call this. Worker 0 gets unsharded tables, so any number of workers can resume from them."""
    weights = task.module.state_dict()
    for key in weights:
        if key in task.sharded_keys:
            assert task.sparse_tables is not None
            weights[key] = gather_table(task.workers, weights[key], task.sparse_tables.num_entities, only_first=True)
    tensors = add_key_prefix("module", weights) | add_key_prefix("random", get_random_state(task))
    for parameter_index, parameter_state in task.optimizer.state_dict()["state"].items():
        tensors |= add_key_prefix(f"optimizer.{parameter_index}", parameter_state)
    return Snapshot(history, tensors, epoch_progress)


def restore_snapshot(task: Task, snapshot: Snapshot) -> None:
    weights = select_by_prefix("module", snapshot.tensors)
    if weights.keys() != task.module.state_dict().keys():
        raise InputError(
            "the checkpoint is from another version of kgfast; start again with --overwrite and no --resume"
        )
    shards = {key: task.workers.get_shard(weight) for key, weight in weights.items() if key in task.sharded_keys}
    task.module.load_state_dict(weights | shards)

    optimizer_state: dict[int, dict[str, Tensor]] = defaultdict(dict)
    for key, tensor in select_by_prefix("optimizer", snapshot.tensors).items():
        parameter_index, state_name = key.split(".", 1)
        # Cloned, since the tensor maps a file that the next checkpoint deletes.
        optimizer_state[int(parameter_index)][state_name] = tensor.clone()
    task.optimizer.load_state_dict(task.optimizer.state_dict() | {"state": optimizer_state})
    restore_random_state(task, select_by_prefix("random", snapshot.tensors))


def compute_digest(data: KnowledgeGraph | Tensor) -> str:
    """Returns the SHA-256 of a tensor, or of a graph's names and triples (which are sorted when they are read)."""
    names = [data.entities.names, data.relations.names] if isinstance(data, KnowledgeGraph) else []
    tensor = data.triples if isinstance(data, KnowledgeGraph) else data
    hasher = hashlib.sha256(json.dumps([names, list(tensor.shape)]).encode())
    hasher.update(tensor.contiguous().view(-1).numpy().data)
    return hasher.hexdigest()


def build_job_details(recipe: Any, seed: int, input_digests: dict[str, str] | None) -> JobDetails:
    """Returns the manifest entries that determine a job's result, which `--resume` compares."""
    return {"recipe": dataclasses.asdict(recipe), "seed": seed, "data": input_digests}


class RunDirectory(ExitStack):
    """The directory that a job trains into. Other writers wait from `begin_job` to the end of the `with` block.

    Only worker 0 uses the directory, so the machines need no shared file system.

    Attributes:
        path: None on the other workers, and if the job saves nothing.
        start: After `begin_job`, the snapshot to resume from, if there is one.
    """

    def __init__(self, path: str | os.PathLike[str] | None, overwrite: bool, resume: bool, workers: Workers) -> None:
        super().__init__()
        if resume and path is None:
            raise InputError("resume needs out, the directory of the run")
        self.path = Path(path) if path is not None and workers.is_rank_zero else None
        self.resume_snapshot: Snapshot | None = None
        self._workers = workers
        self._overwrite = overwrite
        self._resume = resume
        self._job: JobDetails = {}
        if self.path is not None:
            check_destination(self.path, overwrite or resume)

    def begin_job(self, job: JobDetails, progress: bool | None) -> SavedRun | None:
        """Locks the directory and loads any checkpoint. Returns the saved run if a resumed `job` has already finished.

        Call it after reading the input, so that bad input cannot delete a checkpoint.
        """
        self._check_workers_have_same_job(job)
        self._job = job
        finished_run = None
        checkpoint = None
        if self.path is not None:
            self.enter_context(lock_for_writing(self.path))
            check_destination(self.path, self._overwrite or self._resume)  # again, after any writer that held the lock
            if self._resume:
                finished_run, checkpoint = self._read_resumable_state(self.path, progress)
            else:
                remove_run(self.path / CHECKPOINT_DIRECTORY)

        finished_run = self._broadcast_run(finished_run)
        checkpoint = self._broadcast_run(checkpoint)
        if checkpoint is not None:
            self.resume_snapshot = _decode_snapshot(checkpoint)
        return finished_run

    @property
    def checkpoint_callback(self) -> Callable[[Snapshot], None] | None:
        """`save_checkpoint`, or None if this worker saves nothing."""
        return None if self.path is None else self.save_checkpoint

    def save_checkpoint(self, snapshot: Snapshot) -> None:
        assert self.path is not None
        history, tensors, epoch_progress = snapshot
        details = self._job | {"history": history, "threads": torch.get_num_threads()}
        if epoch_progress is not None:
            details["place"] = {
                "steps": epoch_progress.completed_steps,
                "loss": epoch_progress.loss_sum,
                "seconds": epoch_progress.seconds,
            }
            tensors = tensors | add_key_prefix("epoch", epoch_progress.random_state)
        write_run(SavedRun("checkpoint", details, {}, tensors), self.path / CHECKPOINT_DIRECTORY, overwrite=True)

    def _check_workers_have_same_job(self, job: JobDetails) -> None:
        differences = _list_job_differences(self._workers.broadcast_json(job), job, ignored_settings=())
        total_difference_count = torch.tensor([len(differences)])
        self._workers.exchange_tensors(summed=[total_difference_count])
        if total_difference_count:
            cause = "see another worker's error"
            if differences:
                cause = f"for worker {self._workers.rank}, {'; '.join(differences)}"
            raise InputError(f"the workers were not all given worker 0's job: {cause}")

    def _broadcast_run(self, run: SavedRun | None) -> SavedRun | None:
        """Returns worker 0's `run` on every worker."""
        header = self._workers.broadcast_json(None if run is None else [run.kind, run.details, run.names])
        if header is None:
            return None
        kind, details, names = header
        return SavedRun(kind, details, names, broadcast_tensors(self._workers, {} if run is None else run.tensors))

    def _read_resumable_state(self, directory: Path, progress: bool | None) -> tuple[SavedRun | None, SavedRun | None]:
        """Returns the job's finished run and its checkpoint, at least one of which is None."""
        checkpoint_directory = directory / CHECKPOINT_DIRECTORY
        has_checkpoint = has_run(checkpoint_directory)
        if has_checkpoint:
            self._check_job_is_unchanged(read_details(checkpoint_directory))

        if has_run(directory):
            saved_details = read_details(directory)
            if not _list_job_differences(saved_details, self._job):
                finished_run = read_run(directory)
                remove_run(checkpoint_directory)
                if progress is not False:
                    print(f"{directory} has finished; there is nothing to resume", file=sys.stderr)
                return finished_run, None
            # A directory has both a run and a checkpoint only if the interrupted job was allowed to overwrite the run.
            if not (self._overwrite or has_checkpoint):
                self._check_job_is_unchanged(saved_details)

        return None, _read_checkpoint(checkpoint_directory, self._job) if has_checkpoint else None

    def _check_job_is_unchanged(self, saved_details: JobDetails) -> None:
        differences = _list_job_differences(saved_details, self._job)
        if differences:
            raise InputError(
                f"cannot resume {self.path}: {'; '.join(differences)}. Use the original data and settings, "
                "choose another directory, or start again with --overwrite and no --resume"
            )


def _read_checkpoint(directory: Path, job: JobDetails) -> SavedRun:
    try:
        checkpoint = read_run(directory)
    except InputError as error:
        raise InputError(f"{error}. Start again with --overwrite and no --resume") from None
    saved_counts = {"threads": checkpoint.details["threads"], "parts": checkpoint.details["recipe"].get("parts")}
    current_counts = {"threads": torch.get_num_threads(), "parts": job["recipe"].get("parts")}
    for name, current_count in current_counts.items():
        if saved_counts[name] != current_count:
            log.warning(
                "The run began with %d %s and resumes with %d, so its result will differ from an uninterrupted run's",
                saved_counts[name],
                name,
                current_count,
            )
    return checkpoint


def _decode_snapshot(checkpoint: SavedRun) -> Snapshot:
    epoch_progress = None
    epoch_random_state = {key: state.clone() for key, state in select_by_prefix("epoch", checkpoint.tensors).items()}
    if epoch_random_state:
        saved = checkpoint.details["place"]
        epoch_progress = EpochProgress(saved["steps"], saved["loss"], saved["seconds"], epoch_random_state)
    return Snapshot(checkpoint.details["history"], checkpoint.tensors, epoch_progress)


def _list_job_differences(
    saved: JobDetails, current: JobDetails, ignored_settings: Container[str] = ("parts",)
) -> list[str]:
    """Describes each difference. `parts` is ignored by default: it follows the number of workers, which may change."""
    if not saved.get("data") or saved["data"].keys() != current["data"].keys():
        return ["it holds another kind of run, or one that was extended or calibrated"]
    saved_settings = _collect_settings(saved)
    current_settings = _collect_settings(current)
    if saved_settings.keys() != current_settings.keys():
        return ["it was trained with another model or recipe"]

    differences = []
    for name, input_digest in current["data"].items():
        if saved["data"][name] != input_digest:
            differences.append(f"the {name} data has changed")
    for name, value in current_settings.items():
        if saved_settings[name] != value and name not in ignored_settings:
            differences.append(f"{name} was {saved_settings[name]} and is now {value}")
    return differences


def _collect_settings(job: JobDetails) -> dict[str, Any]:
    return job["recipe"] | {"seed": job["seed"], "task": job.get("task")}
