"""Runs a test on one chosen backend, and asserts that this backend ran a kernel."""

from contextlib import contextmanager

import pytest
import torch

import kgfast
from kgfast import _native

_CUDA_ERROR = kgfast.backend_info()["cuda_reason"]
CUDA = pytest.param("cuda", marks=[pytest.mark.cuda, pytest.mark.skipif(bool(_CUDA_ERROR), reason=str(_CUDA_ERROR))])


class SpyBackend:
    """Wraps a compiled backend, and records the name of each kernel that is launched on it.

    Sorts are only counted, so that building a test's `Graph` does not count as running its op.
    """

    def __init__(self, backend, device):
        self._backend = backend
        self.name = backend.name
        self.device = torch.device(device)
        self.launched_kernels = []
        self.sort_count = 0

    def __getattr__(self, kernel):
        if kernel == "sort_edges":
            self.sort_count += 1
        else:
            self.launched_kernels.append(kernel)
        return getattr(self._backend, kernel)


def _wrap_allocator(allocate):
    """Fills each allocation with NaN, so that a test detects any element that a kernel does not write."""

    def allocate_nan(*arguments, **options):
        tensor = allocate(*arguments, **options)
        return tensor.fill_(torch.nan) if tensor.is_floating_point() else tensor

    return allocate_nan


@contextmanager
def spy_on_backend(backend, device):
    spy = SpyBackend(backend, device)
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(_native, f"_{device}_backend", spy)
        patch.setattr(_native, "allocate_tensor", _wrap_allocator(_native.allocate_tensor))
        yield spy
    assert spy.launched_kernels, f"no kernel ran on {spy.name}"


def use_installed_backend(name):
    """Spies on "cuda", on "cpu" (the instruction set that kgfast selected), or on a named instruction set."""
    info = kgfast.backend_info()
    assert info["native"], info["native_reason"]
    if name == "cuda":
        return spy_on_backend(_native._C.cuda_backend, "cuda")
    isa = info["cpu_isa"] if name == "cpu" else name
    return spy_on_backend(next(backend for backend in _native._C.get_cpu_backends() if backend.name == isa), "cpu")


def list_instruction_sets():
    return [pytest.param(name, marks=pytest.mark.kernels) for name in kgfast.backend_info()["cpu_isas"]]


def list_backends():
    """Lists the extension's backends. In the sanitized build, the CUDA source runs on the host as "simt"."""
    is_emulated = kgfast.backend_info()["cuda_architectures"] == ["simt"]
    return [*list_instruction_sets(), pytest.param("simt", marks=pytest.mark.kernels) if is_emulated else CUDA]


@contextmanager
def use_emulated_cuda():
    with pytest.MonkeyPatch.context() as patch, spy_on_backend(_native._C.cuda_backend, "cpu") as spy:
        patch.setattr(_native, "get_matmul_dtype", lambda tensor: tensor.dtype)
        patch.setenv("SIMT_ORDER", "random")
        yield spy
