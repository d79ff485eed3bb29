"""The base class of encoders: a stack of layers that runs on the whole graph, on sampled blocks, or in chunks."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Mapping, Sequence
from functools import cache, partial
from typing import Generic

import torch
from torch import Tensor, nn
from torch.nn.functional import pad

from kgfast import _budgets
from kgfast._index_ops import compute_in_chunks, compute_segment_means, split_by_cost
from kgfast.alignment.graph_pair import GraphPair
from kgfast.alignment.models.sampling import HopT
from kgfast.data import KnowledgeGraph
from kgfast.data.edges import add_inverse_triples, compute_hop_counts
from kgfast.data.insertion import infer_embeddings_by_hop
from kgfast.storage.saved_run import export_state_dict, import_state_dict

_ENTITY_COST_IN_EDGES = 4  # an entity's activations take as much memory as this many edges

# Returns an entry of the list of outputs so far. Entry 0 is the input embeddings, and each layer appends its outputs.
OutputGetter = Callable[[int], Tensor]
# Appends rows to one graph's per-entity table, for the entities that the graph has gained since training.
TableExtender = Callable[[Tensor, KnowledgeGraph], Tensor]


class PairEncoder(nn.Module, ABC, Generic[HopT]):
    """Embeds the entities of two graphs, in joint ids.

    Attributes:
        entities: The input embeddings, with a row for each entity.
        saved_key_map: Substrings of `state_dict` keys, and what replaces each in a saved run.
    """

    entities: nn.Parameter
    saved_key_map: Mapping[str, str] = {}

    @abstractmethod
    def build_hops(self, graphs: GraphPair, known_pairs: Tensor) -> list[HopT]:
        """Returns a hop for each layer, on this module's device."""

    @abstractmethod
    def apply_layer(self, layer: int, get_output: OutputGetter, hop: HopT) -> list[Tensor]:
        """Returns the layer's outputs for the hop's targets. An earlier output may have more rows than its sources."""

    @abstractmethod
    def concatenate_outputs(self, outputs: list[Tensor], rows: Tensor | None, dtype: torch.dtype) -> Tensor:
        """Combines these `rows` of the outputs, or all rows, into one vector for each entity."""

    def forward(self, hops: Sequence[HopT], rows: Tensor | None = None, dtype: torch.dtype | None = None) -> Tensor:
        """Returns the output of every entity, or of the entities `rows`."""
        outputs = self.apply_layers(self.entities, hops)
        return self.concatenate_outputs(outputs, rows, dtype or self.entities.dtype)

    def apply_layers(self, input_embeddings: Tensor, hops: Sequence[HopT]) -> list[Tensor]:
        """Returns `input_embeddings`, followed by the outputs of every layer."""
        outputs = [input_embeddings]
        for layer, hop in enumerate(hops):
            outputs += self.apply_layer(layer, outputs.__getitem__, hop)
        return outputs

    def compute_embeddings(self, hops: Sequence[HopT]) -> Tensor:
        """Returns the embeddings that the decoders compare, computed in evaluation mode."""
        was_training = self.training
        self.eval()
        # Each chunk copies its sources, which chunks share, so chunking pays only for a graph much larger than a chunk.
        is_large = max(hop.graph.num_edges for hop in hops) > 4 * _budgets.MAX_CHUNK_EDGES
        embeddings = self._forward_in_chunks(hops) if is_large else self(hops)
        self.train(was_training)
        return embeddings

    def _forward_in_chunks(self, hops: Sequence[HopT]) -> Tensor:
        """Computes `forward(hops)` one layer at a time, and each layer one chunk of targets at a time."""
        outputs: list[Tensor] = [self.entities]
        entity_ids = torch.arange(len(self.entities), device=self.entities.device)

        def apply_layer_to_chunk(layer: int, chunk: slice) -> list[Tensor]:
            source_ids, block = hops[layer].sample_block(entity_ids[chunk], None)
            # Only the outputs that the layer reads are gathered, and each only once.
            get_output = cache(lambda index: outputs[index].index_select(0, source_ids))
            return self.apply_layer(layer, get_output, block)

        def concatenate_chunk(chunk: slice) -> list[Tensor]:
            return [self.concatenate_outputs(outputs, entity_ids[chunk], self.entities.dtype)]

        for layer, hop in enumerate(hops):
            entity_costs = hop.graph.in_degree() + _ENTITY_COST_IN_EDGES
            outputs += compute_in_chunks(
                split_by_cost(entity_costs, _budgets.MAX_CHUNK_EDGES // 2), partial(apply_layer_to_chunk, layer)
            )
        row_chunks = split_by_cost(torch.ones_like(entity_ids), _budgets.MAX_CHUNK_ROWS)
        return compute_in_chunks(row_chunks, concatenate_chunk)[0]

    def export_weights(self) -> dict[str, Tensor]:
        """Moves the module to the CPU, and returns its weights under their keys in a saved run."""
        return export_state_dict(self.cpu(), self.saved_key_map)

    def load_weights(self, weights: dict[str, Tensor], graphs: GraphPair, num_trained_entities: list[int]) -> None:
        """Loads exported `weights` that cover only the first `num_trained_entities` of the left and the right graph."""
        state = import_state_dict(self, self.saved_key_map, weights)
        for name, extend_table in self.get_table_extenders().items():
            left_table, right_table = state[name].split(num_trained_entities)
            state[name] = torch.cat([extend_table(left_table, graphs.left), extend_table(right_table, graphs.right)])
        self.load_state_dict(state, assign=True)

    def get_table_extenders(self) -> dict[str, TableExtender]:
        """Returns an extender for each `state_dict` entry that has a row for each entity."""
        return {"entities": _append_neighbor_means}


def _append_neighbor_means(table: Tensor, graph: KnowledgeGraph) -> Tensor:
    """Gives each new entity the mean row of its neighbors that are fewer hops from the trained entities than it is."""
    num_trained = len(table)
    num_entities = len(graph.entities)
    hop_counts = pad(compute_hop_counts(graph.triples, num_trained, num_entities), (num_trained, 0))
    table = pad(table, (0, 0, 0, num_entities - num_trained))

    def average_neighbors(table: Tensor, _relation: Tensor, neighbor: Tensor, degree: Tensor) -> Tensor:
        return compute_segment_means(table, neighbor, degree)

    infer_embeddings_by_hop(
        table, add_inverse_triples(graph.triples, len(graph.relations)), hop_counts, average_neighbors
    )
    return table
