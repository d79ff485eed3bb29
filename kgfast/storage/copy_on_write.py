"""Copies of a large run's tensors that cost only the rows which differ: the file is mapped again, copy-on-write."""

import json
import mmap
import os
import weakref
from typing import BinaryIO, NamedTuple

import torch
from torch import Tensor
from torch.utils.weak import WeakIdKeyDictionary

from kgfast import _native


class _OpenFile:
    """Keeps a descriptor, so that the file can be mapped again after a later save has deleted it."""

    def __init__(self, file: BinaryIO) -> None:
        self.descriptor = os.dup(file.fileno())
        self.size = os.fstat(self.descriptor).st_size
        weakref.finalize(self, os.close, self.descriptor)


class _FileRegion(NamedTuple):
    """Where a memory-mapped tensor lies in its file."""

    file: _OpenFile
    offset: int  # in bytes
    modified_rows: Tensor  # ids of the tensor's rows that may differ from the file


_region_by_tensor = WeakIdKeyDictionary()


def register_file_regions(file: BinaryIO, tensors: dict[str, Tensor]) -> None:
    """Records that `tensors` map the safetensors `file`, whose position must be 0."""
    header_size = int.from_bytes(file.read(8), "little")
    header = json.loads(file.read(header_size))
    data_offset = file.tell()
    open_file = _OpenFile(file)
    for key, tensor in tensors.items():
        offset = data_offset + header[key]["data_offsets"][0]
        _region_by_tensor[tensor] = _FileRegion(open_file, offset, torch.empty(0, dtype=torch.int64))


def copy_with_rows(source: Tensor, num_rows: int, writable_rows: Tensor | None = None) -> Tensor:
    """Returns a copy of `source` that zero rows extend to `num_rows`. It is copy-on-write if `source` maps a file.

    The caller may write only to the new rows and to the ids in `writable_rows`: a later copy of the result takes
    every other row from the file.
    """
    shape = (num_rows, *source.shape[1:])
    num_bytes = source.itemsize * torch.Size(shape).numel()
    region = _region_by_tensor.get(source)
    if region is None or num_bytes == 0 or region.offset + num_bytes > region.file.size:
        result = _native.allocate_tensor(shape, source)
        result[: len(source)] = source
    else:
        # A mapping must start at an aligned offset. The new rows map whatever follows the tensor in the file.
        misalignment = region.offset % mmap.ALLOCATIONGRANULARITY
        mapping = mmap.mmap(
            region.file.descriptor,
            misalignment + num_bytes,
            access=mmap.ACCESS_COPY,
            offset=region.offset - misalignment,
        )
        result = torch.frombuffer(mapping, dtype=source.dtype, offset=misalignment).view(shape)
        result[region.modified_rows] = source[region.modified_rows]

        modified_rows = [region.modified_rows, torch.arange(len(source), num_rows)]
        if writable_rows is not None:
            modified_rows.append(writable_rows)
        _region_by_tensor[result] = region._replace(modified_rows=torch.cat(modified_rows).unique())
    result[len(source) :] = 0
    return result
