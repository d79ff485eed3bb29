"""Reads and writes one generation of a run: the files names-N.json and tensors-N.safetensors."""

import hashlib
import json
from pathlib import Path
from typing import NamedTuple

import safetensors.torch

from kgfast.errors import InputError
from kgfast.io.atomic import write_atomically
from kgfast.storage import delta
from kgfast.storage.copy_on_write import register_file_regions
from kgfast.storage.delta import Names, Tensors
from kgfast.storage.integrity import BlockVerifier, compute_block_checksums, make_damage_error
from kgfast.storage.manifest import CHECKPOINT_DIRECTORY, Manifest

# A larger run gets block checksums, so that it can be verified lazily, and can be the base of a delta.
_MAX_SMALL_RUN_BYTES = 256 << 20


class RunContents(NamedTuple):
    names: Names
    tensors: Tensors  # memory-mapped
    verifier: BlockVerifier  # for the tensors that have not been compared with their checksums yet


def get_generation_paths(directory: Path, generation: int) -> dict[str, Path]:
    """Returns the generation's two files, under the keys that the manifest's `sha256` has."""
    return {
        "tensors": directory / f"tensors-{generation}.safetensors",
        "names": directory / f"names-{generation}.json",
    }


def read_contents(directory: Path, manifest: Manifest) -> RunContents:
    """Reads the manifest's generation, and applies it to its base if it is a delta."""
    contents = _read_generation(directory, manifest)
    if "base" not in manifest:
        return contents
    base = _read_generation(directory, manifest["base"])
    names = delta.apply_name_delta(base.names, contents.names)
    tensors = delta.apply_tensor_delta(base.tensors, contents.tensors)
    # A delta has no block checksums, so it has been verified in full. Only the base is left.
    return RunContents(names, tensors, base.verifier)


def _read_generation(directory: Path, manifest: Manifest) -> RunContents:
    """Verifies the names at once, and the tensors too unless `manifest` has block checksums for them."""
    paths = get_generation_paths(directory, manifest["generation"])
    expected_sha256 = manifest["sha256"]
    for path in paths.values():
        if not path.is_file():
            raise InputError(f"{directory} is incomplete: it has no {path.name}")

    # Both files are opened before either is read, so that a concurrent save cannot delete one in between.
    with paths["tensors"].open("rb") as tensor_file, paths["names"].open("rb") as name_file:
        try:
            tensors = safetensors.torch.load_file(paths["tensors"])
        except safetensors.SafetensorError:
            raise make_damage_error(paths["tensors"]) from None
        tensors.pop(delta.PADDING_KEY, None)

        name_bytes = name_file.read()
        if hashlib.sha256(name_bytes).hexdigest() != expected_sha256.get("names"):
            raise make_damage_error(paths["names"])

        if "blocks" in manifest:
            verifier = BlockVerifier(paths["tensors"], tensors, manifest["blocks"])
            register_file_regions(tensor_file, tensors)
        elif hashlib.file_digest(tensor_file, "sha256").hexdigest() == expected_sha256.get("tensors"):
            verifier = BlockVerifier()
        else:
            raise make_damage_error(paths["tensors"])
    return RunContents(json.loads(name_bytes), tensors, verifier)


def write_generation(
    directory: Path, generation: int, names: Names, tensors: Tensors, base: Manifest | None
) -> tuple[dict[str, str], Manifest]:
    """Writes a generation's files: as a delta if `base`, an earlier generation in `directory`, allows one.

    Returns:
        The SHA-256 of each file, and the manifest's entry `base` or `blocks` if the files need one.
    """
    tensors = {key: tensor.cpu().contiguous() for key, tensor in tensors.items()}
    entries: Manifest = {}
    changes = None if base is None else _compute_delta(directory, base, names, tensors)
    if base is not None and changes is not None:
        names, tensors = changes
        entries["base"] = {key: base[key] for key in ("generation", "sha256", "blocks")}
    elif _is_large(tensors) and directory.name != CHECKPOINT_DIRECTORY:  # a checkpoint is always read in full
        entries["blocks"] = compute_block_checksums(tensors)
        tensors = delta.add_padding(tensors)

    paths = get_generation_paths(directory, generation)
    with write_atomically(paths["tensors"]) as staging_path:
        try:
            safetensors.torch.save_file(tensors, staging_path)
        except safetensors.SafetensorError as error:
            raise OSError(f"could not write {paths['tensors']}: {error}") from None
    with write_atomically(paths["names"]) as staging_path:
        # On one line, so that git's conversion of line endings cannot change the checksum.
        staging_path.write_text(json.dumps(names, ensure_ascii=False), encoding="utf-8")
    return {key: _hash_file(path) for key, path in paths.items()}, entries


def _compute_delta(directory: Path, base: Manifest, names: Names, tensors: Tensors) -> tuple[Names, Tensors] | None:
    """Returns the difference from the generation `base`, or None if the run should be saved in full."""
    if "blocks" not in base:
        return None
    try:
        base_contents = _read_generation(directory, base)
        name_delta = delta.compute_name_delta(base_contents.names, names)
        if name_delta is None:
            return None
        tensor_delta = delta.compute_tensor_delta(base_contents.tensors, tensors)
        if tensor_delta is None:
            return None
        # A row may differ because the base is damaged. Rows that equal the verified model's need no hashing.
        for key, base_tensor in base_contents.tensors.items():
            changed_rows = delta.get_row_ids(tensor_delta, key) if base_tensor.numel() else None
            base_contents.verifier.verify_tensor(key, changed_rows)
    except InputError:
        return None  # a full save replaces the damaged base
    return name_delta, tensor_delta


def _is_large(tensors: Tensors) -> bool:
    return sum(tensor.nbytes for tensor in tensors.values()) > _MAX_SMALL_RUN_BYTES


def _hash_file(path: Path) -> str:
    with path.open("rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()
