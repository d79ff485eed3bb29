"""Dictionary-encodes a stream of columns of names."""

from array import array
from collections import defaultdict
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from numpy.typing import NDArray

from kgfast import _budgets
from kgfast.io.arrow_arrays import convert_to_numpy, make_text_array, take_elements
from kgfast.io.names import Codes

# Every flush hashes the known names again. It is amortised by waiting for this many pending strings per known name.
_PENDING_STRINGS_PER_NAME = 6


class NameEncoder:
    """Assigns a code to each distinct name, and records the code of every field.

    Strings are hash-partitioned into 256 buckets, which are encoded one at a time. A single hash table of millions of
    names misses the cache, and takes three times as long.
    """

    def __init__(self) -> None:
        self.name_count = 0
        empty_array = make_text_array([])
        # For each bucket: one array of its known names, followed by arrays of pending strings.
        self._arrays_by_bucket = defaultdict[int, list[Any]](lambda: [empty_array])
        # For each bucket: the codes of its known names.
        self._codes_by_bucket = defaultdict[int, Codes](lambda: np.empty(0, np.int32))
        self._pending_buckets = bytearray()  # the bucket of each pending string, in order of arrival
        self._pending_indices: list[NDArray[np.int32]] = []  # per batch, [rows, columns] indices of pending strings
        self._field_codes = array("i")  # row-major; unlike a NumPy array, this grows in place

    def add_columns(self, columns: list[Any]) -> None:
        """Queues a batch of rows, given as Arrow string arrays of equal length."""
        # Append the strings of each column to the pending ones, and record which of them each field is.
        pending_indices = np.empty((len(columns[0]), len(columns)), np.int32)
        start = len(self._pending_buckets)
        new_arrays = []
        for position, strings in enumerate(columns):
            is_relation_or_label = position % 2 == 1 and len(columns) > 2
            if is_relation_or_label:  # few distinct values, so each is queued only once
                encoded = strings.dictionary_encode()
                strings = encoded.dictionary
                pending_indices[:, position] = start + convert_to_numpy(encoded.indices)
            else:
                pending_indices[:, position] = start + np.arange(len(strings))
            new_arrays.append(strings)
            start += len(strings)

        # Sort the new strings by bucket, and give each bucket its slice.
        strings = pa.concat_arrays(new_arrays)
        buckets = _compute_buckets(strings)
        strings = take_elements(strings, buckets.argsort(kind="stable"))
        for bucket, size in enumerate(np.bincount(buckets).tolist()):
            if size:
                self._arrays_by_bucket[bucket].append(strings.slice(0, size))
                strings = strings.slice(size)
        self._pending_buckets += buckets.data
        self._pending_indices.append(pending_indices)

        if len(self._pending_buckets) > max(_budgets.MAX_CHUNK_EDGES, _PENDING_STRINGS_PER_NAME * self.name_count):
            self._flush_pending_strings()

    def _flush_pending_strings(self) -> None:
        """Encodes the pending strings, and appends the codes of their fields to `_field_codes`."""
        bucket_ordered_codes = [self._encode_bucket(bucket) for bucket in sorted(self._arrays_by_bucket)]
        # Undo the stable sort by bucket, which gives the codes in order of arrival.
        order = np.frombuffer(self._pending_buckets, np.uint8).argsort(kind="stable")
        pending_codes = np.empty(len(order), np.int32)
        pending_codes[order] = np.concatenate(bucket_ordered_codes)
        for pending_indices in self._pending_indices:
            self._field_codes.frombytes(pending_codes.take(pending_indices).tobytes())
        self._pending_buckets = bytearray()
        self._pending_indices = []

    def _encode_bucket(self, bucket: int) -> Codes:
        """Assigns codes to the new names in `bucket`, and returns the code of each of its pending strings."""
        known_count = len(self._codes_by_bucket[bucket])
        # Arrow indexes values in order of first appearance. The known names come first, so they keep their indices.
        encoded = pa.concat_arrays(self._arrays_by_bucket[bucket]).dictionary_encode()
        new_codes = self.name_count + np.arange(len(encoded.dictionary) - known_count, dtype=np.int32)
        self.name_count += len(new_codes)
        self._arrays_by_bucket[bucket] = [encoded.dictionary]
        self._codes_by_bucket[bucket] = np.append(self._codes_by_bucket[bucket], new_codes)
        return self._codes_by_bucket[bucket].take(convert_to_numpy(encoded.indices)[known_count:])

    def finish_encoding(self) -> tuple[Any, Codes]:
        """Returns the sorted distinct names as an Arrow array, and every field's index into it, in row-major order.

        A graph's ids follow the sorted order, so the Python strings are then allocated in the order of their use.
        """
        self._flush_pending_strings()
        buckets = list(self._arrays_by_bucket)
        name_codes = np.concatenate([self._codes_by_bucket[bucket] for bucket in buckets])
        names = pa.concat_arrays([self._arrays_by_bucket.pop(bucket)[0] for bucket in buckets])

        # Replace each code by the rank of its name, in place and in chunks to bound the memory.
        order = pc.sort_indices(names)
        rank_by_code = np.empty(self.name_count, np.int32)
        rank_by_code[name_codes[convert_to_numpy(order)]] = np.arange(self.name_count)
        field_codes = np.frombuffer(self._field_codes, np.int32)
        for chunk in np.array_split(field_codes, 1 + len(field_codes) // _budgets.MAX_CHUNK_EDGES):
            chunk[:] = rank_by_code.take(chunk)
        return names.take(order), field_codes


def _compute_buckets(strings: Any) -> NDArray[np.uint8]:
    """Returns an 8-bit hash of each string. It uses three bytes near the end, where names differ most."""
    _, offset_buffer, data_buffer = strings.buffers()
    offsets = np.frombuffer(offset_buffer, np.int64, len(strings) + 1)
    data = np.frombuffer(data_buffer or b"\0", np.uint8)
    lengths = np.diff(offsets)
    buckets = np.zeros(len(strings), np.uint8)
    for distance in (1, 2, 5):
        # The byte `distance` before the end of each string, or 0 if the string is shorter than that.
        byte = data.take(offsets[1:] - distance, mode="clip") * (lengths >= distance)
        buckets = buckets * np.uint8(11) + byte
    return buckets
