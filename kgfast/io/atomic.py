"""Atomic file writes: a failure, a kill or a concurrent writer never leaves a partial file.

A file is written in a staging directory, `.kgfast-<uuid>.tmp`, next to its destination, and is then moved into place.
The writer holds a lock on the file `lock` in that directory. The kernel releases the lock when the process dies, so
any staging directory that can be locked has been abandoned.
"""

import fcntl
import os
import shutil
import uuid
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path

from kgfast.errors import InputError

_STAGING_PATTERN = f".kgfast-{'[0-9a-f]' * 32}.tmp"


def check_output_path(path: Path, overwrite: bool) -> None:
    """Raises `InputError` if `path` is a directory, or is an existing file and `overwrite` is false.

    A job calls this before it starts, so that it does not fail after the work is done.
    """
    if path.is_dir():
        raise InputError(f"{path} is a directory; give a file name")
    if path.is_file() and not overwrite:
        raise _make_file_exists_error(path)


def _make_file_exists_error(path: Path) -> InputError:
    return InputError(f"{path} exists; choose another name, or replace it with --overwrite (overwrite=True)")


@contextmanager
def write_atomically(path: Path, *, overwrite: bool = True) -> Iterator[Path]:
    """Yields a temporary path to write to, which becomes `path` if the block succeeds.

    With `overwrite=False`, raises `InputError` if `path` exists, even if it was created while the block ran.
    """
    with write_all_atomically([path], overwrite=overwrite) as (staged_path,):
        yield staged_path


@contextmanager
def write_all_atomically(paths: Sequence[Path], *, overwrite: bool = True) -> Iterator[list[Path]]:
    """Yields a temporary path for each of `paths`, and commits all of them or none if the block succeeds.

    Old and new files never exist at the same time. `overwrite` is as for a single file.
    """
    with ExitStack() as stack:
        stack.enter_context(_set_error_filename(paths[0] if len(paths) == 1 else paths[0].parent))
        paths_to_write = []
        destinations = {}  # by staged path
        for path in paths:
            check_output_path(path, overwrite)
            if path.exists() and not path.is_file():  # a pipe or a device is written to directly
                paths_to_write.append(path)
                continue
            destination = path.resolve()
            staged_path = stack.enter_context(create_staging_file(destination.parent))
            destinations[staged_path] = destination
            paths_to_write.append(staged_path)
        # Record the permissions now, because some writers (safetensors) leave a file that only its owner can read.
        modes = {
            staged_path: (destination if destination.exists() else staged_path).stat().st_mode
            for staged_path, destination in destinations.items()
        }
        yield paths_to_write
        for staged_path, mode in modes.items():
            _sync_to_disk(staged_path)
            staged_path.chmod(mode)
        _commit_files(destinations, overwrite)
        for directory in {destination.parent for destination in destinations.values()}:
            with suppress(OSError):  # not every file system can sync a directory
                _sync_to_disk(directory)


def _commit_files(destinations: dict[Path, Path], overwrite: bool) -> None:
    """Moves each staged file to its destination. If one move fails, the earlier ones are rolled back."""
    with ExitStack() as rollback:
        if overwrite and len(destinations) > 1:
            for staged_path, destination in destinations.items():
                if destination.exists():
                    backup_path = destination.replace(staged_path.with_name("old"))
                    rollback.callback(backup_path.replace, destination)
        for staged_path, destination in destinations.items():
            if overwrite:
                staged_path.replace(destination)
            else:
                _create_file_exclusively(staged_path, destination)
            if len(destinations) > 1:
                rollback.callback(destination.unlink)
        rollback.pop_all()


def _create_file_exclusively(staged_path: Path, destination: Path) -> None:
    """Gives the staged file the name `destination`. Unlike a rename, a hard link fails if that name exists."""
    try:
        destination.hardlink_to(staged_path)
    except OSError:
        # Either the name exists, or the file system has no hard links (FAT, some network mounts).
        try:
            destination.touch(exist_ok=False)
        except FileExistsError:
            raise _make_file_exists_error(destination) from None
        staged_path.replace(destination)


@contextmanager
def create_staging_file(directory: Path) -> Iterator[Path]:
    """Yields an empty file in a new staging directory inside `directory`, and removes that staging directory on exit.

    Any other file that a writer creates next to the yielded one is removed too.
    """
    remove_abandoned_staging_directories(directory)
    while True:
        staging_directory = directory / f".kgfast-{uuid.uuid4().hex}.tmp"
        staging_directory.mkdir(0o700, parents=True)  # the file that is replaced may be private
        try:
            with _try_lock(staging_directory) as is_locked:
                # Until it is locked, the directory looks abandoned. If another writer removed it, create a new one.
                if is_locked:
                    staged_path = staging_directory / "new"
                    staged_path.touch()
                    yield staged_path
                    return
        finally:
            shutil.rmtree(staging_directory, ignore_errors=True)


def remove_abandoned_staging_directories(directory: Path) -> None:
    """Removes the staging directories that killed processes left in `directory`, whatever they contain."""
    with suppress(OSError):
        for staging_directory in list(directory.glob(_STAGING_PATTERN)):
            if staging_directory.is_symlink():
                continue
            with suppress(OSError):  # for example, it belongs to another user
                with _try_lock(staging_directory) as is_locked:
                    if not is_locked:
                        continue
                    shutil.rmtree(staging_directory, ignore_errors=True)
                staging_directory.rmdir()  # NFS keeps the directory for as long as its lock file is open


@contextmanager
def _try_lock(staging_directory: Path) -> Iterator[bool]:
    """Yields whether the lock was acquired. It is not if another writer holds it or has removed the directory.

    This does not use `filelock`, which would recreate a removed directory.
    """
    lock_path = staging_directory / "lock"
    with ExitStack() as stack:
        try:
            descriptor = os.open(lock_path, os.O_RDWR | os.O_CREAT | os.O_NOFOLLOW, 0o600)
            stack.callback(os.close, descriptor)
            fcntl.flock(descriptor, fcntl.LOCK_EX | fcntl.LOCK_NB)
            # The previous holder may have deleted the file between `open` and `flock`.
            is_locked = os.path.samestat(os.fstat(descriptor), lock_path.stat())
        except (BlockingIOError, FileNotFoundError):
            is_locked = False
        yield is_locked


def _sync_to_disk(path: Path) -> None:
    descriptor = os.open(path, os.O_RDONLY)
    try:
        os.fsync(descriptor)
    finally:
        os.close(descriptor)


@contextmanager
def _set_error_filename(path: Path) -> Iterator[None]:
    """Makes an `OSError` name `path`, which the user gave, instead of a staged path."""
    try:
        yield
    except OSError as error:
        if error.errno:
            error.filename = str(path)
        raise
