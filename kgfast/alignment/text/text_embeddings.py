"""Dense embeddings of entities' texts, from a sentence-transformers model or from the user's `.npz` file."""

import importlib.util
import os
import textwrap
import zipfile
import zlib
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.nn.functional import normalize, pad

from kgfast.alignment.graph_pair import SIDES, GraphPair
from kgfast.alignment.text.text_features import CODE_SUFFIX, collect_texts
from kgfast.data.values import Values
from kgfast.errors import InputError, log

TextModel = str | os.PathLike[str]  # a model's name or directory, or a `.npz` file

_MAX_SENTENCE_LENGTH = 300  # characters
_MAX_ERROR_LENGTH = 200  # characters
_BATCH_SIZE = 128
_MEAN_PSEUDO_COUNT = 10  # shrinks the mean of a few embeddings towards zero


def embed_entities(text_model: TextModel, names: dict[str, list[str]], values: dict[str, Values]) -> dict[str, Tensor]:
    """Returns `[len(names[side]), dim]` for each side. An entity with no text, or missing from a file, gets zeros."""
    if str(text_model).lower().endswith(".npz"):
        return _read_embedding_file(Path(text_model), names)
    encoder = _load_sentence_encoder(str(text_model))
    return {side: _encode_entities(encoder, names[side], values[side]) for side in SIDES}


def update_embeddings(
    text_model: TextModel | None,
    graphs: GraphPair,
    values: dict[str, Values],
    previous_embeddings: dict[str, Tensor],
    changed_names: dict[str, set[str]],
) -> dict[str, Tensor]:
    """Returns `previous_embeddings` with new rows for the added entities and for those in `changed_names`.

    If `text_model` is None, those rows are zero.
    """
    outdated_names = {}
    for side in SIDES:
        num_previous = len(previous_embeddings[side])
        outdated_names[side] = [
            name
            for entity_id, name in enumerate(graphs[side].entities.names)
            if entity_id >= num_previous or name in changed_names[side]
        ]

    if text_model is not None:
        new_rows = embed_entities(text_model, outdated_names, values)
    else:
        new_rows = {side: table.new_zeros(1, table.shape[1]) for side, table in previous_embeddings.items()}
        if any(outdated_names.values()):
            log.warning("New texts are compared by their spelling alone, as --text-model (text_model) was not given")

    embeddings = {}
    for side, previous in previous_embeddings.items():
        if new_rows[side].shape[1] != previous.shape[1]:
            raise InputError(
                f"the text model {text_model} has dimension {new_rows[side].shape[1]}, "
                f"but the run's text embeddings have dimension {previous.shape[1]}"
            )
        entities = graphs[side].entities
        embeddings[side] = pad(previous, (0, 0, 0, len(entities) - len(previous)))
        embeddings[side][entities.lookup_ids(outdated_names[side])] = new_rows[side]
    return embeddings


def center_embeddings(embeddings: Tensor) -> Tensor:
    """Returns unit vectors without their mean direction, which mostly encodes the language. A zero row stays zero."""
    has_text = embeddings.any(1, keepdim=True)
    unit_vectors = normalize(embeddings)
    mean = unit_vectors.sum(0) / (has_text.sum() + _MEAN_PSEUDO_COUNT)
    return normalize(unit_vectors - mean) * has_text


def _load_sentence_encoder(text_model: str) -> Any:
    """Returns the `SentenceTransformer` with this name or directory. Raises `InputError` if it cannot be loaded."""
    if importlib.util.find_spec("sentence_transformers") is None:
        raise InputError("--text-model (text_model) requires sentence-transformers: pip install sentence-transformers")
    try:
        from sentence_transformers import SentenceTransformer

        encoder = SentenceTransformer(text_model, device="cpu")
        encoder.encode([""])  # a model with no modules or no tokenizer loads, and fails only here
    except MemoryError:
        raise
    except Exception as error:  # the library and its dependencies raise exceptions with no common base class
        cause = textwrap.shorten(f"{type(error).__name__}: {error}", _MAX_ERROR_LENGTH)
        raise InputError(
            f"cannot load the text model {text_model!r}: --text-model (text_model) must be the name or directory of a "
            f"sentence-transformers model, or a .npz file. {cause}"
        ) from error
    return encoder


def _build_sentence(name: str, values: list[tuple[str, str]]) -> str:
    """Joins an entity's texts other than codes. The shortest come first, so truncation removes long descriptions."""
    texts = [text for attribute, text in collect_texts(name, values) if not attribute.endswith(CODE_SUFFIX)]
    return "; ".join(sorted(texts, key=len))[:_MAX_SENTENCE_LENGTH]


def _encode_entities(encoder: Any, names: list[str], values: Values) -> Tensor:
    values_by_name = values.group_by_name()
    sentences = [_build_sentence(name, values_by_name.get(name, [])) for name in names]
    # The extra sentence gives the result its dimension even if `names` is empty.
    embeddings = encoder.encode(["", *sentences], batch_size=_BATCH_SIZE, convert_to_tensor=True)[1:].float()
    has_text = torch.tensor([bool(sentence) for sentence in sentences])
    return embeddings * has_text[:, None]


def _read_embedding_file(path: Path, names: dict[str, list[str]]) -> dict[str, Tensor]:
    """Reads a file in the format that `kgfast embed` writes."""
    try:
        with path.open("rb") as file, np.load(file, allow_pickle=False) as arrays:
            keys = list(zip(arrays["sides"].tolist(), arrays["names"].tolist(), strict=True))
            row_by_key = {key: row for row, key in enumerate(keys)}
            vectors = torch.from_numpy(arrays["vectors"].astype(np.float32))
    except OSError as error:
        raise InputError(f"cannot load the text model {str(path)!r}: {error.strerror or error}") from None
    except (KeyError, ValueError, TypeError, EOFError, zipfile.BadZipFile, zlib.error) as error:
        raise InputError(f"{path} must hold the arrays names, sides and vectors, of equal length: {error}") from None
    if vectors.dim() != 2 or len(vectors) != len(keys) or not vectors.isfinite().all():
        raise InputError(f"{path}: the array vectors must have one row of finite numbers for each name")

    vectors = pad(vectors, (0, 0, 0, 1))  # index -1 selects this row of zeros
    embeddings = {}
    for side, side_names in names.items():
        row_index = [row_by_key.get((side, name), -1) for name in side_names]
        if row_index and max(row_index) < 0:
            raise InputError(f"{path} has no vector for any entity of the {side} graph, such as {side_names[0]!r}")
        embeddings[side] = vectors[row_index]
    return embeddings
