import torch
from torch.nn.functional import normalize

from kgfast.data.edges import Adjacency
from kgfast.prediction.models.smoothing import smooth_embeddings


def build_adjacency(edges, num_entities):
    return Adjacency(torch.stack([edges[0], 0 * edges[0], edges[1]], 1), num_entities, 1)


def generate_embeddings(num_entities):
    return torch.randn(num_entities, 64, generator=torch.Generator().manual_seed(0))


def test_smoothing_makes_close_entities_similar_but_not_distant_ones():
    ring = torch.arange(2000)
    adjacency = build_adjacency(torch.stack([ring, ring.roll(1)]), 2000)
    embeddings = normalize(smooth_embeddings(generate_embeddings(2000), adjacency, 100))
    close_similarity, distant_similarity = ((embeddings * embeddings.roll(hops, 0)).sum(1).mean() for hops in (4, 500))
    assert close_similarity > 0.85
    assert abs(distant_similarity) < 0.1


def test_smoothing_stops_before_a_dense_graph_collapses():
    edges = torch.randint(150, (2, 3000), generator=torch.Generator().manual_seed(0))
    two_clusters = build_adjacency(torch.cat([edges, edges + 150], 1), 300)
    embeddings = smooth_embeddings(generate_embeddings(300), two_clusters, 1000)
    assert torch.linalg.matrix_rank(embeddings, rtol=0.01) > 16


def test_zero_rounds_or_too_few_entities_leave_the_embeddings_unchanged():
    embeddings = generate_embeddings(3)
    adjacency = build_adjacency(torch.tensor([[0, 1], [1, 2]]), 3)
    assert torch.equal(smooth_embeddings(embeddings, adjacency, 0), embeddings)
    assert torch.equal(smooth_embeddings(embeddings, adjacency, 50), embeddings)
