"""The exact counts of each single relation, and the sample of triples from which pairs and rules are estimated."""

import torch
from torch import Tensor

from kgfast._index_ops import select_evenly_spaced
from kgfast._sparse_sum import get_key_limit
from kgfast.data.edges import Adjacency
from kgfast.ops.reference.relation_lists import RelationLists

_MAX_RUN_LENGTH = 128  # the kernels follow a longer run only from the query entity
_SAMPLE_SIZE = 1 << 18  # triples, divided equally among the relations
_MIN_SAMPLES_PER_RELATION = 256


class Marginals:
    """A graph's runs, and the counts of each directed relation.

    Attributes:
        adjacency: The graph.
        num_directed_relations: R.
        lists: The graph's runs, in the layout that the path kernels read.
        inverse: `[R]`, each relation's inverse.
        head_counts: `[R]`, its number of distinct heads, but at least 1.
        triple_counts: `[R]`, its number of triples, but at least 1.
        sample_weights: `[R]`, its number of triples per sampled triple.
        max_keys: The maximum number of rules, or of pairs of relations, to store.
    """

    def __init__(self, adjacency: Adjacency) -> None:
        num_directed = 2 * adjacency.num_relations
        self.adjacency = adjacency
        self.num_directed_relations = num_directed
        self.max_keys = get_key_limit(len(adjacency.triples))

        run_ptr, run_relation, run_length = adjacency.find_runs()
        run_keys = encode_runs(run_ptr, run_relation, num_directed)
        shape = (adjacency.num_entities, num_directed)
        self.lists = RelationLists.from_runs(run_keys, run_length.long(), adjacency.columns, shape, _MAX_RUN_LENGTH)

        self.inverse = self.lists.invert_relation(torch.arange(num_directed, device=run_keys.device))
        self.head_counts = run_relation.bincount(minlength=num_directed).clamp(min=1)
        self.triple_counts = adjacency.count_edges_by_relation().clamp(min=1)
        self._samples_per_relation = max(_SAMPLE_SIZE // adjacency.num_relations, _MIN_SAMPLES_PER_RELATION)
        self.sample_weights = self.triple_counts / self.triple_counts.clamp(max=self._samples_per_relation)

    def sample_triples(self) -> Tensor:
        """Returns `[S, 3]`: evenly spaced triples of each relation, or all if it has few. It is deterministic."""
        ptr, order = self.adjacency.by_relation
        triple_counts = ptr.diff().long()
        relation, offset = select_evenly_spaced(triple_counts, self._samples_per_relation, triple_counts // 2)
        return self.adjacency.triples[order[ptr[relation] + offset]]


def encode_runs(run_ptr: Tensor, run_relation: Tensor, num_directed_relations: int) -> Tensor:
    """Returns the sorted int64 key `entity * R + relation` of each run. See `Adjacency.find_runs` for the arguments."""
    return torch.repeat_interleave(run_ptr.diff().long()) * num_directed_relations + run_relation
