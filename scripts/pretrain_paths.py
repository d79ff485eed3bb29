"""Pretrains the path model on public data sets, and writes the weights that the package includes.

    python scripts/pretrain_paths.py DATA

Each episode trains on a random subgraph of one graph. To avoid test leakage, NELL and ILPC are not read, and a triple
is dropped if its two endpoints are linked by a validation or test triple of any benchmark. Progress is reported as
the MRR on three graphs, of which only DBP15K ja is disjoint from the training data.
"""

import argparse
import random
import time
from collections import Counter, defaultdict
from dataclasses import replace
from itertools import chain
from pathlib import Path

import safetensors.torch
import torch

from kgfast.data import KnowledgeGraph
from kgfast.data.edges import Adjacency
from kgfast.data.knowledge_graph import deduplicate_triples
from kgfast.data.splits import sample_holdout_mask
from kgfast.experiments.datasets import DBP15K, FB15K_237, FB15K_OOKB, GRAIL, KINSHIPS, UMLS, WN18RR, open_dataset_files
from kgfast.io import TRIPLES, read_rows
from kgfast.prediction.calibration import CalibrationExamples, ScoreCalibrator
from kgfast.prediction.evaluate import RankingValidation
from kgfast.prediction.models.path_episode import Episode
from kgfast.prediction.models.path_network import PRETRAINED_WEIGHTS_PATH, PathNetwork
from kgfast.prediction.models.path_scorer import PathScorer
from kgfast.rules.relation_statistics import RelationStatistics

BATCH_SIZE = 32
EDGE_BUDGET = 1024  # the number of edges that each layer follows for a query
LEARNING_RATE = 0.005
STEPS_PER_EPISODE = 24
NUM_CONCURRENT_EPISODES = 12
NUM_CALIBRATION_GRAPHS = 80
NUM_VALIDATION_TRIPLES = 750
MAX_SUBGRAPH_TRIPLES = 150_000
MAX_SUBGRAPH_RELATIONS = 300
# The relative probability of sampling each family of graphs.
FAMILY_WEIGHTS = {"Freebase": 6, "WordNet": 4, "DBpedia": 6, "dense": 1, "generated": 2}
GRAIL_SUBSETS = [f"{graph}_v{version}" for graph in ("fb237", "WN18RR") for version in range(1, 5)]
# A synthetic entity's id is `entity_type * MAX_ENTITIES_PER_TYPE + index`.
MAX_ENTITIES_PER_TYPE = 1000


def read_files(data_directory, dataset, *suffixes):
    """Returns, for each of `suffixes`, the whitespace-separated rows of the file of `dataset` that ends in it."""
    with open_dataset_files(replace(dataset, files={suffix: suffix for suffix in suffixes}), data_directory) as files:
        return [[tuple(line.split()) for line in path.read_text().splitlines()] for path in files.values()]


def read_excluded_pairs(data_directory):
    """Returns the unordered `{head, tail}` pairs of the benchmarks' validation and test triples.

    The relation is ignored, because FB15K has most facts twice: under a relation and under its inverse.
    """
    files = read_files(data_directory, FB15K_237, "valid.txt", "test.txt")
    files += read_files(data_directory, WN18RR, "valid.txt", "test.txt")
    grail_suffixes = [
        f"{subset}{variant}/{split}.txt"
        for subset in GRAIL_SUBSETS
        for variant in ("", "_ind")
        for split in ("valid", "test")
    ]
    files += read_files(data_directory, GRAIL, *grail_suffixes)
    pairs = {frozenset((head, tail)) for head, _, tail in chain(*files)}

    # FB15K-OOKB has integer ids, which are mapped back to Freebase names.
    ookb_suffixes = ("head-10/entity2id.txt", "head-10/dev", "head-10/test")
    id_rows, valid_rows, test_rows = read_files(data_directory, FB15K_OOKB, *ookb_suffixes)
    names_by_id = {entity_id: name for name, entity_id in id_rows}
    return pairs | {frozenset((names_by_id[head], names_by_id[tail])) for head, _, tail in valid_rows + test_rows}


def read_public_graphs(data_directory):
    """Returns lists of training graphs by family, and validation graphs by name. Each is a `[T, 3]` tensor of ids."""
    excluded_pairs = read_excluded_pairs(data_directory)

    def read_graphs(dataset, *suffixes):
        graphs = []
        for rows in read_files(data_directory, dataset, *suffixes):
            allowed_rows = [row for row in rows if frozenset(row[::2]) not in excluded_pairs]
            graphs.append(KnowledgeGraph.from_rows(read_rows(allowed_rows, TRIPLES, "triples")).triples)
        return graphs

    dbpedia_suffixes = [
        f"DBP15K/{language}_en/mtranse/0_3/triples_{side}" for language in ("zh", "fr") for side in (1, 2)
    ]
    *dbpedia_graphs, japanese_graph = read_graphs(DBP15K, *dbpedia_suffixes, "DBP15K/ja_en/mtranse/0_3/triples_1")
    grail_graphs = read_graphs(GRAIL, *(f"{subset}/train.txt" for subset in GRAIL_SUBSETS))
    grail = dict(zip(GRAIL_SUBSETS, grail_graphs, strict=True))
    # The two full graphs are listed twice, which doubles their sampling probability.
    training_graphs = {
        "Freebase": [*read_graphs(FB15K_237, "train.txt") * 2, grail["fb237_v1"], grail["fb237_v3"]],
        "WordNet": [*read_graphs(WN18RR, "train.txt") * 2, grail["WN18RR_v1"], grail["WN18RR_v3"]],
        "DBpedia": dbpedia_graphs,
        "dense": [*read_graphs(UMLS, "train.txt"), *read_graphs(KINSHIPS, "train.txt")],
    }
    validation_graphs = {"fb237_v2": grail["fb237_v2"], "WN18RR_v4": grail["WN18RR_v4"], "DBP15K ja": japanese_graph}
    return training_graphs, validation_graphs


def generate_graph(rng):
    """Returns the `[T, 3]` triples of a small random graph with typed entities, in which some relations imply others.

    Until the last step, a relation is a set of `(head, tail)` pairs.
    """
    max_type_size = 2 ** rng.uniform(3, 8)
    entities_by_type = []
    for entity_type in range(rng.randint(2, 6)):
        type_size = max(2, int(max_type_size / 3 ** rng.uniform(0, 3)))
        entities_by_type.append([entity_type * MAX_ENTITIES_PER_TYPE + index for index in range(type_size)])

    relations = [generate_base_relation(entities_by_type, rng) for _ in range(rng.randint(3, 9))]
    for _ in range(rng.randint(2, 12)):
        relations.append(generate_derived_relation(relations, 4 * max_type_size, rng))

    # Add noise: replace the tails of some pairs, and drop some pairs.
    triples = []
    for relation_id, relation in enumerate(relations):
        keep_probability = rng.uniform(0.6, 1.2)  # a value above 1 keeps every pair
        corruption_probability = rng.choice([0, 0, 0.1, 0.3])
        pairs = sorted(relation)
        noisy_triples = []
        for head, tail in pairs:
            noisy_tail = rng.choice(pairs)[1] if rng.random() < corruption_probability else tail
            noisy_triples.append((head, relation_id, noisy_tail))
        triples += [triple for triple in noisy_triples if rng.random() < keep_probability]
    return torch.tensor(triples)


def generate_base_relation(entities_by_type, rng):
    """Returns pairs from every entity of a random type to entities of a type that is no larger."""
    heads, tails = sorted(rng.choices(entities_by_type, k=2), key=len, reverse=True)
    zipf_exponent = rng.uniform(0, 1)
    max_tails_per_head = rng.choice([1, 1, 1, 2, 4])
    tail_weights = [(rank + 1) ** -zipf_exponent for rank in rng.sample(range(len(tails)), len(tails))]
    pairs = set()
    for head in heads:
        num_tails = rng.randint(1, max_tails_per_head)
        pairs.update((head, tail) for tail in rng.choices(tails, tail_weights, k=num_tails))
    return pairs


def generate_derived_relation(relations, max_pairs, rng):
    """Returns the composition of one to three of `relations` or their inverses.

    A composition that would be empty, or have `max_pairs` pairs or more, is skipped.
    """
    candidates = [
        pairs if rng.random() < 0.6 else {(tail, head) for head, tail in pairs}
        for pairs in rng.choices(relations, k=40)
    ]
    derived_pairs = candidates[0]
    remaining_compositions = rng.choice([0, 1, 1, 1, 1, 2])
    for candidate in candidates[1:]:
        if not remaining_compositions:
            break
        composed_pairs = compose_relations(derived_pairs, candidate)
        if 0 < len(composed_pairs) < max_pairs:
            derived_pairs = composed_pairs
            remaining_compositions -= 1
    return derived_pairs


def compose_relations(first_pairs, second_pairs):
    """Returns the composition of two relations, without self-loops."""
    tails_by_middle = defaultdict(list)
    for middle, tail in second_pairs:
        tails_by_middle[middle].append(tail)
    return {(head, tail) for head, middle in first_pairs for tail in tails_by_middle[middle] if tail != head}


def sample_subgraph(triples, rng):
    """Returns a subset of `triples`, `[T, 3]`: random relations, in the neighborhood of a few random entities.

    The number of relations and the size are random too, so that training sees graphs of many sizes and densities.
    """
    # Keep all relations, or a random fraction of them sampled by the square root of their triple counts.
    triple_counts = Counter(triples[:, 1].tolist())
    sampling_weights = torch.tensor([triple_counts[relation] for relation in range(max(triple_counts) + 1)]).sqrt()
    num_relations = len(triple_counts)
    if rng.random() >= 0.5:
        num_relations = max(int(num_relations * rng.uniform(0.1, 1)), 6)
    kept_relations = torch.multinomial(sampling_weights, min(num_relations, MAX_SUBGRAPH_RELATIONS))
    triples = triples[torch.isin(triples[:, 1], kept_relations)]

    target_size = min(2 ** rng.uniform(10.5, 18.5), MAX_SUBGRAPH_TRIPLES)
    if len(triples) <= target_size:
        return triples

    # Grow a set of entities until the subgraph that it induces has `target_size` triples.
    endpoints = triples[:, ::2]
    is_selected = torch.zeros(int(triples.max()) + 1, dtype=torch.bool)  # by entity id
    while True:
        selected_endpoint_count = is_selected[endpoints].sum(1)  # `[T]`, with values 0, 1 and 2
        is_induced = selected_endpoint_count == 2
        if is_induced.sum() >= target_size:
            return triples[is_induced]
        # The frontier is the triples with one selected endpoint, plus two random triples that can start a component.
        random_endpoints = endpoints[torch.randint(len(endpoints), (2,))]
        frontier = torch.cat([endpoints[selected_endpoint_count == 1], random_endpoints])
        # Select both endpoints of some of those, which grows the set by about a quarter.
        num_added = 2 + int(is_selected.sum()) // 4
        is_selected[frontier[torch.randperm(len(frontier))[:num_added]]] = True


def sample_families(count, rng):
    return rng.choices(list(FAMILY_WEIGHTS), list(FAMILY_WEIGHTS.values()), k=count)


def sample_graph(family, training_graphs, rng):
    """Returns the triples of a synthetic graph, or of a subgraph of one of `training_graphs[family]`."""
    if family == "generated":
        return generate_graph(rng)
    return sample_subgraph(rng.choice(training_graphs[family]), rng)


def build_shuffled_adjacency(triples):
    """Returns the adjacency of `triples`, `[T, 3]`, with entities and relations renumbered from 0 in random order."""
    # Make the ids consecutive: `endpoint_index` is `[T, 2]`, and `relation_index` is `[T]`.
    entities, endpoint_index = triples[:, ::2].unique(return_inverse=True)
    relations, relation_index = triples[:, 1].unique(return_inverse=True)
    # Then permute them.
    head, tail = torch.randperm(len(entities))[endpoint_index].T
    relation = torch.randperm(len(relations))[relation_index]
    return Adjacency(deduplicate_triples(torch.stack([head, relation, tail], 1)), len(entities), len(relations))


def generate_batches(network, training_graphs, rng):
    """Yields `(episode, batch)` indefinitely. Episodes are interleaved, so that no graph dominates the updates."""

    def generate_family_batches(family):
        """Yields `STEPS_PER_EPISODE` batches, from as many graphs of `family` as that takes."""
        remaining_steps = STEPS_PER_EPISODE
        while remaining_steps:
            adjacency = build_shuffled_adjacency(sample_graph(family, training_graphs, rng))
            # A held-out triple gives two queries. Holding out more than are needed trains on sparser graphs.
            max_held_out = rng.choice([1, 4, 64]) * STEPS_PER_EPISODE * BATCH_SIZE // 2
            episode = Episode(network, adjacency, max_held_out, EDGE_BUDGET)
            if not len(episode):
                continue
            for batch in episode.shuffle_examples().split(BATCH_SIZE)[:remaining_steps]:
                remaining_steps -= 1
                yield episode, batch

    streams = [iter(())] * NUM_CONCURRENT_EPISODES
    while True:
        index = rng.randrange(NUM_CONCURRENT_EPISODES)
        episode_and_batch = next(streams[index], None)
        if episode_and_batch is None:
            [family] = sample_families(1, rng)
            streams[index] = generate_family_batches(family)
        else:
            yield episode_and_batch


def build_validator(network, triples):
    """Holds out some of `triples`, and returns a function that computes the current MRR of `network` on those."""
    graph = build_shuffled_adjacency(triples)
    is_held_out = sample_holdout_mask(graph.triples, NUM_VALIDATION_TRIPLES)
    validation_triples = graph.triples[is_held_out]
    remaining_triples = graph.triples[~is_held_out]
    ranking = RankingValidation(
        remaining_triples, validation_triples, graph.entities, graph.relations, NUM_VALIDATION_TRIPLES
    )
    statistics = RelationStatistics(Adjacency(remaining_triples, graph.entities, graph.relations))
    return lambda: ranking(PathScorer(network, statistics, EDGE_BUDGET))["valid_mrr"]


@torch.no_grad()
def fit_calibration_weights(network, training_graphs, rng):
    """Returns the weights of the score calibrator, fitted on up to 5% of the triples of each of many sampled graphs."""
    examples_by_graph = []
    for family in sample_families(NUM_CALIBRATION_GRAPHS, rng):
        graph = build_shuffled_adjacency(sample_graph(family, training_graphs, rng))
        is_held_out = sample_holdout_mask(graph.triples, min(len(graph.triples) // 20, 300))
        if is_held_out.any():
            remaining_graph = Adjacency(graph.triples[~is_held_out], graph.entities, graph.relations)
            scorer = PathScorer(network, RelationStatistics(remaining_graph), EDGE_BUDGET)
            examples_by_graph.append(CalibrationExamples.from_held_out_triples(scorer, graph.triples[is_held_out]))
    # Concatenate each field over the graphs.
    examples = CalibrationExamples(*map(torch.cat, zip(*examples_by_graph, strict=True)))
    # The prior has weight 1 on the first two features, the model's log probability and the log rate of missing links.
    prior_weights = (torch.arange(examples.features.shape[1]) < 2).double()
    return ScoreCalibrator.fit(examples, prior_weights).weights


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data", type=Path, help="the directory of the data sets")
    parser.add_argument("--steps", type=int, default=16_000, help="the number of training steps")
    parser.add_argument("--out", type=Path, default=PRETRAINED_WEIGHTS_PATH, help="the safetensors file to write")
    arguments = parser.parse_args()

    start_time = time.perf_counter()
    torch.manual_seed(0)
    network = PathNetwork()
    training_graphs, validation_graphs = read_public_graphs(arguments.data)
    validators = {name: build_validator(network, triples) for name, triples in validation_graphs.items()}
    optimizer = torch.optim.AdamW(network.parameters(), weight_decay=0.01, fused=True)
    scheduler = torch.optim.lr_scheduler.OneCycleLR(optimizer, LEARNING_RATE, arguments.steps, pct_start=0.1)
    batches = generate_batches(network, training_graphs, random.Random(0))
    validation_interval = max(arguments.steps // 4, 1)
    for step in range(1, arguments.steps + 1):
        episode, batch = next(batches)
        episode.loss(batch).backward()
        torch.nn.utils.clip_grad_norm_(network.parameters(), 1.0)
        optimizer.step()
        optimizer.zero_grad()
        scheduler.step()
        if step % validation_interval == 0:
            with torch.no_grad():
                metrics = ", ".join(f"{name} {compute_mrr():.3f}" for name, compute_mrr in validators.items())
            print(f"Step {step:,} after {time.perf_counter() - start_time:.0f} s, MRR: {metrics}", flush=True)
    safetensors.torch.save_file(network.state_dict(), arguments.out)

    torch.manual_seed(0)
    weights = fit_calibration_weights(network, training_graphs, random.Random(0))
    print(f"Default weights for the score calibrator: {tuple(weights.round(decimals=2).tolist())}")


if __name__ == "__main__":
    main()
