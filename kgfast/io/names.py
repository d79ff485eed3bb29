"""Rows of names, stored dictionary-encoded so that a row needs no Python object.

A *code* is an index into the distinct names of one source. An *id* is an index into a graph's `Vocabulary`.
"""

from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from itertools import chain, compress, count, repeat
from operator import eq
from typing import Any, Protocol, overload

import numpy as np
from numpy.typing import NDArray

from kgfast import _budgets

Codes = NDArray[np.int32]
ValueRow = tuple[str, str, str]  # entity, attribute, text


class IdLookup(Protocol):
    def get(self, name: str, default: int, /) -> int: ...


def _make_code_table(names: Sequence[str] = ()) -> defaultdict[str, int]:
    """Returns a dict that maps each of `names` to its index, and assigns the next code to any new key."""
    return defaultdict(count(len(names)).__next__, zip(names, count()))


@dataclass(frozen=True, eq=False, repr=False)
class NameRows(Sequence[tuple[str, ...]]):
    """An immutable sequence of tuples of names."""

    distinct_names: list[str]  # shared with slices, so a name may occur in no row
    codes: Codes  # [rows, columns], indices into `distinct_names`

    @classmethod
    def create_empty(cls, column_count: int) -> "NameRows":
        return cls([], np.empty((0, column_count), np.int32))

    def __len__(self) -> int:
        return len(self.codes)

    @overload
    def __getitem__(self, index: int) -> tuple[str, ...]: ...
    @overload
    def __getitem__(self, index: slice) -> "NameRows": ...
    def __getitem__(self, index: int | slice) -> "tuple[str, ...] | NameRows":
        if isinstance(index, slice):
            return NameRows(self.distinct_names, self.codes[index])
        return tuple(self.distinct_names[code] for code in self.codes[index].tolist())

    def __iter__(self) -> Iterator[tuple[str, ...]]:
        for start in range(0, len(self), _budgets.MAX_CHUNK_ROWS):
            code_columns = self.codes[start : start + _budgets.MAX_CHUNK_ROWS].T.tolist()
            yield from zip(*(map(self.distinct_names.__getitem__, codes) for codes in code_columns), strict=True)

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Sequence) and len(self) == len(other) and all(map(eq, self, other))

    def select_columns(self, positions: slice) -> "NameRows":
        return NameRows(self.distinct_names, self.codes[:, positions])

    def select_column(self, position: int) -> "NameRows":
        return self.select_columns(slice(position, position + 1))

    def compute_usage_mask(self) -> NDArray[np.bool_]:
        """Returns a mask over `distinct_names` of those that occur in a row."""
        is_used = np.zeros(len(self.distinct_names), np.bool_)
        for column_codes in self.codes.T:
            is_used[column_codes] = True
        return is_used

    def iterate_used_names(self) -> Iterator[str]:
        return compress(self.distinct_names, self.compute_usage_mask().tolist())

    def map_to_ids(self, id_lookup: IdLookup) -> NDArray[np.int32]:
        """Returns `[rows, columns]` ids, with -1 for a name that `id_lookup` lacks. Each name is looked up once."""
        is_used = self.compute_usage_mask()
        used_names = compress(self.distinct_names, is_used.tolist())
        id_by_code = np.empty(len(self.distinct_names), np.int32)
        id_by_code[is_used] = np.fromiter(map(id_lookup.get, used_names, repeat(-1)), np.int32)
        return id_by_code[self.codes]

    def sort_names(self, is_used: NDArray[np.bool_]) -> "NameRows":
        """Returns equal rows whose `distinct_names` are sorted and all used. `is_used` is the usage mask.

        The new codes can serve as ids. Unlike `map_to_ids`, this hashes no name.
        """
        sorted_codes = sorted(np.flatnonzero(is_used).tolist(), key=self.distinct_names.__getitem__)
        new_code_by_old = np.empty(len(self.distinct_names), np.int32)
        new_code_by_old[sorted_codes] = np.arange(len(sorted_codes))
        return NameRows(list(map(self.distinct_names.__getitem__, sorted_codes)), new_code_by_old[self.codes])

    def find_first_name(self, predicate: Callable[[str], Any]) -> tuple[int, int] | None:
        """Returns the row and column of the first name that satisfies `predicate`, which is called once per name."""
        is_name_match = np.fromiter(map(bool, map(predicate, self.distinct_names)), np.bool_)
        if not is_name_match.any():
            return None
        is_field_match = is_name_match[self.codes]
        if not is_field_match.any():
            return None
        return divmod(int(is_field_match.argmax()), is_field_match.shape[1])

    def replace_names(self, mappings: Sequence[Mapping[str, str]]) -> "NameRows":
        """Applies `mappings[i]` to column `i`. A name that is not a key of its mapping is unchanged."""
        if not any(mappings):
            return self
        code_table = _make_code_table()
        codes = np.empty_like(self.codes)
        for position, mapping in enumerate(mappings):
            column = self.select_column(position)
            new_codes = {name: code_table[mapping.get(name, name)] for name in column.iterate_used_names()}
            codes[:, [position]] = column.map_to_ids(new_codes)
        return NameRows(list(code_table), codes)

    def append_rows(self, rows: Iterable[tuple[str, ...]]) -> "NameRows":
        """Returns these rows followed by `rows`."""
        names = list(chain.from_iterable(rows))
        if not names:
            return self
        code_table = _make_code_table(self.distinct_names)
        codes = np.fromiter(map(code_table.__getitem__, names), np.int32).reshape(-1, self.codes.shape[1])
        return NameRows(list(code_table), np.concatenate([self.codes, codes]))


@dataclass(frozen=True)
class Rows:
    """The rows of one source, with their locations. Names are not normalised yet: `Vocabulary` does that."""

    location_prefix: str  # such as "pairs.tsv, line" or "pairs, row"
    numbers: NDArray[np.int32]  # the line or row number of each row, starting from 1
    names: NameRows
    has_header: bool = True  # if false, the columns were assigned by position
    delimiter: str = ""  # empty unless the source is delimited text
    values: list[ValueRow] = field(default_factory=list)  # with normalised entities and attributes

    def __len__(self) -> int:
        return len(self.names)

    @cached_property
    def usage_masks(self) -> list[NDArray[np.bool_]]:
        """For each column, a mask over `names.distinct_names` of those that occur in it."""
        column_count = self.names.codes.shape[1]
        return [self.names.select_column(position).compute_usage_mask() for position in range(column_count)]

    def format_location(self, row_index: int) -> str:
        """Returns the start of a message about a row, such as "pairs.tsv, line 7"."""
        return f"{self.location_prefix} {self.numbers[row_index]}"
