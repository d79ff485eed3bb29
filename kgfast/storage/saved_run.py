"""Saves a run to a directory and loads it, safely against crashes and concurrent processes.

Each save writes its tensors and names as a new generation of files, then atomically replaces model.json, which names
the current generation. An interrupted save therefore leaves a complete run. Writers hold a lock. Readers need none,
since a generation's files never change, so they can open a read-only directory.
"""

import errno
import json
import os
import shutil
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import torch
from filelock import FileLock, Timeout
from torch import Tensor

from kgfast.errors import InputError, log
from kgfast.io.atomic import remove_abandoned_staging_directories, write_atomically
from kgfast.storage.generations import get_generation_paths, read_contents, write_generation
from kgfast.storage.integrity import Origin
from kgfast.storage.manifest import (
    CHECKPOINT_DIRECTORY,
    MANIFEST_FILE,
    Manifest,
    build_manifest,
    extract_details,
    list_required_generations,
    read_manifest,
)
from kgfast.storage.migrations import migrate_contents

REPORT_FILE = "report.html"
RECORD_FILE = "record.json"
# Files that describe the model, each with bytes that distinguish kgfast's file from a user's file of the same name.
_DERIVED_FILE_SIGNATURES = {REPORT_FILE: b">Written by kgfast ", RECORD_FILE: b'"kgfast": "'}
_LOCK_FILE = ".kgfast-lock"
_JOURNAL_FILE = ".kgfast-saving"  # lists the generations of a save in progress, so that cleanup spares a user's files
_MAX_SMALL_TENSOR_BYTES = 32 << 20  # a small tensor is verified and copied at load


@dataclass(frozen=True)
class SavedRun:
    """A run in the current format."""

    kind: str  # "predictor", "aligner" or "checkpoint"
    details: dict[str, Any]  # JSON values, which are stored in the manifest
    names: dict[str, list[str]]
    tensors: dict[str, Tensor]
    origin: Origin = field(default_factory=Origin)


def has_run(directory: Path) -> bool:
    return (directory / MANIFEST_FILE).exists()


def read_details(directory: Path) -> dict[str, Any]:
    """Returns the run's `details`, without reading its names or tensors."""
    return extract_details(read_manifest(directory))


def read_run(directory: Path, verify: bool = True) -> SavedRun:
    """Returns the run in `directory`, with memory-mapped tensors.

    Without `verify`, a large run's large matrices are not verified yet: the run's `origin` does that on first use.
    Names, and tensors of fewer than two dimensions, are always verified.
    """
    while True:
        manifest = read_manifest(directory)
        try:
            return _read_run_at(directory, manifest, verify)
        except (InputError, OSError, RuntimeError):
            # Retry only if a concurrent save has replaced the generation, and so deleted its files.
            if read_manifest(directory)["generation"] == manifest["generation"]:
                raise


def _read_run_at(directory: Path, manifest: Manifest, verify: bool) -> SavedRun:
    contents = read_contents(directory, manifest)
    for key, tensor in contents.tensors.items():
        if verify or tensor.dim() < 2 or tensor.nbytes <= _MAX_SMALL_TENSOR_BYTES:
            contents.verifier.verify_tensor(key)
    contents = migrate_contents(manifest["format_version"], manifest["kind"], contents)
    origin = Origin(contents.verifier)
    origin.record_version(directory, manifest, was_loaded=True)
    return SavedRun(manifest["kind"], extract_details(manifest), contents.names, contents.tensors, origin)


@contextmanager
def report_restore_errors(directory: Path) -> Iterator[None]:
    """Raises `InputError` if the block finds a missing or mismatched entry as it builds a model from a run."""
    try:
        yield
    except (KeyError, TypeError, ValueError, RuntimeError) as error:
        if isinstance(error, RuntimeError) and "loading state_dict" not in str(error):
            raise  # not caused by the run, such as running out of memory
        raise InputError(f"{directory} is damaged: its contents are inconsistent ({error!r})") from None


def check_destination(directory: Path, overwrite: bool) -> None:
    """Raises `InputError` unless a run may be saved to `directory`."""
    if directory.exists() and not directory.is_dir():
        raise InputError(f"{directory} is a file; a run is saved as a directory")
    if has_run(directory / CHECKPOINT_DIRECTORY) and not overwrite:
        raise InputError(
            f"{directory} holds an unfinished run; continue it with --resume (resume=True), choose another directory, "
            "or replace it with --overwrite (overwrite=True)"
        )
    if has_run(directory):
        read_manifest(directory)  # a damaged, newer or foreign manifest is never replaced
        if not overwrite:
            raise InputError(
                f"{directory} already holds a run; choose another directory, "
                "or replace it with --overwrite (overwrite=True)"
            )


def create_output_directory(directory: Path) -> None:
    """Creates `directory` and checks that it is writable, so that a long job can fail before it starts."""
    directory.mkdir(parents=True, exist_ok=True)
    if not os.access(directory, os.W_OK):
        raise PermissionError(errno.EACCES, os.strerror(errno.EACCES), str(directory))


@contextmanager
def lock_for_writing(directory: Path) -> Iterator[None]:
    """Holds the directory's reentrant lock, which excludes the writers of other processes and threads."""
    create_output_directory(directory)
    lock = FileLock(directory.resolve() / _LOCK_FILE, is_singleton=True)
    try:
        lock.acquire(timeout=1)
    except Timeout:
        log.warning("Waiting for another process, which is writing to %s", directory)
        lock.acquire()
    try:
        _remove_unused_files(directory)
        yield
    finally:
        lock.release()


def write_run(run: SavedRun, directory: Path, overwrite: bool) -> None:
    """Saves `run` as the directory's next generation. It is a delta if a large run is updated in place."""
    check_destination(directory, overwrite)
    run.origin.verifier.verify_all_tensors()  # otherwise damaged bytes would get valid checksums
    with lock_for_writing(directory):
        check_destination(directory, overwrite)  # again, since another writer may have held the lock
        previous = read_manifest(directory) if has_run(directory) else None
        try:
            manifest = _write_next_generation(run, directory, previous)
            if previous is not None:
                _remove_derived_files(directory)
            with write_atomically(directory / MANIFEST_FILE) as staging_path:
                staging_path.write_text(json.dumps(manifest, indent=1) + "\n", encoding="utf-8")
        finally:
            _remove_unused_files(directory)
        run.origin.record_version(directory, manifest)
        remove_run(directory / CHECKPOINT_DIRECTORY)


def _write_next_generation(run: SavedRun, directory: Path, previous: Manifest | None) -> Manifest:
    """Writes the files that replace those of the manifest `previous`, and returns the manifest that commits them."""
    generation = 1 if previous is None else previous["generation"] + 1
    # Skip the numbers that a user's own files have.
    while any(os.path.lexists(path) for path in get_generation_paths(directory, generation).values()):
        generation += 1

    lineage_start = None if previous is None else run.origin.find_lineage_start(directory, previous)
    base = None
    if previous is not None and lineage_start is not None:  # an in-place update
        _check_no_checkpoint(directory)
        base = previous.get("base", previous)

    previous_generations = [] if previous is None else list_required_generations(previous)
    (directory / _JOURNAL_FILE).write_text(" ".join(map(str, [*previous_generations, generation])))
    if previous is not None:
        _copy_file_modes(directory, previous["generation"], generation)
    sha256, storage_entries = write_generation(directory, generation, run.names, run.tensors, base)
    return build_manifest(run.kind, generation, lineage_start or generation, sha256, run.details | storage_entries)


def _check_no_checkpoint(directory: Path) -> None:
    """Refuses to update a run in place while an interrupted training job has a checkpoint in its directory.

    Keeping the checkpoint would not do: `--resume` rejects a changed graph, and the checkpoint would still hold the
    embeddings of removed entities.
    """
    if has_run(directory / CHECKPOINT_DIRECTORY):
        raise InputError(
            f"{directory} holds the checkpoint of an interrupted training job, which an in-place update would "
            "invalidate; finish that job with --resume (resume=True), save to another directory, "
            f"or abandon the job by deleting {directory / CHECKPOINT_DIRECTORY}"
        )


def _copy_file_modes(directory: Path, old_generation: int, new_generation: int) -> None:
    """Creates the new generation's files with the old one's permissions, so that a private run stays private."""
    new_paths = get_generation_paths(directory, new_generation)
    for key, old_path in get_generation_paths(directory, old_generation).items():
        if old_path.exists():
            new_paths[key].touch()
            shutil.copymode(old_path, new_paths[key])


def _remove_derived_files(directory: Path) -> None:
    for file_name, signature in _DERIVED_FILE_SIGNATURES.items():
        path = directory / file_name
        if path.is_file() and signature in path.read_bytes():
            path.unlink()


def _remove_unused_files(directory: Path) -> None:
    """Removes the staging files and unused generations of the last save, whether it finished, failed or was killed."""
    remove_abandoned_staging_directories(directory)
    journal_path = directory / _JOURNAL_FILE
    if not journal_path.exists():
        return
    journaled_generations = set(map(int, journal_path.read_text().split()))
    required_generations = list_required_generations(read_manifest(directory)) if has_run(directory) else []
    for generation in journaled_generations.difference(required_generations):
        for path in get_generation_paths(directory, generation).values():
            path.unlink(missing_ok=True)
    journal_path.unlink()


def remove_run(directory: Path) -> None:
    if directory.is_dir():
        # The manifest goes first, so that an interrupted removal leaves nothing that looks like a run.
        (directory / MANIFEST_FILE).unlink(missing_ok=True)
        shutil.rmtree(directory)


def move_to_device(tensor: Tensor, device: torch.device) -> Tensor:
    """Returns a run's `tensor` on `device`. A large one stays memory-mapped on the CPU.

    A small one is always copied, since a matrix product may round differently at the alignment that it has in the file.
    """
    return tensor.to(device, copy=tensor.nbytes <= _MAX_SMALL_TENSOR_BYTES)


def add_key_prefix(prefix: str, tensors: dict[str, Tensor]) -> dict[str, Tensor]:
    """Returns `tensors` with each key changed to `prefix.key`."""
    return {f"{prefix}.{key}": tensor for key, tensor in tensors.items()}


def select_by_prefix(prefix: str, tensors: dict[str, Tensor]) -> dict[str, Tensor]:
    """Returns the tensors whose keys start with `prefix.`, with that removed from the keys."""
    return {key.removeprefix(f"{prefix}."): tensor for key, tensor in tensors.items() if key.startswith(f"{prefix}.")}


def export_state_dict(module: torch.nn.Module, key_replacements: Mapping[str, str]) -> dict[str, Tensor]:
    """Returns the module's state dict under the keys of the saved format, which stay fixed when attributes are renamed.

    `key_replacements` maps each substring of a state dict key to the substring that the format has in its place.
    """
    return {_to_saved_key(key, key_replacements): tensor for key, tensor in module.state_dict().items()}


def import_state_dict(
    module: torch.nn.Module, key_replacements: Mapping[str, str], saved_tensors: dict[str, Tensor]
) -> dict[str, Tensor]:
    """Returns `saved_tensors` under the keys of the module's state dict. Unknown keys are unchanged."""
    state_key_by_saved_key = {_to_saved_key(key, key_replacements): key for key in module.state_dict()}
    return {state_key_by_saved_key.get(key, key): tensor for key, tensor in saved_tensors.items()}


def _to_saved_key(key: str, key_replacements: Mapping[str, str]) -> str:
    for state_substring, saved_substring in key_replacements.items():
        key = key.replace(state_substring, saved_substring)
    return key
