"""Entity similarity: the cosine of two embeddings or, for an entity that has none, of two sets of neighbors."""

from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn.functional import normalize

from kgfast.data.edges import Adjacency
from kgfast.prediction.model import Model


class SimilarEntity(NamedTuple):
    """One row of `Predictor.similar`."""

    entity: str
    score: float
    rank: int


def find_similar_entities(model: Model, entity: int, top: int) -> list[SimilarEntity]:
    """Returns up to `top` other entities, in descending order of their similarity to `entity`."""
    entity_index = model.adjacency.degree.new_tensor([entity])
    embeddings = model.vectors
    if embeddings is not None and model.has_vectors(entity_index).all() and embeddings[entity].any():
        scores = _compute_embedding_cosines(embeddings, entity_index)
    else:
        scores = _compute_neighbor_cosines(model.adjacency, entity_index)
    scores.index_fill_(0, entity_index, -torch.inf)

    sorted_scores, sorted_entities = scores.sort(descending=True, stable=True)
    row_count = int(sorted_scores[:top].isfinite().sum())
    top_scores = sorted_scores[:row_count].clamp(max=1)  # rounding can take a cosine above 1
    rows = zip(sorted_entities[:row_count].tolist(), top_scores.tolist(), strict=True)
    names = model.graph.entities.names
    return [SimilarEntity(names[entity_id], score, rank) for rank, (entity_id, score) in enumerate(rows, 1)]


def _compute_embedding_cosines(embeddings: Tensor, entity_index: Tensor) -> Tensor:
    """Returns `[entities]` cosines with the entity in `entity_index` `[1]`, and -inf for a zero embedding."""
    norms = embeddings.norm(dim=1)
    cosines = embeddings @ normalize(embeddings[entity_index])[0] / norms
    return cosines.masked_fill_(norms == 0, -torch.inf)


def _compute_neighbor_cosines(adjacency: Adjacency, entity_index: Tensor) -> Tensor:
    """Returns `[entities]` cosines with the entity in `entity_index` `[1]`, and -inf where no neighbor is shared.

    An entity's vector has a component for each of its neighbors. Like an inverse document frequency, that component
    decreases with the neighbor's degree.
    """
    num_entities = adjacency.num_entities
    squared_weights = (len(adjacency) / adjacency.degree.clamp(min=1)).log1p().square()
    is_query_neighbor = torch.zeros_like(squared_weights).index_fill_(
        0, adjacency.get_incident_edges(entity_index).neighbor, 1
    )
    # `[entities, 2]`: what having this neighbor adds to an entity's dot product, and to its squared norm.
    neighbor_terms = torch.stack([squared_weights * is_query_neighbor, squared_weights], 1)

    sums = squared_weights.new_zeros(num_entities, 2)
    for edges in adjacency.iterate_chunks():
        # Count each (entity, neighbor) pair once, however many relations link it.
        pair_keys = (edges.row * num_entities + edges.neighbor).unique()
        sums.index_add_(0, pair_keys // num_entities, neighbor_terms[pair_keys % num_entities])

    dot_products, squared_norms = sums.T
    cosines = dot_products / (squared_norms * squared_norms[entity_index]).sqrt()
    return cosines.masked_fill_(dot_products == 0, -torch.inf)
