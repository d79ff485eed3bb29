"""A fake CUDA device, which runs the Python code of a GPU job on the CPU.

It raises the errors that CUDA would raise, and records each host-device synchronization:

    with use_fake_cuda() as gpu:  # or use the fixture `gpu`
        layer.cuda()(x.cuda(), edge_index.cuda())
    print(gpu.syncs)

A tensor is on the fake GPU if its storage is tagged, and then reports `cuda:0` as its device. CPU kernels do the
computation. Not simulated: a second GPU, streams, cuDNN, autocast's casts, tensor subclasses and `torch.compile`.
"""

import functools
import sys
from contextlib import contextmanager, nullcontext
from pathlib import Path
from types import SimpleNamespace

import pytest
import torch
import torch._dynamo  # otherwise an optimizer imports it under the fake device, and it caches that a GPU exists
from torch import Tensor
from torch.overrides import TorchFunctionMode
from torch.utils._python_dispatch import TorchDispatchMode

from kgfast import _native

CUDA = torch.device("cuda", 0)
CPU = torch.device("cpu")
_GPU_TENSOR_ATTRIBUTES = {"device": CUDA, "is_cuda": True, "is_cpu": False}
# The number of times that each ATen op synchronizes, to read its result or the size of its result from the device.
_SYNC_COUNTS = {"bincount": 2, "repeat_interleave": 2} | dict.fromkeys(
    ("_local_scalar_dense", "equal", "allclose", "nonzero", "masked_select", "_linalg_check_errors", "_coalesce"), 1
)
# The methods that return the dense component tensors of each sparse layout.
_SPARSE_ACCESSORS = {
    torch.sparse_coo: ("_values", "_indices"),
    torch.sparse_csr: ("values", "crow_indices", "col_indices"),
    torch.sparse_csc: ("values", "ccol_indices", "row_indices"),
}
_INDEXING_OPS = ("index", "index_put", "index_put_", "_index_put_impl_")
# Name prefixes of the ops, other than pointwise ones, that accept zero-dimensional CPU tensors with GPU tensors.
_CPU_SCALAR_OPS = ("fill", "masked_fill", "index_fill", "where", "floor_divide", "rsub", "_foreach", "_fused")
_MATMUL_OPS = ("mm", "bmm", "mv", "dot", "addmm", "addmm_", "baddbmm", "addmv")


def _get_storages(tensor):
    with torch._C.DisableTorchFunction():
        if tensor.layout == torch.strided:
            return [tensor.untyped_storage()]
        with torch._C._DisableTorchDispatch(), torch.no_grad():
            return [getattr(tensor, accessor)().untyped_storage() for accessor in _SPARSE_ACCESSORS[tensor.layout]]


def _is_on_gpu(tensor):
    return getattr(_get_storages(tensor)[0], "is_on_gpu", False)


def _tag_storages(result, is_on_gpu):
    """Tags every tensor in `result` as being on the GPU or on the CPU, and returns `result`."""
    for tensor in _find_tensors([result]):
        for storage in _get_storages(tensor):
            storage.is_on_gpu = is_on_gpu
    return result


def _find_tensors(values):
    """Yields the tensors in `values` and in its nested lists and tuples."""
    for value in values:
        if isinstance(value, Tensor):
            yield value
        elif isinstance(value, list | tuple):
            yield from _find_tensors(value)


def _is_cuda(device):
    return isinstance(device, int) or torch.device(device).type == "cuda"


class _DeviceTransfer(torch.autograd.Function):
    @staticmethod
    def forward(ctx, tensor, to_gpu):
        ctx.to_gpu = to_gpu
        return _tag_storages(tensor.clone(), to_gpu)

    @staticmethod
    def backward(ctx, grad):
        return _tag_storages(grad.clone(), not ctx.to_gpu), None


class _FakeDeviceFunctionMode(TorchFunctionMode):
    """Intercepts Python-level torch calls. It reports the fake device to callers, and passes the CPU on to torch."""

    def __init__(self, gpu):
        super().__init__()
        self.gpu = gpu

    def __torch_function__(self, func, types, args=(), kwargs=None):
        name = getattr(func, "__name__", "")
        kwargs = dict(kwargs or {})
        if name == "__get__":
            attribute = getattr(func.__self__, "__name__", "")
            if attribute in _GPU_TENSOR_ATTRIBUTES and _is_on_gpu(args[0]):
                return _GPU_TENSOR_ATTRIBUTES[attribute]
            return func(*args)
        if name in ("device", "_parse_to"):
            return func(*args, **kwargs)
        if name in ("cuda", "cpu"):
            return self._convert_tensor(args[0], CUDA if name == "cuda" else CPU, **kwargs)
        if name in ("to", "type_as"):
            return self._convert_tensor(*args, **kwargs)

        # An explicit `device` determines where the result is. Otherwise the tensor arguments do.
        device = kwargs.get("device")
        if device is None:
            is_on_gpu = any(map(_is_on_gpu, _find_tensors([*args, *kwargs.values()])))
        else:
            is_on_gpu = _is_cuda(device)
            kwargs["device"] = CPU if is_on_gpu else device
        if name in ("tensor", "as_tensor", "new_tensor"):
            return self._convert_tensor(func(*args, **kwargs), CUDA if is_on_gpu else CPU)
        if is_on_gpu:
            self._check_call(name, args, kwargs)
        with self.gpu.set_factory_device(is_on_gpu):
            result = func(*args, **kwargs)
        return result if device is None else _tag_storages(result, is_on_gpu)

    def _check_call(self, name, args, kwargs):
        if name in ("numpy", "__array__"):
            raise TypeError("can't convert cuda:0 device type tensor to numpy")
        if name == "tolist":
            self.gpu.record_sync(name)
        if name == "scaled_dot_product_attention" and kwargs.get("dropout_p") and len(args[0]) > 65_535:
            raise RuntimeError("Efficient attention cannot produce valid seed and offset outputs for this batch size")

    def _convert_tensor(self, tensor, *args, copy=False, **kwargs):
        """Implements `Tensor.to`."""
        device, dtype, non_blocking, memory_format = torch._C._nn._parse_to(*args, **kwargs)
        if args and isinstance(args[0], Tensor) and _is_on_gpu(args[0]):
            device = CUDA
        with self.gpu.set_factory_device(_is_on_gpu(tensor)):
            cast = tensor.to(dtype or tensor.dtype, copy=copy, memory_format=memory_format or torch.preserve_format)
        if device is None or _is_cuda(device) == _is_on_gpu(tensor):
            return cast
        result = _DeviceTransfer.apply(cast, _is_cuda(device))
        if not non_blocking and result.numel():
            self.gpu.record_sync(f"copy to {device.type}")
        elif not _is_cuda(device):
            # An asynchronous copy to the host holds invalid values until the next synchronization completes it.
            self.gpu.pending_copies.append((result.data, result.detach().clone()))
            result.data.fill_(torch.nan if result.is_floating_point() else -1)
        return result


class FakeGPU(TorchDispatchMode):
    """Intercepts ATen ops, to check their arguments' devices and to record what a GPU would do.

    Attributes:
        syncs: Each synchronization that `torch.cuda.set_sync_debug_mode` would report, with its source line.
        launched: The name of each ATen op and kgfast kernel that ran on the GPU.
        products: For each matrix multiplication, meta tensors with the shapes, strides and dtypes of its operands.
        dtypes: The dtypes of all tensors that were created on the GPU.
    """

    def __init__(self, capability):
        super().__init__()
        self.capability = capability
        self.syncs = []
        self.launched_ops = []
        self.matmul_operands = []
        self.dtypes = set()
        self.function_mode = _FakeDeviceFunctionMode(self)
        self.generator = torch.Generator()
        self.pending_copies = []  # (destination, values) of each unfinished copy to the host
        self._is_factory_on_gpu = False

    @classmethod
    def _should_skip_dynamo(cls):
        return False

    @contextmanager
    def set_factory_device(self, is_on_gpu):
        """Sets, for a block, the device of tensors that are created by ops with no tensor arguments."""
        previous_value = self._is_factory_on_gpu
        self._is_factory_on_gpu = is_on_gpu
        try:
            yield
        finally:
            self._is_factory_on_gpu = previous_value

    def record_sync(self, cause, count=1):
        """Records `count` synchronizations at the nearest caller outside torch, and completes the pending copies."""
        if not count:
            return
        frame = sys._getframe()
        while frame.f_globals.get("__name__", "").startswith(("torch.", __name__)):
            frame = frame.f_back
        self.syncs += [f"{cause} at {Path(frame.f_code.co_filename).name}:{frame.f_lineno}"] * count
        while self.pending_copies:
            Tensor.copy_(*self.pending_copies.pop())

    def record_event(self):
        """Returns a fake CUDA event. Waiting for it counts only if the host has not synchronized since this call."""
        initial_sync_count = len(self.syncs)

        def synchronize():
            if len(self.syncs) == initial_sync_count:
                self.record_sync("event")

        return SimpleNamespace(synchronize=synchronize)

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        kwargs = kwargs or {}
        if func.namespace == "kgfast":
            return self._run_custom_op(func, args, kwargs)
        with torch._C.DisableTorchFunction():
            if _is_composite(func):  # with autograd disabled, a composite op has not been decomposed yet
                with self:
                    return func._op_dk(torch.DispatchKey.CompositeImplicitAutograd, *args, **kwargs)
            name = func.overloadpacket.__name__
            tensors = list(_find_tensors([*args, *kwargs.values()]))
            if func.is_view:
                return func(*args, **kwargs)
            runs_on_gpu = any(map(_is_on_gpu, tensors)) if tensors else self._is_factory_on_gpu
            if not runs_on_gpu:
                return func(*args, **kwargs)
            if name == "copy_" and _is_on_gpu(args[0]) != _is_on_gpu(args[1]):
                if args[0].numel():
                    self.record_sync("copy")
                return func(*args, **kwargs)
            self._check_op(func, name, tensors, args, kwargs)
            with self._use_gpu_generator() if torch.Tag.nondeterministic_seeded in func.tags else nullcontext():
                result = _tag_storages(func(*args, **kwargs), True)
            self.dtypes.update(tensor.dtype for tensor in _find_tensors([result]))
            if "empty" not in name and name not in ("_unsafe_view", "_local_scalar_dense"):
                self.launched_ops.append(name)
            return result

    def _run_custom_op(self, func, args, kwargs):
        """Runs one of kgfast's ops. Raises if it synchronizes but is not tagged as unsafe for CUDA graphs."""
        initial_sync_count = len(self.syncs)
        with self, self.function_mode:
            result = func.redispatch(torch.DispatchKeySet(torch.DispatchKey.CPU), *args, **kwargs)
        new_syncs = self.syncs[initial_sync_count:]
        if new_syncs and torch.Tag.cudagraph_unsafe not in func.tags:
            raise RuntimeError(f"{func} would break the capture of a CUDA graph: {new_syncs[0]}")
        return result

    def _check_op(self, func, name, tensors, args, kwargs):
        """Raises the errors that the op would raise on CUDA, and records its synchronizations."""
        invalid_tensors = [tensor for tensor in tensors if not _is_on_gpu(tensor)]
        if name in _INDEXING_OPS and _is_on_gpu(args[0]):
            invalid_tensors = self._check_indexing(args)
        elif name == "set_" or torch.Tag.pointwise in func.tags or name.startswith(_CPU_SCALAR_OPS):
            # A zero-dimensional CPU tensor is a valid input, but not a valid output.
            outputs = [kwargs.get("out"), args[0] if name.endswith("_") else None]
            invalid_tensors = [
                tensor for tensor in invalid_tensors if tensor.dim() or any(tensor is output for output in outputs)
            ]
        if invalid_tensors:
            raise RuntimeError(f"Expected all tensors to be on the same device, but found cuda:0 and cpu in {func}")
        if kwargs.get("generator") is not None:
            raise RuntimeError("Expected a 'cuda' device type for generator but found 'cpu'")
        if name in _MATMUL_OPS:
            self.matmul_operands.append(
                [torch.empty_strided(x.shape, x.stride(), dtype=x.dtype, device="meta") for x in tensors]
            )
            dtype = args[0].dtype
            if not dtype.is_floating_point or (dtype == torch.bfloat16 and self.capability < (8, 0)):
                raise NotImplementedError(f"{name} is not implemented for {dtype} on this CUDA device")
        if kwargs.get("output_size") is None:
            default_sync_count = 1 if "unique" in name or name == "isin" else 0
            self.record_sync(name, _SYNC_COUNTS.get(name, default_sync_count))

    def _check_indexing(self, args):
        """Records the synchronizations of indexing a GPU tensor, and returns the CPU tensors that CUDA would reject.

        CUDA accepts CPU indices and a zero-dimensional CPU value, and copies each to the device.
        """
        indices = list(_find_tensors(args[1]))
        cpu_values = [value for value in _find_tensors(args[2:]) if not _is_on_gpu(value)]
        cpu_scalars = [value for value in cpu_values if not value.dim()]
        cpu_indices = [index for index in indices if not _is_on_gpu(index)]
        gpu_masks = [index for index in indices if index.dtype == torch.bool and _is_on_gpu(index)]
        # torch implements `tensor[mask] = scalar` as `masked_fill_`, which does not synchronize.
        is_masked_fill = bool(cpu_scalars) and len(gpu_masks) == len(indices) == 1
        if not is_masked_fill:
            self.record_sync("mask", len(gpu_masks))
            self.record_sync("copy to cuda", len(cpu_scalars) + len(cpu_indices))
        return [value for value in cpu_values if value.dim()]

    @contextmanager
    def _use_gpu_generator(self):
        """Replaces the CPU's random state with the fake GPU's for a block."""
        cpu_state = torch.get_rng_state()
        torch.set_rng_state(self.generator.get_state())
        yield
        self.generator.set_state(torch.get_rng_state())
        torch.set_rng_state(cpu_state)


@functools.cache
def _is_composite(func):
    has_kernel = functools.partial(torch._C._dispatch_has_kernel_for_dispatch_key, func.name())
    return func.namespace == "aten" and has_kernel("CompositeImplicitAutograd") and not has_kernel("CPU")


class _FakeCudaBackend:
    """Replaces kgfast's CUDA backend. It records each launch, and runs the CPU kernel of the same name."""

    name = "fake"

    def __init__(self, gpu):
        self._gpu = gpu

    def __getattr__(self, kernel_name):
        def launch_kernel(outputs, fields, device, *context):
            self._gpu.launched_ops.append(f"kgfast::{kernel_name}")
            if fields.get("scratch_rows") == 0:  # the CPU kernel needs scratch memory, which the CUDA kernel does not
                scratch = fields["column_key"].new_empty(fields["column_key"].shape, dtype=torch.float32)
                fields |= {"scratch": scratch, "scratch_rows": 1}
            getattr(_native._cpu_backend, kernel_name)(outputs, fields, device, 1, 0, 0, 0)

        return launch_kernel


@contextmanager
def use_fake_cuda(capability=(8, 0), memory=16 << 30):
    """Makes `"cuda"` a fake device with this compute capability and `memory` bytes, and yields its `FakeGPU`."""
    gpu = FakeGPU(capability)
    stream = SimpleNamespace(cuda_stream=0, record_event=gpu.record_event, is_capturing=lambda: False)
    mock_return_values = {
        "torch.cuda.is_available": True,
        "torch.cuda.is_bf16_supported": capability >= (8, 0),
        "torch.cuda.is_current_stream_capturing": False,
        "torch.cuda.current_stream": stream,
        "torch.cuda.current_device": 0,
        "torch.cuda.device": nullcontext(),
        "torch.cuda.get_device_capability": capability,
        "torch.cuda.get_device_properties": SimpleNamespace(total_memory=memory),
        "torch.accelerator.current_accelerator": torch.device("cuda"),
        "torch.accelerator.current_stream": stream,
        "torch.accelerator.device_count": 1,
        "torch.backends.cudnn.is_acceptable": False,
        "kgfast._native._get_cuda_error": "",
        "kgfast._torch_compat.get_cuda_stream_handle": 0,
    }
    run_backward = torch.autograd._engine_run_backward

    def run_backward_in_function_mode(*args, **kwargs):
        # torch disables a function mode while that mode handles a call, here the call of `Tensor.backward`.
        with gpu.function_mode:
            return run_backward(*args, **kwargs)

    with pytest.MonkeyPatch.context() as patch:
        for name, return_value in mock_return_values.items():
            patch.setattr(name, lambda *args, return_value=return_value, **kwargs: return_value)
        # The XOR makes the GPU's random numbers differ from the CPU's for the same seed, as on a real GPU.
        for name in ("manual_seed", "manual_seed_all"):
            patch.setattr(torch.cuda, name, lambda seed: gpu.generator.manual_seed(seed ^ 0x5EED))
        patch.setattr(torch.cuda, "get_rng_state", lambda device=None: gpu.generator.get_state())
        patch.setattr(torch.cuda, "set_rng_state", lambda state, device=None: gpu.generator.set_state(state))
        patch.setattr(torch.autograd, "_engine_run_backward", run_backward_in_function_mode)
        patch.setattr(_native, "_has_cuda_kernels", True)
        patch.setattr(_native, "_cuda_backend", _FakeCudaBackend(gpu))
        with gpu.function_mode, gpu:
            yield gpu
