"""The ops under autograd's checks and autocast, and on other devices."""

import pytest
import torch
from torch.utils._python_dispatch import TorchDispatchMode

import kgfast
from support.backends import CUDA
from support.comparison import bind_constants, compute_results, move_arguments
from support.op_inputs import OP_NAMES, make_loss_inputs, make_op_cases

for_each_op = pytest.mark.parametrize("name", OP_NAMES)
SMALL_SIZES = {"degrees": [2, 0, 3, 1], "width": 3, "rows": 3, "keys": 5, "count": 4}


@pytest.mark.filterwarnings("ignore:Input #.* is not a double")
@for_each_op
def test_gradcheck_on_the_kernels(native, name):
    op, arguments = make_op_cases(**SMALL_SIZES)[name]
    step = 5e-4 if name == "max" else 2e-3  # a longer step would change an argmax
    assert torch.autograd.gradcheck(
        *bind_constants(op, move_arguments(arguments, native.device)), eps=step, atol=2e-3, rtol=1e-2
    )


@for_each_op
def test_first_and_second_derivatives_in_float64(name):
    op, arguments = make_op_cases(torch.float64, **SMALL_SIZES)[name]
    function, leaves = bind_constants(op, move_arguments(arguments, "cpu"))
    assert torch.autograd.gradcheck(function, leaves)
    assert torch.autograd.gradgradcheck(function, leaves, fast_mode=True)


class RawOpRecorder(TorchDispatchMode):
    def __init__(self):
        super().__init__()
        self.calls = []

    def __torch_dispatch__(self, op, types, args=(), kwargs=None):
        if op.namespace == "kgfast":
            self.calls.append((op, torch.utils._pytree.tree_map_only(torch.Tensor, torch.Tensor.detach, args)))
        return op(*args, **(kwargs or {}))


@for_each_op
def test_opcheck_on_every_raw_op(native, name):
    with RawOpRecorder() as recorder:
        op, arguments = make_op_cases()[name]
        compute_results(
            op, move_arguments(arguments | ({"dropout": 0.2} if name == "attention" else {}), native.device)
        )
    assert len(recorder.calls) >= 2
    for raw_op, raw_arguments in recorder.calls:
        # opcheck would also trace each for symbolic sizes, as test_compile.py does.
        outcomes = torch.library.opcheck(raw_op, raw_arguments, test_utils=("test_schema", "test_faketensor"))
        assert set(outcomes.values()) == {"SUCCESS"}


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
@for_each_op
def test_autocast_with_mixed_inputs(native, name, dtype):
    op, arguments = make_op_cases()[name]
    expected = compute_results(op, move_arguments(arguments, native.device))
    first_name = next(iter(arguments))  # as if it came from a linear layer, and the others from tables
    arguments = move_arguments(arguments | {first_name: arguments[first_name].to(dtype)}, native.device)

    def run_under_autocast(**arguments):
        with torch.autocast(native.device.type, dtype):
            return op(**arguments)

    for key, actual in compute_results(run_under_autocast, arguments).items():
        assert key == "out" or actual.dtype == arguments[key].dtype
        torch.testing.assert_close(actual.float(), expected[key], rtol=0.05, atol=0.05)


@pytest.mark.parametrize("layout", ["shared", "all"])
def test_reference_loss_stays_float32_under_autocast(layout):
    with kgfast.use_backend("reference"), torch.autocast("cpu"):
        assert kgfast.info_nce(**make_loss_inputs(layout)).dtype == torch.float32


@for_each_op
def test_other_devices_run_reference(name):
    op, arguments = make_op_cases()[name]
    out = op(**move_arguments(arguments, "meta"))
    assert out.is_meta and out.shape == op(**arguments).shape


@for_each_op
def test_inference_mode(native, name):
    op, arguments = make_op_cases()[name]
    arguments = move_arguments(arguments, native.device)
    with torch.inference_mode():
        out = op(**arguments)
    assert torch.equal(out, op(**arguments))


@pytest.mark.parametrize("native", [CUDA], indirect=True)
@for_each_op
def test_cuda_ops_never_synchronize_and_use_the_current_stream(native, name):
    op, arguments = make_op_cases()[name]
    function, leaves = bind_constants(op, move_arguments(arguments, "cuda"))
    expected = torch.autograd.grad(function(*leaves).square().sum(), leaves)
    torch.cuda.synchronize()
    torch.cuda.set_sync_debug_mode("error")
    try:
        with torch.cuda.stream(torch.cuda.Stream()):
            torch.cuda._sleep(10**8)  # a kernel on another stream would run before its inputs exist
            actual = torch.autograd.grad(function(*[leaf * 1 for leaf in leaves]).square().sum(), leaves)
    finally:
        torch.cuda.set_sync_debug_mode("default")
    torch.cuda.synchronize()
    torch.testing.assert_close(actual, expected)
