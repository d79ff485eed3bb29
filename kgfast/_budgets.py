"""Chunk sizes that bound the memory of large jobs. They change no result beyond rounding."""

import torch

MAX_CHUNK_ROWS = 1 << 12  # embedding vectors, or Python objects, in a chunk
MAX_CHUNK_EDGES = 1 << 18  # edges or triples in a chunk, each with a few scalars
MAX_TILE_ELEMENTS = 1 << 22  # elements in a tile of scores, or in a chunk of index pairs

_MAX_DEVICE_SCALE = 64


def get_device_scale(device: torch.device) -> int:
    """Returns the factor by which to enlarge a chunk on `device`: 1 on a CPU, and 1 per GiB of memory on a GPU.

    A CPU is fastest with chunks that fit its cache, and a GPU with few kernel launches. With this factor, a float32
    tile takes at most 1/64 of a GPU's memory.
    """
    if device.type != "cuda":
        return 1
    memory_gibibytes = torch.cuda.get_device_properties(device).total_memory >> 30
    return min(max(memory_gibibytes, 1), _MAX_DEVICE_SCALE)
