"""The graphs on which the ops are timed.

Each triple gives an edge in both directions. The edges are sorted by target, which favours the baselines.
"""

from dataclasses import dataclass
from pathlib import Path

import torch
from common.datasets import PREDICTION_DATASETS, read_graph
from torch import Tensor

from kgfast.data import KnowledgeGraph
from kgfast.experiments.datasets import open_dataset_files, read_dbp15k

_EDGE_COUNTS = {"2k": 2000, "330k": 330_000, "1m": 1_000_000, "10m": 10_000_000}
_EDGES_PER_NODE = 10
_NUM_RELATIONS = 20
PUBLIC_GRAPHS = ("dbp15k", *PREDICTION_DATASETS)
GENERATED_GRAPHS = tuple(f"{degrees}-{size}" for degrees in ("uniform", "power-law") for size in _EDGE_COUNTS)
DEFAULT_GENERATED_GRAPH = "power-law-330k"  # has DBP15K's size; used when there is no data directory


@dataclass(frozen=True)
class Edges:
    num_nodes: int
    index: Tensor  # [2, edges]: sources and targets, sorted by target
    ptr: Tensor  # [nodes + 1]: the CSR offset of each target's edges
    relation: Tensor  # [edges]: 2 * r for a triple of relation r, and 2 * r + 1 for its inverse

    @property
    def device(self) -> torch.device:
        return self.ptr.device

    def __len__(self) -> int:
        return self.index.shape[1]


def read_public_graph(name: str, data_directory: Path) -> KnowledgeGraph:
    """Returns the graph of a data set's training triples. For DBP15K, it is the union of both graphs of ZH-EN."""
    if name == "dbp15k":
        split = read_dbp15k(data_directory)
        return read_graph(split.left + split.right)
    with open_dataset_files(PREDICTION_DATASETS[name], data_directory) as files:
        return read_graph(files["train"])


def _generate_endpoints(name: str) -> tuple[int, Tensor]:
    """Returns the node count of a generated graph, and the heads and tails `[2, triples]` of its triples."""
    degrees, _, size = name.rpartition("-")
    num_nodes = _EDGE_COUNTS[size] // _EDGES_PER_NODE
    num_triples = _EDGE_COUNTS[size] // 2
    generator = torch.Generator().manual_seed(0)
    endpoints = torch.randint(num_nodes, (2, num_triples), generator=generator)
    if degrees == "power-law":
        popularity = (torch.randperm(num_nodes, generator=generator) + 10.0) ** -0.7
        endpoints[1] = torch.multinomial(popularity, num_triples, replacement=True, generator=generator)
    return num_nodes, endpoints


def load_edges(name: str, data_directory: Path | None, device: torch.device) -> Edges:
    """Reads or generates the graph `name`. Only `PUBLIC_GRAPHS` need `data_directory`."""
    if name in PUBLIC_GRAPHS:
        graph = read_public_graph(name, data_directory)
        num_nodes = len(graph.entities)
        endpoints = graph.triples[:, ::2].T
        relation = graph.triples[:, 1]
    else:
        num_nodes, endpoints = _generate_endpoints(name)
        relation = torch.arange(endpoints.shape[1]) % _NUM_RELATIONS

    # Append the inverse edges.
    index = torch.cat([endpoints, endpoints.flip(0)], 1)
    relation = torch.cat([2 * relation, 2 * relation + 1])
    # Sort by target, and find the first edge of each target.
    order = index[1].argsort(stable=True)
    index = index[:, order].contiguous()
    ptr = torch.searchsorted(index[1], torch.arange(num_nodes + 1))
    return Edges(num_nodes, index.to(device), ptr.to(device), relation[order].to(device))
