import torch
from torch import Tensor

from kgfast.graph import Graph
from kgfast.ops.reference.gather import compute_edge_messages
from kgfast.ops.reference.segment_softmax import promote_to_float32, scatter_softmax, scatter_sum

_RANDOM_BITS = 24


def neighbor_attention(
    query_score: Tensor,
    key_score: Tensor,
    value: Tensor,
    graph: Graph,
    *,
    edge_score: Tensor | None,
    edge_bias: Tensor | None,
    relation: Tensor | None,
    compose: str | None,
    negative_slope: float,
    dropout: float,
    seed_or_mask: Tensor | None,
) -> tuple[Tensor, Tensor]:
    """Returns the output and the weights. `seed_or_mask` is an integer seed for dropout, or a floating-point mask."""
    source, target = graph.edge_index.unbind()
    target_score = promote_to_float32(query_score).index_select(0, target)
    scores = target_score + promote_to_float32(key_score).index_select(0, source)
    if edge_score is not None:
        scores = scores + edge_score
    logits = torch.nn.functional.leaky_relu(scores, negative_slope)
    if edge_bias is not None:
        logits = logits + edge_bias
    weights = scatter_softmax(logits, target, query_score.shape[0])
    if seed_or_mask is not None and seed_or_mask.is_floating_point():
        weights = weights * seed_or_mask
    elif seed_or_mask is not None:
        weights = _apply_dropout(weights, dropout, seed_or_mask)

    messages = compute_edge_messages(value, source, graph.edge_type, relation, compose)
    out = scatter_sum(weights[..., None] * messages, target, query_score.shape[0])
    return out.to(value.dtype), weights


def _apply_dropout(weights: Tensor, rate: float, seed: Tensor) -> Tensor:
    """Applies the same mask as the kernels: the SplitMix64 hash of csrc/core/random.h, in wrapping int64 arithmetic."""
    counter = torch.arange(weights.numel(), device=weights.device).view(weights.shape)
    bits = seed + counter * (0x9E3779B97F4A7C15 - 2**64)
    bits = (bits ^ _shift_right(bits, 30)) * (0xBF58476D1CE4E5B9 - 2**64)
    bits = (bits ^ _shift_right(bits, 27)) * (0x94D049BB133111EB - 2**64)
    is_kept = _shift_right(bits, 64 - _RANDOM_BITS) >= int(rate * 2**_RANDOM_BITS)
    return weights * is_kept * (1 / (1 - rate) if rate < 1 else 0.0)


def _shift_right(bits: Tensor, shift: int) -> Tensor:
    """A logical shift. `>>` on int64 would extend the sign."""
    return (bits >> shift) & ((1 << (64 - shift)) - 1)
