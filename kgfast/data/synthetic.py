"""Synthetic knowledge graphs, for the demo and for tests."""

import random
from dataclasses import dataclass
from itertools import accumulate, product

_SYLLABLES = ["".join(letters) for letters in product("bdfgklmnprstvz", "aeiou")]
_SYLLABLES_PER_WORD = 4


def _generate_words(rng: random.Random, count: int) -> list[str]:
    """Returns `count` distinct capitalized pseudo-words."""
    base = len(_SYLLABLES)
    words = []
    # A word is a distinct integer written in base `len(_SYLLABLES)`, with one syllable for each digit.
    for code in rng.sample(range(base**_SYLLABLES_PER_WORD), count):
        digits = [code // base**exponent % base for exponent in range(_SYLLABLES_PER_WORD)]
        words.append("".join(_SYLLABLES[digit] for digit in digits).title())
    return words


@dataclass(frozen=True)
class SyntheticGraphPair:
    """An entity alignment data set: two graphs, and their matching entities as known pairs and test pairs."""

    left: list[tuple[str, str, str]]
    right: list[tuple[str, str, str]]
    known: list[tuple[str, str]]
    test: list[tuple[str, str]]


def generate_graph_pair(
    entities: int = 3000, relations: int = 40, overlap: float = 0.7, seed: int = 0
) -> SyntheticGraphPair:
    """Generates two random subgraphs of one graph with power-law in-degrees, and gives them unrelated names.

    Of the entities that occur in both subgraphs, 30% are known pairs and the rest are test pairs.

    Args:
        entities: The number of entities in the source graph, which has five triples per entity.
        relations: The number of relations.
        overlap: The probability that a subgraph contains each triple of the source graph.
        seed: The same arguments give the same graphs.
    """
    rng = random.Random(seed)
    cumulative_weights = list(accumulate(1 / (rank + 5) ** 0.7 for rank in range(entities)))
    source_triples = []
    for tail in rng.choices(range(entities), cum_weights=cumulative_weights, k=5 * entities):
        head = rng.randrange(entities)
        # As in real graphs, an entity is the tail of only a few relations.
        relation = (tail + rng.randrange(3)) % relations
        source_triples.append((head, relation, tail))

    left_names = _generate_words(rng, entities)
    right_names = [f"Q{code}" for code in rng.sample(range(100 * entities), entities)]
    right_relations = [f"P{code}" for code in rng.sample(range(10 * relations), relations)]

    left_triples = [triple for triple in source_triples if rng.random() < overlap]
    right_triples = [triple for triple in source_triples if rng.random() < overlap]
    left_entities = {entity for triple in left_triples for entity in triple[::2]}
    right_entities = {entity for triple in right_triples for entity in triple[::2]}
    pairs = [(left_names[entity], right_names[entity]) for entity in sorted(left_entities & right_entities)]
    rng.shuffle(pairs)
    num_known = len(pairs) * 3 // 10
    return SyntheticGraphPair(
        [(left_names[head], f"relation_{relation}", left_names[tail]) for head, relation, tail in left_triples],
        [(right_names[head], right_relations[relation], right_names[tail]) for head, relation, tail in right_triples],
        pairs[:num_known],
        pairs[num_known:],
    )


@dataclass(frozen=True)
class EconomyDataset:
    """An inductive link prediction data set about firms."""

    train: list[tuple[str, str, str]]
    new_triples: list[tuple[str, str, str]]  # triples about firms and founders that do not occur in `train`
    test: list[tuple[str, str, str]]  # the `based_in` and `active_in` triples of those new firms


def generate_economy(firms: int = 600, seed: int = 0) -> EconomyDataset:
    """Generates a graph of `firms` firms with their founders, cities and sectors. 10% are not in the training set.

    A firm's city and sector can be inferred from its other triples: its founders usually live in that city, and its
    suppliers are usually in that sector.
    """
    rng = random.Random(seed)
    num_cities = max(firms // 20, 2)
    num_sectors = max(firms // 50, 2)
    num_training_firms = firms - firms // 10
    # Each firm takes three words: its name, and the names of two founders.
    words = iter(_generate_words(rng, 3 * firms + num_cities + num_sectors))
    cities = [f"{next(words)} City" for _ in range(num_cities)]
    sectors = [f"{next(words)} Trade" for _ in range(num_sectors)]
    firm_names = [f"{next(words)} Ltd" for _ in range(firms)]
    cities_and_sectors = [(rng.choice(cities), rng.choice(sectors)) for _ in firm_names]

    training_firms = firm_names[:num_training_firms]
    training_firms_by_sector: dict[str, list[str]] = {}
    for firm, (_, sector) in zip(training_firms, cities_and_sectors, strict=False):
        training_firms_by_sector.setdefault(sector, []).append(firm)

    dataset = EconomyDataset([], [], [])
    for index, (firm, (city, sector)) in enumerate(zip(firm_names, cities_and_sectors, strict=True)):
        is_new = index >= num_training_firms
        target_triples = dataset.test if is_new else dataset.train
        target_triples.append((firm, "based_in", city))
        target_triples.append((firm, "active_in", sector))

        evidence_triples = dataset.new_triples if is_new else dataset.train
        if rng.randrange(2):
            evidence_triples.append((firm, "has_office_in", rng.choice(cities)))
        if rng.random() < 0.8:
            evidence_triples.append((firm, "has_office_in", city))
        for founder in (next(words), next(words)):
            home_city = city if rng.random() < 0.8 else rng.choice(cities)
            evidence_triples.append((founder, "founded", firm))
            evidence_triples.append((founder, "lives_in", home_city))
        same_sector_firms = training_firms_by_sector.get(sector, training_firms)
        for _ in range(3):
            supplier = rng.choice(same_sector_firms if rng.random() < 0.9 else training_firms)
            if supplier != firm:
                evidence_triples.append((firm, "buys_from", supplier))
    return dataset
