import random

import pytest

from kgfast.alignment.confidence import fit_confidence
from kgfast.data.synthetic import generate_graph_pair
from support.alignment import build_graph_pair, lookup_pair_ids


def fit_probabilities(left, right, known):
    """Returns the probability of each candidate pair, by its names, without the known pairs."""
    graphs = build_graph_pair(left, right)
    known_ids = lookup_pair_ids(graphs, known)
    confidence = fit_confidence(graphs, known_ids)
    assert (confidence.lookup_probabilities(known_ids) == 1).all()
    assert ((confidence.probabilities >= 0) & (confidence.probabilities <= 1)).all()
    name_pairs = [
        (graphs.left.entities.names[left_id], graphs.right.entities.names[right_id])
        for left_id, right_id in confidence.pairs.tolist()
    ]
    probabilities = dict(zip(name_pairs, confidence.probabilities.tolist(), strict=True))
    return {pair: probabilities[pair] for pair in probabilities.keys() - set(known)}


def test_most_pairs_are_confident_without_dangling_entities():
    dataset = generate_graph_pair(entities=1100)
    probabilities = fit_probabilities(dataset.left, dataset.right, dataset.known)
    confident_pairs = {pair for pair, probability in probabilities.items() if probability >= 0.9}
    assert len(confident_pairs & set(dataset.test)) > max(0.95 * len(confident_pairs), 0.8 * len(dataset.test))


def test_random_known_pairs_give_low_probabilities():
    dataset = generate_graph_pair(entities=1100)
    left_names, right_names = zip(*dataset.known, strict=True)
    known = [*zip(left_names, random.Random(0).sample(right_names, len(right_names)), strict=True)]
    assert max(fit_probabilities(dataset.left, dataset.right, known).values()) < 0.5


@pytest.mark.parametrize("counterpart_fraction", [0.3, 0.6])
def test_indistinguishable_pairs_do_not_exceed_the_base_rate(counterpart_fraction):
    """Each parent has one child on each side, and nothing shows whether the two are the same."""
    parents = range(2000)
    rng = random.Random(0)
    graph = [(f"child {i}", "of", f"parent {i}") for i in parents]
    graph += [(f"parent {i}", "of", f"parent {i // 2}") for i in parents]
    true_children = [f"child {i}" for i in parents if rng.random() < counterpart_fraction]
    probabilities = fit_probabilities(
        graph, graph, [(name, name) for name in [f"parent {i}" for i in parents] + true_children[::2]]
    )
    base_rate = len(true_children[1::2]) / (len(parents) - len(true_children[::2]))
    assert max(probabilities.values()) < base_rate + 0.1


def test_graphs_without_edges_give_no_candidates():
    graph = [(str(i), "r", str(i)) for i in range(400)]
    assert fit_probabilities(graph, graph, [(str(i), str(i)) for i in range(300)]) == {}
