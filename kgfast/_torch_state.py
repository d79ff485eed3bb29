"""Context managers that isolate a job from the caller's global torch settings and random state."""

from collections.abc import Iterator
from contextlib import contextmanager, nullcontext

import torch


@contextmanager
def use_default_torch_modes() -> Iterator[None]:
    """Sets torch's global modes for a block, so that results do not depend on the modes that the caller has set.

    In the block, the default dtype is float32 and the default device is the CPU. Gradients, inference mode and
    autocast are disabled.
    """
    with (
        _use_default_float32(),
        # A device context slows every torch call, so it is entered only if the default device is not the CPU.
        nullcontext() if torch.get_default_device().type == "cpu" else torch.device("cpu"),
        torch.inference_mode(False),
        torch.no_grad(),
        # Autocast caches its casts of the weights until the outermost autocast block exits, even a disabled one.
        # With that cache, every training step that enables autocast would reuse the weights of the first step.
        torch.autocast("cpu", enabled=False, cache_enabled=False),
        torch.autocast("cuda", enabled=False, cache_enabled=False),
    ):
        yield


@contextmanager
def _use_default_float32() -> Iterator[None]:
    """Makes float32 the default dtype for a block.

    The default dtype is shared by all threads, so only a block that changed it restores it.
    """
    previous_dtype = torch.get_default_dtype()
    if previous_dtype == torch.float32:
        yield
        return
    torch.set_default_dtype(torch.float32)
    try:
        yield
    finally:
        torch.set_default_dtype(previous_dtype)


@contextmanager
def use_seed(seed: int, device: torch.device) -> Iterator[None]:
    """Seeds the random generators of the CPU and of `device` for a block, and restores their states afterwards."""
    with torch.random.fork_rng([device] if device.type == "cuda" else []):
        torch.default_generator.manual_seed(seed)
        if device.type == "cuda":
            with torch.cuda.device(device):
                torch.cuda.manual_seed(seed)
        yield
