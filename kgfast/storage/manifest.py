"""A run's manifest, model.json: it names the current generation of files, and holds their checksums."""

import hashlib
import json
from pathlib import Path
from typing import Any

from kgfast._version import __version__
from kgfast.errors import InputError
from kgfast.storage.integrity import make_damage_error

FORMAT_VERSION = 3
MANIFEST_FILE = "model.json"
CHECKPOINT_DIRECTORY = "kgfast-checkpoint"  # a run of its own, inside the directory of one that is being trained

Manifest = dict[str, Any]

_HEADER_TYPES = {"format_version": int, "kgfast_version": str, "kind": str, "generation": int, "sha256": dict}
_OPTIONAL_STORAGE_KEYS = ("since", "blocks", "base", "checksum")


def build_manifest(
    kind: str, generation: int, lineage_start: int, sha256: dict[str, str], entries: Manifest
) -> Manifest:
    """Returns a manifest of the current format, with its checksum. `entries` follow the header."""
    manifest = {
        "format_version": FORMAT_VERSION,
        "kgfast_version": __version__,
        "kind": kind,
        "generation": generation,
        "since": lineage_start,
        "sha256": sha256,
    } | entries
    return manifest | {"checksum": _compute_checksum(manifest)}


def read_manifest(directory: Path) -> Manifest:
    """Returns the validated manifest of the run in `directory`, or raises an `InputError` that names the cause."""
    path = directory / MANIFEST_FILE
    if not path.is_file():
        if (directory / CHECKPOINT_DIRECTORY / MANIFEST_FILE).exists():
            raise InputError(f"{directory} has not finished training; repeat its command with --resume (resume=True)")
        cause = f"it has no {MANIFEST_FILE}" if directory.exists() else "no such file or directory"
        raise InputError(f"{directory} is not a saved run: {cause}")
    try:
        manifest = json.loads(path.read_bytes())
    except ValueError as error:
        raise InputError(f"{path} is damaged: {error}") from None
    if not (isinstance(manifest, dict) and "kgfast_version" in manifest):
        raise InputError(f"{path} was not written by kgfast")

    version = manifest.get("format_version")
    if isinstance(version, int) and version > FORMAT_VERSION:
        raise InputError(
            f"{directory} has format version {version}, and kgfast {__version__} reads only up to {FORMAT_VERSION}; "
            "upgrade kgfast"
        )
    for key, expected_type in _HEADER_TYPES.items():
        if not isinstance(manifest.get(key), expected_type):
            raise InputError(f"{path} is damaged: {key!r} is {manifest.get(key)!r}")
    if ("checksum" in manifest or "base" in manifest) and manifest.get("checksum") != _compute_checksum(manifest):
        raise make_damage_error(path)
    return manifest


def extract_details(manifest: Manifest) -> dict[str, Any]:
    """Returns the entries that describe the model, without those that describe its files."""
    storage_keys = (*_HEADER_TYPES, *_OPTIONAL_STORAGE_KEYS)
    return {key: value for key, value in manifest.items() if key not in storage_keys}


def list_required_generations(manifest: Manifest) -> list[int]:
    """Returns the generations whose files the run needs: its own, and that of its base if it is a delta."""
    generations = [manifest["generation"]]
    if "base" in manifest:
        generations.append(manifest["base"]["generation"])
    return generations


def _compute_checksum(manifest: Manifest) -> str:
    covered_entries = {key: value for key, value in manifest.items() if key not in (*_HEADER_TYPES, "checksum")}
    return hashlib.sha256(json.dumps(covered_entries, sort_keys=True).encode()).hexdigest()
