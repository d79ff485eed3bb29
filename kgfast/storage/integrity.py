"""Protects a model's link to its saved runs: lazy checksum verification, and detection of conflicting saves.

Hashing a large run takes longer than a query, so its large matrices are verified on first use. A model declares each
field that holds such tensors as a `VerifiedField`, and reading that field verifies them.
"""

import hashlib
from collections.abc import Iterable
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, field
from pathlib import Path
from types import SimpleNamespace
from typing import Any, Generic, NamedTuple, TypeVar, cast

import torch
from torch import Tensor

from kgfast.errors import InputError

_BLOCK_BYTES = 4 << 20

BlockChecksums = dict[str, list[str]]  # by tensor key: the SHA-256 of each block
_T = TypeVar("_T")


def make_damage_error(path: Path) -> InputError:
    return InputError(f"{path} is damaged: it was truncated or modified after it was saved")


def compute_block_checksums(tensors: dict[str, Tensor]) -> BlockChecksums:
    return {key: _hash_blocks(tensor, range(_count_blocks(tensor))) for key, tensor in sorted(tensors.items())}


def _count_blocks(tensor: Tensor) -> int:
    """An empty tensor has one block, so that its dtype and shape have a checksum."""
    return max((tensor.nbytes + _BLOCK_BYTES - 1) // _BLOCK_BYTES, 1)


def _hash_blocks(tensor: Tensor, block_ids: Iterable[int]) -> list[str]:
    """Each checksum also covers the tensor's dtype and shape, which the file's header holds."""
    content = tensor.reshape(-1).view(torch.uint8).numpy()
    layout = f"{tensor.dtype} {list(tensor.shape)}".encode()

    def hash_block(block_id: int) -> str:
        hasher = hashlib.sha256(layout)
        hasher.update(content[block_id * _BLOCK_BYTES : (block_id + 1) * _BLOCK_BYTES].data)
        return hasher.hexdigest()

    with ThreadPoolExecutor(torch.get_num_threads()) as executor:
        return list(executor.map(hash_block, block_ids))


def _find_blocks_of_rows(tensor: Tensor, row_ids: Tensor) -> set[int]:
    """Returns the ids of the blocks that hold any byte of the rows `row_ids`."""
    row_bytes = tensor.nbytes // len(tensor)
    row_ids = row_ids[row_ids < len(tensor)].unique()  # later rows were appended after the file was written
    first_blocks = row_ids * row_bytes // _BLOCK_BYTES
    last_blocks = ((row_ids + 1) * row_bytes - 1) // _BLOCK_BYTES
    block_spans = set(zip(first_blocks.tolist(), last_blocks.tolist(), strict=True))
    return {block_id for first, last in block_spans for block_id in range(first, last + 1)}


class BlockVerifier:
    """Compares the blocks of a mapped file's tensors with their checksums, on request and at most once each."""

    def __init__(
        self, path: Path = Path(), tensors: dict[str, Tensor] | None = None, checksums: BlockChecksums | None = None
    ) -> None:
        self._path = path
        self._checksums = checksums or {}
        self._pending_tensors = dict(tensors or {})
        block_counts = {key: _count_blocks(tensor) for key, tensor in self._pending_tensors.items()}
        if block_counts != {key: len(digests) for key, digests in self._checksums.items()}:
            raise make_damage_error(path)
        self._pending_blocks = {key: set(range(count)) for key, count in block_counts.items()}

    def verify_tensor(self, key: str, row_ids: Tensor | None = None) -> None:
        """Raises `InputError` if the tensor `key` is damaged. With `row_ids`, only their blocks are read."""
        tensor = self._pending_tensors.get(key)
        if tensor is None:
            return
        blocks = self._pending_blocks[key].copy()
        if row_ids is not None:
            blocks &= _find_blocks_of_rows(tensor, row_ids)
        block_ids = sorted(blocks)
        if _hash_blocks(tensor, block_ids) != [self._checksums[key][block_id] for block_id in block_ids]:
            raise make_damage_error(self._path)
        self._pending_blocks[key] -= blocks
        if not self._pending_blocks[key]:
            self._pending_tensors.pop(key, None)  # so that a derived model does not keep these pages mapped

    def verify_all_tensors(self, skipped_prefix: str | None = None) -> None:
        """Verifies every tensor whose key does not start with `skipped_prefix`."""
        for key in list(self._pending_tensors):
            if skipped_prefix is None or not key.startswith(skipped_prefix):
                self.verify_tensor(key)

    def __reduce__(self) -> tuple[Any, ...]:
        """Verifies everything before a model is pickled or deep-copied, since the copy has no checksums."""
        self.verify_all_tensors()
        return BlockVerifier, ()


class _KnownVersion(NamedTuple):
    """The run that a directory held when a model was last loaded from it or saved to it."""

    sha256: dict[str, str]
    lineage_start: int
    was_loaded: bool


@dataclass(frozen=True)
class Origin:
    """The storage state that a model shares with the models derived from it.

    A lineage is a sequence of generations in one directory, each saved by a model derived from the one before.
    """

    verifier: BlockVerifier = field(default_factory=BlockVerifier)
    _version_by_directory: dict[Path, _KnownVersion] = field(default_factory=dict)

    def record_version(self, directory: Path, manifest: dict[str, Any], was_loaded: bool = False) -> None:
        """Records that the model was just loaded from or saved to `directory`, which has `manifest`."""
        directory = directory.resolve()
        previous = self._version_by_directory.get(directory)
        was_loaded = was_loaded or (previous is not None and previous.was_loaded)
        self._version_by_directory[directory] = _KnownVersion(
            manifest["sha256"], _get_lineage_start(manifest), was_loaded
        )

    def find_lineage_start(self, directory: Path, manifest: dict[str, Any]) -> int | None:
        """Returns the first generation of the lineage that a save would continue, or None if it would start one.

        Raises:
            InputError: The save would undo another writer's update of the run.
        """
        known = self._version_by_directory.get(directory.resolve())
        if known is None:
            return None
        lineage_start = _get_lineage_start(manifest)
        if known.sha256 == manifest["sha256"]:
            return lineage_start
        # Unrelated models may overwrite each other, unless one was loaded from the directory or derives from the other.
        if known.was_loaded or known.lineage_start == lineage_start:
            action = "loaded from" if known.was_loaded else "saved to"
            raise InputError(
                f"{directory} has changed since this model was {action} it, and saving would undo that; "
                "load it again and repeat your changes, or save to another directory"
            )
        return None


def _get_lineage_start(manifest: dict[str, Any]) -> int:
    return manifest.get("since", manifest["generation"])


class VerifiedField(Generic[_T]):
    """A required field of a dataclass that has an `_origin`. Reading it first verifies the tensors of the loaded run.

    Tensors whose keys start with `skipped_prefix` are left unverified, for a field whose readers do not need them.
    """

    def __init__(self, skipped_prefix: str | None = None) -> None:
        self._skipped_prefix = skipped_prefix

    def __set_name__(self, owner: type, name: str) -> None:
        self._name = name

    def __get__(self, model: Any, owner: type | None = None) -> _T:
        if model is None:
            raise AttributeError(self._name)  # which tells `dataclass` that the field has no default
        model._origin.verifier.verify_all_tensors(self._skipped_prefix)
        return vars(model)[self._name]

    def __set__(self, model: Any, value: _T) -> None:
        vars(model)[self._name] = value


def get_unverified_fields(model: _T) -> _T:
    """Returns the fields of `model` without verifying anything, to read names, shapes and one-dimensional tensors.

    Those are verified when a run is loaded. The caller must verify any row of a matrix that it reads.
    """
    return cast(_T, SimpleNamespace(**vars(model)))
