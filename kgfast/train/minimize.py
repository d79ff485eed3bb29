"""Full-batch minimization of a smooth loss in a few parameters, as the probability calibrators need."""

from collections.abc import Callable

import torch
from torch import Tensor


def minimize_loss(compute_loss: Callable[[], Tensor], parameters: list[Tensor], max_iterations: int) -> None:
    """Minimizes `compute_loss()` with L-BFGS. It is deterministic, and works inside `torch.no_grad()`.

    The first optimizer of a process imports `torch._dynamo`, which is slow. Do not call this where a first answer
    must be fast.

    Args:
        compute_loss: Returns the scalar loss at the current values of `parameters`.
        parameters: Leaf tensors, which are updated in place. They require gradients only during the call.
        max_iterations: The search stops earlier if the gradient, the step or the change in the loss is negligible.
    """
    for parameter in parameters:
        parameter.requires_grad_()
    optimizer = torch.optim.LBFGS(parameters, max_iter=max_iterations, line_search_fn="strong_wolfe")

    def compute_gradients() -> Tensor:
        optimizer.zero_grad()
        loss = compute_loss()
        loss.backward()
        return loss

    optimizer.step(compute_gradients)
    for parameter in parameters:
        parameter.requires_grad_(False)
