"""Dropout from 16 random bits per element. On a CPU, torch's dropout takes longer than a layer's matrix products."""

import torch
from torch import Tensor


def sample_random_bits(count: int, device: torch.device) -> Tensor:
    """Returns random int64 values that hold at least `count` uniform int16 values, four in each."""
    return torch.empty((count + 3) // 4, dtype=torch.int64, device=device).random_(-(2**63), None)


def get_keep_threshold(rate: float) -> int:
    """Returns the threshold that a uniform int16 value is below with probability `rate`."""
    return int(rate * 2**16) - 2**15


def sample_keep_mask(like: Tensor, rate: float) -> Tensor:
    """Returns a 0/1 mask with the shape and dtype of `like`.

    Each element is 0 with probability `rate`, rounded down to a multiple of 2**-16.
    """
    element_count = like.numel()
    uniform = sample_random_bits(element_count, like.device).view(torch.int16)[:element_count].view(like.shape)
    return (uniform >= get_keep_threshold(rate)).to(like.dtype)


def apply_dropout(tensor: Tensor, rate: float, training: bool) -> Tensor:
    """Like `torch.nn.functional.dropout`: in training, zeroes elements and scales the others by `1 / (1 - rate)`."""
    if not (training and rate):
        return tensor
    return tensor * sample_keep_mask(tensor, rate).div_(1 - rate)
