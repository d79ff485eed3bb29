"""Vocabularies, which map names to integer ids, and graphs of `[T, 3]` triples of ids: head, relation, tail."""

import difflib
import json
import math
import re
import unicodedata
from bisect import bisect_left
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property
from itertools import chain, compress, count, islice
from operator import ge, itemgetter
from typing import Any
from urllib.parse import unquote

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from kgfast import _budgets
from kgfast.errors import log
from kgfast.io.column_order import check_order_by_counts, reject_column_order
from kgfast.io.headers import MIN_EVIDENCE_ROWS
from kgfast.io.names import NameRows, Rows
from kgfast.io.normalization import normalize_name, strip_brackets, unquote_name

_MAX_HASHED_NAMES = 1 << 18  # a larger vocabulary uses binary search
_MAX_COMPARED_NAMES = 5000  # for a suggestion
_MAX_SUGGESTIONS = 3
_ENTITY_COLUMNS = slice(0, 3, 2)
_RELATION_COLUMN = slice(1, 2)


def _compute_bounds(triples: Tensor) -> list[int]:
    """Returns the exclusive upper bound of each column."""
    return [int(column.max()) + 1 for column in triples.numpy().T]


def _pack_triples(triples: NDArray[Any], bounds: list[int]) -> NDArray[Any]:
    """Returns `[T]` keys that sort in the lexicographic order of `triples`.

    A key is the int64 `(head * bounds[1] + relation) * bounds[2] + tail`. If that could overflow, it is instead the
    12 bytes of the three ids as big-endian uint32.
    """
    if math.prod(bounds) >= 2**63:
        return np.ascontiguousarray(triples, ">u4").view("S12")[:, 0]
    keys = triples[:, 0].astype(np.int64)
    for column in (1, 2):
        keys *= bounds[column]
        keys += triples[:, column]
    return keys


def _unpack_triples(keys: NDArray[Any], bounds: list[int]) -> NDArray[np.int64]:
    """The inverse of `_pack_triples`."""
    if keys.dtype != np.int64:
        return keys.view(">u4").reshape(-1, 3).astype(np.int64)
    triples = np.empty((len(keys), 3), np.int64)
    for start in range(0, len(keys), _budgets.MAX_CHUNK_EDGES):
        chunk = slice(start, start + _budgets.MAX_CHUNK_EDGES)
        remaining = keys[chunk]
        for column in (2, 1):
            quotient = remaining // bounds[column]  # NumPy's divmod is several times slower
            triples[chunk, column] = remaining - quotient * bounds[column]
            remaining = quotient
        triples[chunk, 0] = remaining
    return triples


def deduplicate_triples(triples: Tensor) -> Tensor:
    """Returns the distinct rows of `triples` in lexicographic order, as int64."""
    if not len(triples):
        return triples.long()
    bounds = _compute_bounds(triples)
    keys = _pack_triples(triples.numpy(), bounds)
    del triples  # frees the input if the caller has no reference to it
    keys.sort()
    keys = keys[np.append(True, keys[1:] != keys[:-1])]
    return torch.from_numpy(_unpack_triples(keys, bounds))


def argsort_triples(triples: Tensor) -> Tensor:
    """Returns the stable permutation that sorts `triples`. It is fast if they are almost sorted."""
    if not len(triples):
        return triples[:, 0]
    keys = _pack_triples(triples.numpy(), _compute_bounds(triples))
    return torch.from_numpy(keys.argsort(kind="stable"))


def is_among(triples: Tensor, others: Tensor) -> Tensor:
    """Returns a mask of the rows of `triples` that are also rows of `others`."""
    if not len(triples) or not len(others):
        return torch.zeros(len(triples), dtype=torch.bool)
    bounds = list(map(max, _compute_bounds(triples), _compute_bounds(others)))

    # Sort only those of `others` that share a head with `triples`, which are usually few.
    is_head = np.zeros(bounds[0], np.bool_)
    is_head[triples.numpy()[:, 0]] = True
    chunks = (chunk.numpy() for chunk in others.split(_budgets.MAX_CHUNK_EDGES))
    keys = np.concatenate([_pack_triples(chunk.compress(is_head[chunk[:, 0]], axis=0), bounds) for chunk in chunks])
    keys.sort()

    # The keys may be byte strings, which torch and therefore `lookup_sorted` cannot represent.
    search_keys = _pack_triples(triples.numpy(), bounds)
    return torch.from_numpy(keys.searchsorted(search_keys, "left") < keys.searchsorted(search_keys, "right"))


class _SortedNameIndex(Mapping[str, int]):
    """Maps names to ids by binary search in the first `sorted_count` names, and by a dict of the later ones.

    The names from training are sorted, and hashing millions of them would delay the first query by a second.
    """

    def __init__(self, names: list[str], sorted_count: int) -> None:
        self.sorted_count = sorted_count
        self._names = names
        self._appended_ids = dict(zip(names[sorted_count:], count(sorted_count)))

    def __getitem__(self, name: str) -> int:
        index = bisect_left(self._names, name, 0, self.sorted_count)
        return index if index < self.sorted_count and self._names[index] == name else self._appended_ids[name]

    def __iter__(self) -> Iterator[str]:
        return iter(self._names)

    def __len__(self) -> int:
        return len(self._names)


class Vocabulary:
    """A list of distinct names. The id of a name is its index."""

    def __init__(self, names: Iterable[str]) -> None:
        self.names = list(names)

    @cached_property
    def ids_by_name(self) -> "dict[str, int] | _SortedNameIndex":
        """Matches only exact spellings, unlike `get`."""
        if len(self) <= _MAX_HASHED_NAMES:
            return dict(zip(self.names, count()))
        # The sorted prefix ends at the first name that is not greater than its predecessor.
        is_descent = map(ge, self.names, islice(self.names, 1, None))
        sorted_count = next(compress(count(1), is_descent), len(self))
        return _SortedNameIndex(self.names, sorted_count)

    def __len__(self) -> int:
        return len(self.names)

    def __reduce__(self) -> tuple[Any, ...]:
        encoded_names = torch.frombuffer(bytearray(json.dumps(self.names), "ascii"), dtype=torch.uint8)
        return _PackedVocabulary, (encoded_names, len(self))

    def __contains__(self, name: str) -> bool:
        return self.get(name) >= 0

    def get(self, name: str, default: int = -1) -> int:
        """Returns the id of `name` as spelled, or else normalised, or else without angle brackets.

        The exact spelling has priority, because a saved run may contain both "a" and "a ".
        """
        name_id = self.ids_by_name.get(name)
        if name_id is not None:
            return name_id
        name = normalize_name(name)
        bare_name = strip_brackets(name)
        return self.ids_by_name.get(name, self.ids_by_name.get(bare_name, self._ids_by_alias.get(bare_name, default)))

    @cached_property
    def _ids_by_alias(self) -> dict[str, int]:
        """The ids of names that a saved run stores with spaces, quotes or brackets, by their normalised spellings."""
        all_text = "\n".join(self.names)
        if all_text.isascii() and not any(character in all_text for character in ' "<'):
            return {}  # ten times as fast as testing each name
        candidates = [name for name in self.names if not name.isascii() or name[0] in ' "<' or name[-1] == " "]
        # In reverse, so that the first of several names with one alias is the one that remains.
        return {alias: self.ids_by_name[name] for name in reversed(candidates) if (alias := unquote_name(name)) != name}

    def find_respellings(self, names: Iterable[str]) -> dict[str, str]:
        """Maps `names` to their spellings in this vocabulary, or new ones to their normalised spellings.

        Names that would not change are omitted.
        """
        respellings = {}
        for name in names:
            if name not in self.ids_by_name:
                name_id = self.get(name)
                spelling = self.names[name_id] if name_id >= 0 else normalize_name(name)
                if spelling != name:
                    respellings[name] = spelling
        return respellings

    def append_names(self, names: list[str]) -> "Vocabulary":
        """Returns a new vocabulary with `names` at the end. It copies the index, which is faster than rebuilding it."""
        extended = Vocabulary(chain(self.names, names))
        index = self.ids_by_name
        if isinstance(index, dict):
            extended.ids_by_name = index | dict(zip(names, count(len(self))))
        else:
            extended.ids_by_name = _SortedNameIndex(extended.names, index.sorted_count)
        return extended

    def lookup_ids(self, names: Iterable[str]) -> Tensor:
        """Returns the id of each of `names`, or -1 if it is unknown."""
        return torch.from_numpy(np.fromiter(map(self.get, names), np.int64))

    def format_suggestion(self, unknown_name: str) -> str:
        """Returns "; did you mean ...?" to append to a message about `unknown_name`, or "" if no name is similar."""
        similar_names = self._find_similar_names(unknown_name)
        if not similar_names:
            return ""
        if _normalize_nfkc(similar_names[0]) == _normalize_nfkc(unknown_name):
            # The two look the same, so their non-ASCII characters are escaped.
            return f"; did you mean {similar_names[0]!a} rather than {unknown_name!a}?"
        *others, last = map(repr, similar_names)
        return f"; did you mean {', '.join(others)} or {last}?" if others else f"; did you mean {last}?"

    def _find_similar_names(self, unknown_name: str) -> list[str]:
        """Returns the names that resemble `unknown_name`, in full or in the local name of an IRI, best first."""
        search_key = _make_fuzzy_key(unknown_name)
        full_spellings = ((name, name) for name in self.names)
        local_spellings = ((extract_local_name(name), name) for name in self.names if ":" in name)
        names_by_key: dict[str, list[str]] = {}
        for spelling, name in chain(full_spellings, local_spellings):
            # Comparing every name would be slow in a large graph. One typo leaves the prefix or the suffix intact.
            key = _make_fuzzy_key(spelling)
            if key[:2] == search_key[:2] or key[-2:] == search_key[-2:]:
                names_by_key.setdefault(key, []).append(name)

        keys = sorted(names_by_key, key=lambda key: (key != search_key, abs(len(key) - len(search_key))))
        close_keys = difflib.get_close_matches(search_key, keys[:_MAX_COMPARED_NAMES], n=_MAX_SUGGESTIONS, cutoff=0.8)
        names = dict.fromkeys(name for key in close_keys for name in names_by_key[key])
        return sorted(names, key=lambda name: _normalize_nfkc(name) != _normalize_nfkc(unknown_name))[:_MAX_SUGGESTIONS]


class _PackedVocabulary(Vocabulary):
    """An unpickled vocabulary. Worker processes memory-map its JSON, and most of them never decode the names."""

    def __init__(self, encoded_names: Tensor, name_count: int) -> None:
        self._encoded_names = encoded_names
        self._name_count = name_count

    @cached_property
    def names(self) -> list[str]:  # type: ignore[override]
        return json.loads(self._encoded_names.numpy().tobytes())

    def __len__(self) -> int:
        return self._name_count


def extract_local_name(iri: str) -> str:
    """Returns the percent-decoded last segment of `iri`.

    A colon separates segments only if there is no slash: in `urn:isbn:1`, but not in `.../Alien:_Covenant`.
    """
    delimiter_pattern = "[/#]" if "/" in iri else "[:#]"
    return unquote(re.split(delimiter_pattern, iri.rstrip("/#>"))[-1])


def _normalize_nfkc(name: str) -> str:
    """Folds compatibility characters, such as ligatures, superscripts and full-width letters."""
    return unicodedata.normalize("NFKC", name)


def _make_fuzzy_key(name: str) -> str:
    return _normalize_nfkc(name).strip(' "<>').casefold()


@dataclass(frozen=True)
class KnowledgeGraph:
    entities: Vocabulary
    relations: Vocabulary
    triples: Tensor  # [T, 3] int64: head, relation, tail

    @classmethod
    def from_rows(cls, rows: Rows) -> "KnowledgeGraph":
        """Sorts and deduplicates the names and the triples, so the order and repetition of `rows` have no effect."""
        check_order_by_counts(rows)
        entities, entity_ids = _build_vocabulary(rows, _ENTITY_COLUMNS)
        relations, relation_ids = _build_vocabulary(rows, _RELATION_COLUMN)
        # Popping from a list passes the only reference, so `deduplicate_triples` can free its input early.
        triples = [torch.from_numpy(np.stack([entity_ids[:, 0], relation_ids[:, 0], entity_ids[:, 1]], 1))]
        del entity_ids, relation_ids
        return cls(entities, relations, deduplicate_triples(triples.pop()))

    def lookup_ids(self, triples: Sequence[tuple[str, ...]]) -> Tensor:
        """Returns `[len(triples), 3]` ids, with -1 for each unknown name."""
        if isinstance(triples, NameRows):
            ids = np.empty((len(triples), 3), np.int64)
            ids[:, _ENTITY_COLUMNS] = triples.select_columns(_ENTITY_COLUMNS).map_to_ids(self.entities)
            ids[:, _RELATION_COLUMN] = triples.select_columns(_RELATION_COLUMN).map_to_ids(self.relations)
            return torch.from_numpy(ids)
        vocabularies: list[Vocabulary] = [self.entities, self.relations, self.entities]
        columns = [vocabularies[column].lookup_ids(map(itemgetter(column), triples)) for column in range(3)]
        return torch.stack(columns, 1)

    def lookup_names(self, triples: Tensor) -> list[tuple[str, str, str]]:
        entities = self.entities.names
        relations = self.relations.names
        return [(entities[head], relations[relation], entities[tail]) for head, relation, tail in triples.tolist()]

    def respell_names(self, triples: NameRows) -> NameRows:
        """Returns `triples` with known names spelled as in this graph, and new names normalised."""
        entity_spellings = self.entities.find_respellings(triples.select_columns(_ENTITY_COLUMNS).iterate_used_names())
        relation_spellings = self.relations.find_respellings(triples.select_column(1).iterate_used_names())
        return triples.replace_names([entity_spellings, relation_spellings, entity_spellings])

    def check_column_order(self, rows: Rows) -> None:
        """Raises if `rows` have no header, and this graph's relations are in an outer column instead of the second."""

        def compute_relation_fraction(position: int) -> float:
            return (rows.names.select_column(position).map_to_ids(self.relations) >= 0).mean()

        if rows.has_header or compute_relation_fraction(1) >= 0.5:
            return
        position = max((0, 2), key=compute_relation_fraction)
        # A name such as "7" may be both an entity and a relation, and then a few rows are not enough evidence.
        is_conclusive = len(rows) >= MIN_EVIDENCE_ROWS or rows.names[0][position] not in self.entities
        if compute_relation_fraction(position) == 1 and is_conclusive:
            reject_column_order(rows, position)


def _build_vocabulary(rows: Rows, columns: slice) -> tuple[Vocabulary, NDArray[np.int32]]:
    """Returns the sorted, normalised names in `columns` of `rows`, and the `[rows, columns]` ids of the fields."""
    names = rows.names.select_columns(columns).sort_names(np.any(rows.usage_masks[columns], axis=0))
    irregular_names = [name for name in names.distinct_names if not name.isascii() or name != name.strip()]
    respellings = {name: spelling for name in irregular_names if (spelling := normalize_name(name)) != name}
    if respellings:  # normalising may merge names and change their order
        names = names.replace_names([respellings] * names.codes.shape[1])
        names = names.sort_names(names.compute_usage_mask())
    vocabulary = Vocabulary(names.distinct_names)
    warn_about_confusable_names(list(map(normalize_name, irregular_names)), vocabulary, rows)
    return vocabulary, names.codes


def warn_about_confusable_names(names: list[str], vocabulary: Vocabulary, rows: Rows) -> None:
    """Warns if the NFKC form of one of `names` is a different name in `vocabulary`.

    They are not merged, because they may really differ, as `x²` and `x2` do.
    """
    confusable_names = {
        name for name in names if (folded := _normalize_nfkc(name)) != name and folded in vocabulary.ids_by_name
    }
    if not confusable_names:
        return
    if first_occurrence := rows.names.find_first_name(lambda name: normalize_name(name) in confusable_names):
        row_index, position = first_occurrence
        name = normalize_name(rows.names[row_index][position])
        log.warning(
            "%s: %a and %a look alike but are read as different names (names affected: %d); "
            "if they mean the same, use one spelling",
            rows.format_location(row_index),
            name,
            _normalize_nfkc(name),
            len(confusable_names),
        )
