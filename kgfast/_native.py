"""The only module that calls the compiled extension: it selects a backend and passes it tensors."""

import functools
import importlib
import os
import warnings
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from kgfast import _torch_compat
from kgfast._torch_compat import is_transformed

# These four mirror csrc/core.
CHUNK_EDGES = 128
TILE_ALIGNMENT = 16
CHANNELS_PER_BLOCK = 32
_NATIVE_DTYPES = (torch.float32, torch.bfloat16, torch.float16, torch.int32, torch.int64)

_ALIGNMENT = 16  # CUDA kernels load 128 bits at a time
_MIN_HUGE_PAGE_BYTES = 4 << 20
_CPU = torch.device("cpu")


def _import_extension() -> tuple[Any, str]:
    """Returns the compiled module and an empty string, or None and the reason why it cannot be used."""
    if _torch_compat.missing_apis:
        return None, f"torch {torch.__version__} lacks {', '.join(_torch_compat.missing_apis)}"
    try:
        return importlib.import_module("kgfast._C"), ""
    except ImportError as error:
        if (Path(__file__).parent.parent / "CMakeLists.txt").exists():
            return None, (
                "kgfast was imported from its source directory, which contains no compiled kernels. "
                "Start Python in another directory or with -P, or install with `pip install -e .`"
            )
        return None, f"the compiled kernels did not load: {error}"


def _select_cpu_backend() -> Any:
    """Returns the instruction set that KGFAST_CPU_ISA names, or else the widest that this CPU supports."""
    available = {backend.name: backend for backend in _C.get_cpu_backends()}
    name = os.environ.get("KGFAST_CPU_ISA", "").lower() or list(available)[-1]
    if name not in available:
        raise ValueError(f"KGFAST_CPU_ISA is {name!r}, but this machine can run only: {', '.join(available)}")
    return available[name]


_C, _missing_reason = _import_extension()
_cpu_backend = _select_cpu_backend() if _C else None
_cuda_backend = _C.cuda_backend if _C else None
_parallel_for = _torch_compat.find_parallel_for()
_has_extension = _C is not None
_has_cuda_kernels = _cuda_backend is not None
_reference_forced = False
group_size_shift = 0  # see Context in csrc/core/types.h; benchmarks/speed/launch_shapes.py sweeps it


@functools.cache
def _get_cuda_error(device_index: int | None) -> str:
    """Returns why the CUDA kernels cannot run on a device, or an empty string. This initializes the driver."""
    if not _has_extension:
        return _missing_reason
    if not _has_cuda_kernels:
        return f"kgfast was built without CUDA, because {_C.CUDA_BUILD_NOTE}"
    if torch.version.cuda is None:
        return f"torch {torch.__version__} was built without CUDA"
    if not torch.cuda.is_available():
        return "torch finds no GPU, or no driver that is new enough"
    with torch.cuda.device(device_index):
        error = _C.get_device_error(torch.cuda.current_device())
    return f"{error}. When kgfast was built, {_C.CUDA_BUILD_NOTE}" if error and _C.CUDA_BUILD_NOTE else error


def backend_info() -> dict[str, Any]:
    """Returns the ops' backend: the CPU instruction set, the thread count, and whether CUDA is usable or why not."""
    cuda_error = _get_cuda_error(None)
    return {
        "native": _has_extension,
        "native_reason": _missing_reason or None,
        "backend": "native" if _has_extension and not _reference_forced else "reference",
        "cpu_isa": _cpu_backend.name if _cpu_backend else None,
        "cpu_isas": [backend.name for backend in _C.get_cpu_backends()] if _C else [],
        "threads": torch.get_num_threads() if _parallel_for else 1,
        "cuda_compiled": _has_cuda_kernels,
        "cuda_architectures": _C.CUDA_ARCHITECTURES.split() if _has_cuda_kernels else [],
        "cuda_usable": not cuda_error,
        "cuda_reason": cuda_error or None,
        "cuda_device": None if cuda_error else torch.cuda.get_device_name(),
        "torch": str(torch.__version__),
    }


@contextmanager
def use_backend(name: str) -> Iterator[None]:
    """Runs the ops on the `"native"` kernels or on their `"reference"` implementations in torch, in all threads."""
    global _reference_forced
    if name not in ("native", "reference"):
        raise ValueError(f"name must be 'native' or 'reference', not {name!r}")
    if name == "native" and not _has_extension:
        raise RuntimeError(_missing_reason)
    was_reference_forced = _reference_forced
    _reference_forced = name == "reference"
    try:
        yield
    finally:
        _reference_forced = was_reference_forced


def can_run_kernels(tensor: Tensor) -> bool:
    """Whether an op on `tensor` runs the kernels. Warns if they are unavailable for a CPU or CUDA tensor."""
    is_cuda = tensor.is_cuda
    if _reference_forced or tensor.dtype == torch.float64 or not (is_cuda or tensor.is_cpu):
        return False
    if torch.compiler.is_compiling():
        return (_has_cuda_kernels if is_cuda else _has_extension) and not is_transformed()
    if _has_extension and is_transformed():
        return False
    error = _get_cuda_error(tensor.device.index) if is_cuda else _missing_reason
    if error:
        warnings.warn(f"kgfast is running on plain torch, which is slower: {error}", RuntimeWarning, stacklevel=1)
    return not error


def can_run_simd_kernels(tensor: Tensor) -> bool:
    """Whether the CPU-only kernels support `tensor`. The CUDA emulator, which runs on CPU tensors, lacks them."""
    return tensor.is_cpu and (torch.compiler.is_compiling() or getattr(_cpu_backend, "name", "") != "cuda")


def has_bfloat16_products(device: torch.device) -> bool:
    """Whether `device` has instructions for matrix multiplication in bfloat16."""
    if device.type == "cuda":
        return torch.cuda.get_device_capability(device) >= (8, 0)
    return device.type == "cpu" and _has_extension and bool(_C.has_bfloat16_products())


def get_matmul_dtype(tensor: Tensor) -> torch.dtype:
    """Returns the dtype in which to multiply `tensor` by a matrix. Most CPUs emulate half precision, and slowly."""
    is_dtype_fast = has_bfloat16_products(tensor.device) if tensor.dtype == torch.bfloat16 else tensor.is_cuda
    return tensor.dtype if is_dtype_fast else torch.float32


def get_loss_dtype(device: torch.device) -> torch.dtype:
    """Returns the dtype of the vectors in a training loss: bfloat16, except on a GPU that lacks it.

    A CPU without bfloat16 instructions rounds to bfloat16 too, so that training behaves the same on every CPU.
    """
    return torch.bfloat16 if device.type != "cuda" or has_bfloat16_products(device) else torch.float32


def pad_for_tensor_cores(matrix: Tensor) -> Tensor:
    """Pads a half-precision CUDA `matrix` with zeros to a multiple of 8 columns, which tensor cores require."""
    padding = -matrix.shape[1] % 8 if matrix.is_cuda and matrix.element_size() == 2 else 0
    return torch.nn.functional.pad(matrix, (0, padding)) if padding else matrix


def allocate_tensor(shape: Sequence[int], like: Tensor, dtype: torch.dtype | None = None) -> Tensor:
    """Allocates an output or scratch tensor on the device of `like`, on huge pages if it is large."""
    tensor = like.new_empty(shape, dtype=dtype)
    if tensor.nbytes >= _MIN_HUGE_PAGE_BYTES and _C and tensor.is_cpu:
        _C.advise_huge_pages(tensor.data_ptr(), tensor.nbytes)
    return tensor


def _runs_cuda_kernels(tensor: Tensor) -> bool:
    """Checks the backend and not the device, because the emulator runs the CUDA kernels on CPU tensors."""
    backend: Any = _cpu_backend if tensor.is_cpu else _cuda_backend
    return backend.name == "cuda"


def allocate_hub_partials(per_edge: Tensor) -> Tensor | None:
    """Allocates the scratch in which CUDA kernels merge the chunks of long segments of `per_edge` `[E, H]`."""
    if not _runs_cuda_kernels(per_edge):
        return None
    return allocate_tensor((_C.get_hub_partial_count(*per_edge.shape),), per_edge, torch.float32)


def can_sort_edges(index: Tensor) -> bool:
    """Whether the `sort_edges` kernel supports the integer tensor `index`. It never warns."""
    if _reference_forced or not _has_extension or is_transformed():
        return False
    return index.is_cpu or (index.is_cuda and not _get_cuda_error(index.device.index))


def allocate_sort_scratch(row: Tensor, row_count: int) -> Tensor | None:
    """Allocates the scratch in which the CUDA kernels sort edges by `row`. The CPU kernels need none."""
    if not _runs_cuda_kernels(row):
        return None
    # The query makes its device current. The context manager restores the caller's.
    with torch.cuda.device_of(row):
        scratch_count = _C.get_sort_scratch_count(row_count, row.shape[0], row.device.index or 0)
    return allocate_tensor((scratch_count,), row, torch.int32)


def _copy_tensor(tensor: Tensor) -> Tensor:
    return allocate_tensor(tensor.shape, tensor).copy_(tensor)


def as_contiguous_aligned(tensor: Tensor) -> Tensor:
    """Returns `tensor` if it is contiguous and aligned, and otherwise such a copy.

    `launch_kernel` does the same to every input. Call this first to copy only once for several launches.
    """
    return tensor if tensor.is_contiguous() and tensor.data_ptr() % _ALIGNMENT == 0 else _copy_tensor(tensor)


def can_run_on_host(tensor: Tensor) -> bool:
    """Whether the functions of csrc/host/batches.h support `tensor`."""
    return tensor.is_cpu and _has_extension and not _reference_forced


def run_on_host(function: str, outputs: dict[str, Tensor | None], **inputs: Any) -> int:
    """Calls a function of csrc/host/batches.h, and returns the number of items that it wrote."""
    return getattr(_C, function)(outputs, inputs, _CPU)


def launch_kernel(kernel: str, device: torch.device, outputs: dict[str, Tensor | None], **inputs: Any) -> None:
    """Runs a kernel of csrc/core/kernels.h, on torch's current stream or thread pool.

    The extension checks each tensor's dtype, size and device. An input may be a dict or a named tuple of inputs.
    """
    device_index = device.index
    if device == _CPU:
        getattr(_cpu_backend, kernel)(outputs, inputs, device, torch.get_num_threads(), 0, 0, group_size_shift)
    elif device.type != "cuda" or not _has_cuda_kernels:
        raise ValueError(f"kgfast has no kernels for {device}")
    elif device_index == torch.cuda.current_device():
        stream = _torch_compat.get_cuda_stream_handle(device_index)
        getattr(_cuda_backend, kernel)(outputs, inputs, device, 0, stream, device_index, group_size_shift)
    else:
        # A launch makes its device current. The context manager restores the caller's.
        with torch.cuda.device(device_index):
            launch_kernel(kernel, device, outputs, **inputs)


if _C:
    _C.initialize(_NATIVE_DTYPES, _copy_tensor, _parallel_for)
