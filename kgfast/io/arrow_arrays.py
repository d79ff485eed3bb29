"""Creates and converts Arrow arrays.

Data enters Arrow as buffers and leaves it through DLPack. pyarrow's own conversions import pandas if it is installed,
and that import takes longer than a small `extend`.
"""

from collections.abc import Iterable
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from numpy.typing import NDArray

TEXT_TYPE = pa.large_string()


def make_text_array(strings: Iterable[str]) -> Any:
    encoded = list(map(str.encode, strings))
    offsets = np.cumsum([0, *map(len, encoded)], dtype=np.int64)
    buffers = [None, pa.py_buffer(offsets), pa.py_buffer(b"".join(encoded))]
    return pa.Array.from_buffers(TEXT_TYPE, len(encoded), buffers)


def convert_to_numpy(array: Any) -> NDArray[Any]:
    return np.from_dlpack(array)


def take_elements(array: Any, indices: NDArray[np.int64]) -> Any:
    return array.take(pa.Array.from_buffers(pa.int64(), len(indices), [None, pa.py_buffer(indices)]))


def match_prefix(strings: Any, pattern: str) -> NDArray[np.bool_]:
    """Returns a mask of the elements of `strings` that start with a match of `pattern`."""
    # DLPack cannot export Arrow's bit-packed booleans.
    return convert_to_numpy(pc.match_substring_regex(strings, f"^(?:{pattern})").cast(pa.uint8())) > 0


def has_match(pattern: str, text: str) -> bool:
    """Whether `pattern` occurs in `text`. Arrow's RE2 scans a long text many times faster than `re.search`."""
    return pc.match_substring_regex(make_text_array([text]), pattern)[0].as_py()
