"""Initial embeddings in which entities that are close in the graph are similar."""

import math

import torch
from torch import Tensor
from torch.nn.functional import normalize

from kgfast._index_ops import compute_segment_means
from kgfast.data.edges import Adjacency

_MIN_EFFECTIVE_DIMENSION = 16
_MAX_MEASURED_ROWS = 1024


def smooth_embeddings(embeddings: Tensor, adjacency: Adjacency, max_rounds: int) -> Tensor:
    """Adds the neighbours' mean to each row of `embeddings` `[entities, dim]`, up to `max_rounds` times.

    Gradient descent propagates information by about one hop per epoch, which is slow in a graph with long paths.
    Repeated smoothing collapses all rows onto one line, within a few rounds in a dense graph, so it stops before the
    effective dimension falls below `_MIN_EFFECTIVE_DIMENSION`.
    """
    neighbors = torch.cat([edges.neighbor for edges in adjacency.iterate_chunks()])
    stride = math.ceil(len(embeddings) / _MAX_MEASURED_ROWS)
    for _ in range(max_rounds):
        smoothed = compute_segment_means(embeddings, neighbors, adjacency.degree).add_(embeddings)
        normalize(smoothed, out=smoothed)
        smoothed -= smoothed.mean(0)
        dimension = _compute_effective_dimension(smoothed[::stride])
        if math.isnan(dimension) or dimension < _MIN_EFFECTIVE_DIMENSION:
            break
        embeddings = smoothed
    return embeddings


def _compute_effective_dimension(rows: Tensor) -> float:
    """Returns the participation ratio: k for `rows` that are spread evenly over k dimensions, and NaN for zeros."""
    second_moments = rows.T @ rows
    return float(second_moments.trace().square() / second_moments.square().sum())
