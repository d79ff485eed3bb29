"""Generates knowledge graphs of any size, with power-law degrees and a learnable structure.

The entities form communities of 1,000. Each community is the head of a few relations, and each of those points to one
target community, from which the tail is drawn by popularity. No relation implies another, so copying a neighbour does
not predict a tail, and frequency alone predicts it poorly: a model must learn the communities.
"""

from pathlib import Path

import numpy as np

COMMUNITY_SIZE = 1000
NUM_RELATIONS = 50
RELATIONS_PER_COMMUNITY = 4
DEGREE_EXPONENT = 2.25
TRIPLES_PER_ENTITY = 10  # in the graphs of the scale benchmarks
_LINES_PER_WRITE = 1 << 18


def generate_triples(num_entities: int, num_triples: int, seed: int = 0) -> np.ndarray:
    """Returns `[num_triples, 3]` distinct `(head, relation, tail)` ids, in random order.

    `num_entities` is rounded down to a multiple of `COMMUNITY_SIZE`. An entity's id does not reveal its community.
    """
    rng = np.random.default_rng(seed)
    num_communities = num_entities // COMMUNITY_SIZE
    num_entities = num_communities * COMMUNITY_SIZE

    # Until the final permutation, entity e is in community e // COMMUNITY_SIZE. It owns the interval from
    # `cumulative[e]` to `cumulative[e + 1]`, whose length is its popularity.
    popularity = rng.permutation(np.arange(1, num_entities + 1) ** (-1 / (DEGREE_EXPONENT - 1)))
    cumulative = np.concatenate([[0], popularity.cumsum()])
    community_bounds = cumulative[::COMMUNITY_SIZE]
    # [communities, RELATIONS_PER_COMMUNITY]: each community's distinct relations, and their target communities.
    community_relations = rng.random((num_communities, NUM_RELATIONS)).argsort(1)[:, :RELATIONS_PER_COMMUNITY]
    community_targets = rng.integers(num_communities, size=community_relations.shape)

    def sample_by_popularity(low: np.ndarray | float, high: np.ndarray | float, count: int) -> np.ndarray:
        """Returns the entities that own `count` uniform points between `low` and `high`."""
        points = low + (high - low) * rng.random(count)
        return (cumulative.searchsorted(points, "right") - 1).clip(max=num_entities - 1)

    # `keys` holds the distinct triples so far, as sorted flat indices into [entities, relations, entities].
    keys = np.empty(0, np.int64)
    heads = np.tile(np.arange(num_entities), 2)  # the first round covers every entity
    while len(keys) < num_triples:
        # Draw a relation and a tail for each head.
        heads = heads[: num_triples - len(keys)]
        community = heads // COMMUNITY_SIZE
        slot = rng.integers(RELATIONS_PER_COMMUNITY, size=len(heads))
        relations = community_relations[community, slot]
        target = community_targets[community, slot]
        tails = sample_by_popularity(community_bounds[target], community_bounds[target + 1], len(heads))

        # Add the new triples, and drop duplicates.
        keys = np.concatenate([keys, (heads * NUM_RELATIONS + relations) * num_entities + tails])
        keys.sort()
        keys = keys[np.append(True, keys[1:] != keys[:-1])]

        # Draw the heads of the next round: half uniformly, and half by popularity.
        num_missing = num_triples - len(keys)
        is_uniform = rng.random(num_missing) < 0.5
        uniform_heads = rng.integers(num_entities, size=num_missing)
        heads = np.where(is_uniform, uniform_heads, sample_by_popularity(0, cumulative[-1], num_missing))

    heads, relations, tails = np.unravel_index(rng.permutation(keys), (num_entities, NUM_RELATIONS, num_entities))
    entity_ids = rng.permutation(num_entities)
    return np.stack([entity_ids[heads], relations, entity_ids[tails]], 1)


def write_triples(path: Path, triples: np.ndarray) -> None:
    """Writes `[n, 3]` ids as tab-separated names such as `entity_7` and `relation_3`."""
    with path.open("w") as file:
        for start in range(0, len(triples), _LINES_PER_WRITE):
            chunk = triples[start : start + _LINES_PER_WRITE]
            file.write("entity_%d\trelation_%d\tentity_%d\n" * len(chunk) % tuple(chunk.ravel().tolist()))
