"""Small graphs for the path kernels, and a data set in which some triples follow from two others."""

import random

import torch

from kgfast.data.edges import Adjacency
from kgfast.data.knowledge_graph import deduplicate_triples
from kgfast.ops.reference.relation_lists import Queries
from kgfast.rules.relation_statistics import RelationStatistics

NUM_ENTITIES = 60
NUM_RELATIONS = 3


def make_skewed_statistics(device="cpu", triples=260):
    """The graph has hubs, self-loops, parallel edges, and a last entity and relation that have no edge."""
    endpoints = (torch.rand(triples, 2) ** 2.5 * (NUM_ENTITIES - 1)).long()
    random_triples = torch.stack([endpoints[:, 0], torch.randint(NUM_RELATIONS, (triples,)), endpoints[:, 1]], 1)
    return RelationStatistics(
        Adjacency(deduplicate_triples(random_triples).to(device), NUM_ENTITIES, NUM_RELATIONS + 1)
    )


def make_queries(statistics, query_count):
    """Returns queries on the largest hub, the isolated entity and random ones. Some mask their entity's own triples."""
    entity = torch.cat([torch.tensor([0, 0, NUM_ENTITIES - 1]), torch.randint(NUM_ENTITIES // 2, (query_count - 3,))])
    entity = entity.to(statistics.adjacency.degree.device)
    edges = statistics.adjacency.subsample_edges(entity, 2)
    masked_triples = entity.new_full((query_count, 2), -1)
    masked_triples[edges.row[1::3], edges.row[1::3] % 2] = edges.triple[1::3]
    masked_triples[1] = edges.triple[2:4]
    return Queries(entity, torch.randint_like(entity, statistics.num_directed_relations), masked_triples)


def move_fields(fields, device, dtype=None):
    """Moves a named tuple's tensors to `device`, and converts the floating-point ones to `dtype`."""
    tensors = {name: value for name, value in fields._asdict().items() if isinstance(value, torch.Tensor)}
    return fields._replace(
        **{name: tensor.to(device, dtype if tensor.is_floating_point() else None) for name, tensor in tensors.items()}
    )


def make_two_step_dataset(seed=0):
    """Returns known triples and 15 missing ones. A firm is in its city's country, and a person in their firm's city."""
    rng = random.Random(seed)
    country_of = {f"city {index}": f"land {index % 6}" for index in range(18)}
    city_of = {f"firm {index}": rng.choice([*country_of]) for index in range(40)}
    firm_of = {f"person {index}": rng.choice([*city_of]) for index in range(60)}
    known = [(city, "in", country) for city, country in country_of.items()]
    known += [(firm, "office", city) for firm, city in city_of.items()]
    known += [(person, "works_for", firm) for person, firm in firm_of.items()]
    implied = [(firm, "based_in", country_of[city]) for firm, city in city_of.items()]
    implied += [(person, "works_in", city_of[firm]) for person, firm in firm_of.items()]
    rng.shuffle(implied)
    return known + implied[15:], implied[:15]
