"""Compares an op's results and gradients with those of its reference implementation in float64."""

import torch

import kgfast

DTYPES = [torch.float32, torch.bfloat16, torch.float16]


def format_test_id(value):
    """Formats a parameter, such as a dtype, for a test id."""
    return str(value).removeprefix("torch.")


def move_arguments(arguments, device, dtype=None):
    """Moves the arguments to `device`. Floating-point ones become new leaves of `dtype`, unless they are `Frozen`."""

    def move_value(value):
        if isinstance(value, Frozen):
            return move_value(value.tensor).detach()
        if isinstance(value, torch.Tensor) and value.is_floating_point():
            return value.detach().to(device, dtype).requires_grad_()
        return value.to(device) if isinstance(value, torch.Tensor | kgfast.Graph) else value

    return {name: move_value(value) for name, value in arguments.items()}


class Frozen:
    """Marks a floating-point argument that must not require a gradient."""

    def __init__(self, tensor):
        self.tensor = tensor


def get_leaves(arguments):
    return {name: value for name, value in arguments.items() if getattr(value, "requires_grad", False)}


def bind_constants(op, arguments):
    """Returns `op` as a positional function of those `arguments` that require a gradient, and their values."""
    leaves = get_leaves(arguments)
    return lambda *values: op(**arguments | dict(zip(leaves, values, strict=True))), tuple(leaves.values())


def compute_results(op, arguments):
    """Returns the outputs, and each leaf's gradient for an upstream gradient that is exact in every dtype."""
    outputs = op(**arguments)
    if not isinstance(outputs, tuple):
        outputs = (outputs,)
    generator = torch.Generator().manual_seed(1)
    upstream = [((torch.randint(-64, 65, out.shape, generator=generator) | 1) / 32).to(out) for out in outputs]
    leaves = get_leaves(arguments)
    grads = torch.autograd.grad(outputs, list(leaves.values()), upstream)
    tensors = {f"output {index}" if index else "out": out for index, out in enumerate(outputs)}
    tensors |= dict(zip(leaves, grads, strict=True))
    return {name: tensor.detach().cpu() for name, tensor in tensors.items()}


def assert_same_bits(actual, expected):
    for name in expected:
        torch.testing.assert_close(actual[name], expected[name], rtol=0, atol=0, equal_nan=True, msg=f"{name} differs")


def assert_matches_reference(op, arguments, device, tolerance=2e-5):
    """Allows one rounding to each result's dtype, plus `tolerance` times its largest element.

    A kernel that accumulates in half precision fails. Returns the results of the kernels.
    """
    torch.manual_seed(2)
    actual = compute_results(op, move_arguments(arguments, device))
    torch.manual_seed(2)
    with kgfast.use_backend("reference"):
        expected = compute_results(op, move_arguments(arguments, device, torch.float64))
    for name, expected_tensor in expected.items():
        magnitudes = expected_tensor[expected_tensor.isfinite()].abs()
        scale = max(magnitudes.max().item() if magnitudes.numel() else 0, 1)
        torch.testing.assert_close(
            actual[name].double(),
            expected_tensor,
            rtol=torch.finfo(actual[name].dtype).eps,
            atol=tolerance * scale,
            equal_nan=True,
            msg=lambda message, name=name: f"{name}: {message}",
        )
    return actual


def make_misaligned(tensor):
    """Returns a contiguous view that starts one element into its storage."""
    return torch.cat([tensor.new_zeros(1), tensor.flatten()])[1:].view(tensor.shape)


def make_strided(tensor):
    return torch.stack([tensor, tensor], -1)[..., 0]


def wrap_with_views(op, view):
    return lambda **arguments: op(
        **{name: view(value) if isinstance(value, torch.Tensor) else value for name, value in arguments.items()}
    )
