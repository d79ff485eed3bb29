"""Converts a run of an older format to the current one as it is loaded. No other module knows the older layouts.

An aligner needs no conversion. These parts of a predictor are optional in the current format, and stay absent from a
run that format 1 wrote: `chances.weights`, `thresholds.least_fit`, and the sibling rows of `stand_ins.weight`.
"""

import hashlib
from collections.abc import Iterable

import torch
from torch import Tensor

from kgfast.errors import log
from kgfast.storage.delta import Names, Tensors
from kgfast.storage.generations import RunContents


def migrate_contents(format_version: int, kind: str, contents: RunContents) -> RunContents:
    """Returns `contents` in the current format."""
    if format_version >= 3 or kind != "predictor":
        return contents
    # A run of format 1 that was saved again as format 2 kept its layout, so both steps apply to both versions.
    return _migrate_removed_triples(_migrate_format_1_layout(contents))


def _migrate_format_1_layout(contents: RunContents) -> RunContents:
    names: Names = {"values": []} | contents.names
    tensors: Tensors = dict(contents.tensors)
    if "learned" not in tensors:
        # The count of training triples is unknown. With its upper bound, a warm start never validates on one of them.
        tensors["learned"] = torch.tensor(len(tensors["triples"]))
    if "thresholds.guess" in tensors:
        # Format 1 has one more entry, for unknown relations.
        tensors["thresholds.guess"] = tensors["thresholds.guess"][: len(tensors["thresholds.cut"])]
    return contents._replace(names=names, tensors=tensors)


def _migrate_removed_triples(contents: RunContents) -> RunContents:
    """Format 2 stores each removed triple as ids and as digests of its names. Format 3 stores the names."""
    tensors = dict(contents.tensors)
    ids = tensors.pop("removed.triples", None)
    digests = tensors.pop("removed.digests", None)
    removed_names = []
    if ids is not None and digests is not None:
        contents.verifier.verify_tensor("removed.triples")
        contents.verifier.verify_tensor("removed.digests")
        removed_names = _decode_removed_triples(contents.names, ids, digests)
    return contents._replace(names=contents.names | {"removed": removed_names}, tensors=tensors)


def _index_by_digest(names: Iterable[str]) -> dict[int, str]:
    """Format 2's digest of a name is the first 8 bytes of its SHA-256, as a little-endian int64."""
    return {int.from_bytes(hashlib.sha256(name.encode()).digest()[:8], "little", signed=True): name for name in names}


def _decode_removed_triples(names: Names, ids: Tensor, digests: Tensor) -> list[str]:
    """Returns the removed triples as a flat list of names, without those that have a name which the run lacks.

    An id of -1 stands for a name outside the graph. Pending triples or values may still have that name.
    """
    name_by_digest = {}
    if (ids < 0).any():
        name_by_digest = _index_by_digest({*names["waiting"], *names["values"][::3]})
    vocabularies = names["entities"], names["relations"], names["entities"]
    removed_names: list[str] = []
    for triple_ids, triple_digests in zip(ids.tolist(), digests.tolist(), strict=True):
        triple = [
            vocabulary[index] if index >= 0 else name_by_digest.get(digest, "")
            for vocabulary, index, digest in zip(vocabularies, triple_ids, triple_digests, strict=True)
        ]
        if all(triple):
            removed_names += triple
    dropped_count = len(ids) - len(removed_names) // 3
    if dropped_count:
        log.warning(
            "Removed triples with a name that has left this run: %s. Their digests are not loaded, and saving the run "
            "erases them, so delete those triples from any file that you give to `train --from`",
            f"{dropped_count:,}",
        )
    return removed_names
