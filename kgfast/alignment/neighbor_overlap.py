"""The similarity of two entities by the anchors that both are adjacent to, computed with sparse matrices."""

import math

import numpy as np
import torch
from torch import Tensor

from kgfast.alignment.graph_pair import GraphPair
from kgfast.alignment.sparse import CsrMatrix, build_csr_matrix, count_row_entries, find_similar_rows, normalize_rows
from kgfast.data import KnowledgeGraph

_CANDIDATES_PER_ENTITY = 6
_MAX_PRODUCTS_PER_ENTITY = 300
_TYPICAL_DEGREE = 4
_NORM_SMOOTHING = 0.7  # in squared weights of an anchor of typical degree, so one shared neighbor gives a cosine < 1

_MIN_EDGES_TO_COMPARE = 10
_MIN_MIRRORED_FRACTION = 0.1
_MIN_RATIO_TO_RANDOM = 2

MatrixPair = tuple[CsrMatrix, CsrMatrix]  # for the left graph and the right graph


def _build_adjacency_matrix(graph: KnowledgeGraph) -> CsrMatrix:
    num_entities = len(graph.entities)
    endpoints = graph.triples[graph.triples[:, 0] != graph.triples[:, 2], ::2]
    edge_counts = build_csr_matrix(
        endpoints.flatten(), endpoints.flip(1).flatten(), np.ones(2 * len(endpoints)), (num_entities, num_entities)
    )
    return edge_counts.sign()


def build_adjacency_matrices(graphs: GraphPair) -> MatrixPair:
    """Returns each graph's symmetric 0/1 adjacency matrix, without self-loops."""
    return _build_adjacency_matrix(graphs.left), _build_adjacency_matrix(graphs.right)


def build_anchor_features(adjacency: MatrixPair, anchors: Tensor, probabilities: Tensor) -> MatrixPair:
    """Returns an `[entities, A]` matrix for each graph, which is nonzero where the entity is adjacent to the anchor.

    `anchors` is `[A, 2]`, and `probabilities` is `[A]`. Rows are normalized, so the dot product of a left row and a
    right row is the *neighbor cosine* of the two entities.
    """
    # Weight an anchor like a term in TF-IDF: the more neighbors it has, the less it identifies any of them.
    left_degree = count_row_entries(adjacency[0]).clamp(min=1)
    right_degree = count_row_entries(adjacency[1]).clamp(min=1)
    mean_num_entities = math.sqrt(len(left_degree) * len(right_degree))
    anchor_degree = (left_degree[anchors[:, 0]] * right_degree[anchors[:, 1]]).sqrt()
    weights = (mean_num_entities / anchor_degree).log1p() * probabilities.sqrt()
    smoothing = _NORM_SMOOTHING * math.log1p(mean_num_entities / _TYPICAL_DEGREE) ** 2

    def build_features(matrix: CsrMatrix, anchor_ids: Tensor) -> CsrMatrix:
        shape = (matrix.shape[0], len(anchors))
        entity_to_anchor = build_csr_matrix(anchor_ids, range(len(anchors)), weights, shape)
        return normalize_rows(matrix @ entity_to_anchor, smoothing)

    return build_features(adjacency[0], anchors[:, 0]), build_features(adjacency[1], anchors[:, 1])


def search_anchor_features(left_features: CsrMatrix, right_features: CsrMatrix) -> Tensor:
    """Returns `[P, 2]` row indices: each entity with the few that have the highest neighbor cosines with it."""
    return find_similar_rows(left_features, right_features, _CANDIDATES_PER_ENTITY, _MAX_PRODUCTS_PER_ENTITY)


def find_overlapping_pairs(graphs: GraphPair, anchors: Tensor, left_ids: Tensor, right_ids: Tensor) -> Tensor:
    """Returns `[P, 2]` indices into `left_ids` and `right_ids`: pairs that are adjacent to the same `anchors`."""
    adjacency = build_adjacency_matrices(graphs)
    left_features, right_features = build_anchor_features(adjacency, anchors, torch.ones(len(anchors)))
    return search_anchor_features(left_features[left_ids.numpy()], right_features[right_ids.numpy()])


def are_edges_mirrored(graphs: GraphPair, pairs: Tensor) -> bool | None:
    """Returns whether `pairs` map left edges to right edges much more often than wrong pairs of similar degree do.

    Returns None if too few edges join the paired entities to decide.
    """
    left_adjacency, right_adjacency = build_adjacency_matrices(graphs)

    # Sorted by degree and shifted by one, the right entities form wrong pairs with nearly the same degrees.
    order = count_row_entries(right_adjacency)[pairs[:, 1]].argsort(stable=True)
    left_ids, right_ids = pairs[order].T.numpy()
    shifted_ids = np.roll(right_ids, 1)

    # Entry (i, j) of each submatrix says whether the entities of pairs i and j are adjacent.
    left_edges = left_adjacency[left_ids][:, left_ids]
    right_edges = right_adjacency[right_ids][:, right_ids]
    shifted_edges = right_adjacency[shifted_ids][:, shifted_ids]

    edge_count = min(left_edges.nnz, right_edges.nnz)
    if edge_count < _MIN_EDGES_TO_COMPARE:
        return None
    mirrored_count = left_edges.multiply(right_edges).nnz
    random_count = left_edges.multiply(shifted_edges).nnz
    return bool(mirrored_count > max(_MIN_MIRRORED_FRACTION * edge_count, _MIN_RATIO_TO_RANDOM * random_count))
