"""Every private torch API that kgfast uses.

None is required for `import kgfast`. If torch lacks one of `REQUIRED_APIS`, the ops cannot tell when a kernel is safe,
so they run their reference implementations and warn. The wrappers of `OPTIONAL_APIS` work without them.
"""

import ctypes
import functools
import operator
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import Any

import torch
import torch.utils.checkpoint
from torch import Tensor, nn

REQUIRED_APIS = (
    "_C._are_functorch_transforms_active",
    "_C._dispatch_key_parse",
    "_C._dispatch_tls_is_dispatch_key_included",
    "_C._len_torch_dispatch_stack",
    "autograd.forward_ad._current_level",
    "compiler._is_exporting_flag",
    "ops.aten._unsafe_view.default",
    "utils._python_dispatch._get_current_dispatch_mode_stack",
    "utils._python_dispatch._pop_mode",
    "utils._python_dispatch._push_mode",
    "utils.checkpoint._CachedTorchDispatchMode",
    "utils.checkpoint._CachingTorchDispatchMode",
    *(["_C._cuda_getCurrentRawStream"] if torch.version.cuda else []),
)
OPTIONAL_APIS = ("_C.__file__", "_assert_async", "_check", "_foreach_lerp_", "nn.modules.module._has_any_global_hook")


def find_missing_apis() -> list[str]:
    """Returns those of `REQUIRED_APIS` that the installed torch lacks."""
    missing = []
    for path in REQUIRED_APIS:
        try:
            operator.attrgetter(path)(torch)
        except AttributeError:
            missing.append(f"torch.{path}")
    return missing


missing_apis = find_missing_apis()


@functools.cache
def _get_batched_gradients_key() -> torch.DispatchKey:
    """Returns the dispatch key that `torch.autograd.grad(is_grads_batched=True)` enables."""
    return torch._C._dispatch_key_parse("VmapMode")


def is_traced() -> bool:
    """Whether `torch.jit.trace` is recording. Sizes are tensors then, and comparing them emits a warning."""
    return torch.jit.is_tracing()  # type: ignore[attr-defined]


def is_transformed() -> bool:
    """Whether torch is transforming or recording the running code, so that only torch's own operators can run.

    That is the case under `torch.func`, forward-mode and batched gradients, `torch.jit.trace`, `torch.export` and ONNX
    export. It is not the case under `torch.compile` alone, which calls the kernels.
    """
    if missing_apis:
        return True
    if torch._C._are_functorch_transforms_active() or torch.autograd.forward_ad._current_level >= 0 or is_traced():
        return True
    # In some releases, `torch.compiler.is_exporting()` is also true under `torch.compile`.
    if torch.compiler._is_exporting_flag:
        return True
    if torch.compiler.is_compiling():
        return False
    return torch._C._dispatch_tls_is_dispatch_key_included(_get_batched_gradients_key())


def is_dispatch_intercepted() -> bool:
    """Whether the compiler, a `torch.func` transform or a `TorchDispatchMode` has to see each operator call."""
    if torch.compiler.is_compiling() or missing_apis:
        return True
    return torch._C._len_torch_dispatch_stack() > 0 or torch._C._are_functorch_transforms_active()


def _is_selective_checkpoint_mode(mode: Any) -> bool:
    return isinstance(
        mode, (torch.utils.checkpoint._CachingTorchDispatchMode, torch.utils.checkpoint._CachedTorchDispatchMode)
    )


def is_selective_checkpointing() -> bool:
    """Whether selective activation checkpointing is recording or recomputing the running eager code."""
    if torch.compiler.is_compiling() or missing_apis or not torch._C._len_torch_dispatch_stack():
        return False
    return any(map(_is_selective_checkpoint_mode, torch.utils._python_dispatch._get_current_dispatch_mode_stack()))


@contextmanager
def suspend_selective_checkpointing() -> Iterator[None]:
    """Hides the ops in the block from selective activation checkpointing. Other dispatch modes stay active."""
    modes = torch.utils._python_dispatch._get_current_dispatch_mode_stack()
    _replace_mode_stack([mode for mode in modes if not _is_selective_checkpoint_mode(mode)])
    try:
        yield
    finally:
        _replace_mode_stack(modes)


def _replace_mode_stack(modes: Sequence[Any]) -> None:
    for _ in range(torch._C._len_torch_dispatch_stack()):
        torch.utils._python_dispatch._pop_mode()
    for mode in modes:
        torch.utils._python_dispatch._push_mode(mode)


def reshape_as_base_tensor(tensor: Tensor, shape: Sequence[int]) -> Tensor:
    """Like `tensor.view(shape)`, but autograd does not treat the result as a view. Not for use if `is_transformed`."""
    return torch.ops.aten._unsafe_view.default(tensor, shape)


def is_view(tensor: Tensor) -> bool:
    return tensor._base is not None


def get_coo_indices(matrix: Tensor) -> Tensor:
    """Returns the indices of a COO tensor in storage order. Unlike `indices`, it accepts an uncoalesced tensor."""
    return matrix._indices()


def get_coo_values(matrix: Tensor) -> Tensor:
    """Returns the detached values of a COO tensor in storage order. It accepts an uncoalesced tensor."""
    return matrix._values()


def count_stored_entries(matrix: Tensor) -> int:
    """Returns the number of entries in a sparse tensor, including duplicates and explicit zeros."""
    return matrix._nnz()


def has_hooks(module: nn.Module) -> bool:
    """Returns whether calling `module` runs a global hook or one of its own, other than a lazy initializer."""
    try:
        if torch.nn.modules.module._has_any_global_hook():
            return True
        hook_count = len(module._forward_pre_hooks) + len(module._forward_hooks)
        hook_count += len(module._backward_pre_hooks) + len(module._backward_hooks)
    except AttributeError:  # assuming a hook is always correct: the caller then calls the module
        return True
    # The lazy initializers of torch and of PyG. `hasattr` is slow if it fails, so it runs only if there is a hook.
    return hook_count > 0 and hook_count > hasattr(module, "_initialize_hook") + hasattr(module, "_hook")


class LoadStateCallbacks(nn.Module):
    """A module with callbacks around the loading of its own parameters and buffers.

    Unlike hooks, they are part of the class, so they also apply to shallow copies of a module.
    """

    def prepare_to_load(self, state: dict[str, Tensor], prefix: str) -> None:
        """Runs before `load_state_dict` copies the entries of `state` whose keys start with `prefix`."""

    def finish_loading(self) -> None:
        """Runs after `load_state_dict` has copied this module's entries."""

    def _load_from_state_dict(self, state: dict[str, Tensor], prefix: str, *args: Any) -> None:
        self.prepare_to_load(state, prefix)
        super()._load_from_state_dict(state, prefix, *args)
        self.finish_loading()


def get_cuda_stream_handle(device_index: int) -> int:
    """Returns `torch.cuda.current_stream(device_index).cuda_stream`, without constructing a `Stream`."""
    return torch._C._cuda_getCurrentRawStream(device_index)


def assert_on_device(condition: Tensor, message: str) -> None:
    """Asserts a one-element `condition` without synchronizing the host with its device."""
    if hasattr(torch, "_assert_async"):
        torch._assert_async(condition, message)
    elif not condition.is_meta and not condition:
        raise RuntimeError(message)


def assert_size_condition(condition: bool) -> None:
    """Asserts a `condition` on tensor sizes. `torch.compile` then assumes it, even if the sizes depend on data."""
    if hasattr(torch, "_check"):
        torch._check(condition)
    elif not condition:
        raise RuntimeError("a condition on tensor sizes does not hold")


def lerp_tensors_(tensors: list[Tensor], end_tensors: list[Tensor], weight: float) -> None:
    """Calls `tensor.lerp_(end_tensor, weight)` for each pair, in one fused operation."""
    if hasattr(torch, "_foreach_lerp_"):
        torch._foreach_lerp_(tensors, end_tensors, weight)
        return
    for tensor, end_tensor in zip(tensors, end_tensors, strict=True):
        tensor.lerp_(end_tensor, weight)


def find_parallel_for() -> int:
    """Returns the address of torch's parallel loop, through which kernels obey `torch.set_num_threads`, or 0."""
    if not hasattr(torch._C, "__file__"):
        return 0
    function = getattr(ctypes.CDLL(torch._C.__file__), "torch_parallel_for", None)
    return 0 if function is None else ctypes.cast(function, ctypes.c_void_p).value or 0
