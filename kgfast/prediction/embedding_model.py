"""Models that train an embedding table with a row for each entity, and encode an entity from its neighbors' rows.

The network holds no row itself, so rows can be appended: an added entity's row is estimated from its neighbors'.
An entity's vector is the encoder's output, which `Predictor.embed` returns.
"""

import dataclasses
from abc import ABC, abstractmethod
from collections.abc import Callable, Mapping, Sequence
from functools import cached_property, partial
from typing import NamedTuple

import torch
from torch import Tensor, nn
from torch.nn.functional import pad

from kgfast import _budgets
from kgfast._index_ops import compute_in_chunks, join_sorted_keys, split_by_cost
from kgfast.data import KnowledgeGraph
from kgfast.data.edges import Adjacency, Edges, build_incident_adjacency
from kgfast.data.insertion import infer_embeddings_by_hop
from kgfast.data.removal import RemovalResult
from kgfast.prediction.inductive_embeddings import EmbeddingRegression, TrainingEdges
from kgfast.prediction.invalidation import find_stale_entities, find_unread_edges
from kgfast.prediction.model import Model, Scorer, WeightedEdges
from kgfast.storage.copy_on_write import copy_with_rows
from kgfast.storage.saved_run import (
    SavedRun,
    add_key_prefix,
    export_state_dict,
    import_state_dict,
    move_to_device,
    select_by_prefix,
)
from kgfast.train.shared_memory import compute_on_leader, gather_table
from kgfast.train.tables import Tables
from kgfast.train.workers import Workers

UNREACHABLE_HOPS = 2**62  # the hops of an entity with no path to a trained one
_ENCODING_COST_PER_ENTITY = 32  # an entity's own layers take as much memory as this many edges
_MIN_TRIED_EDGES = 32  # an explanation leaves out at least this many edges of a hub, one at a time

# Maps (tables, one entity repeated B times, the edges of each repeat, C candidates) to `[B, C]` scores.
_ScoreFunction = Callable[[Tables, Tensor, Edges, Tensor], Tensor]


class GraphView(NamedTuple):
    """The graph and tables that a network scores on."""

    tables: Tables
    adjacency: Adjacency
    cutoff: Tensor  # [N]: each entity is encoded from its edges in this many of the first triples
    num_trained_entities: int  # These come first. The other table rows are estimates.
    penalties: Tensor  # from `EmbeddingNetwork.compute_penalties`
    entity_names: Sequence[str] = ()  # to order edges independently of the order in which triples arrived
    candidates: Tensor | None = None  # during validation, the only candidates that need a score

    def select_visible_edges(self, entities: Tensor, edges: Edges) -> Edges:
        """Returns those of the `edges` of `entities` that are below their entity's cutoff."""
        return edges.select_edges(edges.triple < self.cutoff[entities][edges.row])


class EmbeddingNetwork(nn.Module, ABC):
    """An encoder and decoder. It encodes an entity from its own edges only, so from one hop."""

    num_relations: int  # without inverses
    table_widths: dict[str, int]
    # Substrings of state dict keys, and their replacements in a saved run.
    saved_key_replacements: Mapping[str, str] = {}
    # Leaving out each of n edges in turn encodes n * n edges, so an explanation tries only some edges of a hub.
    explanation_edge_budget = 1 << 18

    @abstractmethod
    def create_tables(self, num_entities: int, /) -> dict[str, Tensor]:
        """Returns initialized tables `[num_entities, width]`, with the keys and widths of `table_widths`."""

    @abstractmethod
    def encode_entities(self, tables: Tables, entities: Tensor, edges: Edges) -> Tensor:
        """Encodes `entities` from their `edges`, independently of any query."""

    @abstractmethod
    def build_scorer(self, view: GraphView) -> Scorer: ...

    @abstractmethod
    def explain_edges(
        self, model: "EmbeddingModel", entity: Tensor, relation: Tensor, targets: Tensor, /
    ) -> list[WeightedEdges]:
        """Returns, for each of `targets`, edges and how much its score drops without each."""

    def split_table(self, table: Tensor) -> Tables:
        """Returns a view of each table in `table`, which is their concatenation along the columns."""
        return dict(zip(self.table_widths, table.split([*self.table_widths.values()], 1), strict=True))

    def select_usable_edges(self, edges: Edges, num_rows: int, view: GraphView, /) -> Edges:
        """Returns those of the `edges` of `num_rows` entities that the encoder reads at inference."""
        return edges

    def compute_penalties(self, adjacency: Adjacency) -> Tensor:
        """Returns `[2 * relations]`: the score that a candidate loses if it is already a target of the relation."""
        return torch.zeros(2 * self.num_relations, device=adjacency.degree.device)

    def load_reindexed_weights(
        self, weights: dict[str, Tensor], old_ids: Tensor, old_num_relations: int, /
    ) -> dict[str, Tensor]:
        """For a warm start: loads those of an earlier network's `weights` that need special reindexing.

        `old_ids` `[2 * relations]` has the earlier id of each relation and inverse, or -1. Returns the other weights.
        """
        return weights

    def fit_regression(self, table: Tensor, adjacency: Adjacency) -> EmbeddingRegression:
        return EmbeddingRegression.fit(table, adjacency)


@dataclasses.dataclass(frozen=True, eq=False, kw_only=True)
class EmbeddingModel(Model):
    network: EmbeddingNetwork
    regression: EmbeddingRegression
    table: Tensor  # [N, width]: the network's tables, concatenated along the columns
    hops: Tensor  # [N]: the distance to a trained entity. An added one's row is estimated from closer neighbors.
    cutoff: Tensor  # as in `GraphView`
    num_training_triples: int  # the triples that training saw come first
    penalties: Tensor
    vectors: Tensor

    @classmethod
    def from_trained_table(
        cls, network: EmbeddingNetwork, table: Tensor, graph: KnowledgeGraph, workers: Workers
    ) -> "EmbeddingModel":
        """Fits the regression for new entities, and encodes every entity. All workers must call this."""
        num_entities = len(table)
        device = table.device
        entity_ids = torch.arange(num_entities, device=device)
        adjacency = compute_on_leader(
            workers, lambda: Adjacency(graph.triples.to(device), num_entities, network.num_relations)
        )
        regression = compute_on_leader(workers, lambda: network.fit_regression(table, adjacency))
        penalties = network.compute_penalties(adjacency)
        cutoff = torch.full_like(entity_ids, len(graph.triples))
        view = GraphView(network.split_table(table), adjacency, cutoff, num_entities, penalties)
        vectors = gather_table(workers, _encode_entities(network, workers.get_shard(entity_ids), view), num_entities)
        return cls(
            graph=graph,
            num_trained_entities=num_entities,
            device=device,
            network=network,
            regression=regression,
            table=table,
            hops=torch.zeros_like(entity_ids),
            cutoff=cutoff,
            num_training_triples=len(graph.triples),
            penalties=penalties,
            vectors=vectors.to(device),
        )

    def export_tensors(self) -> dict[str, Tensor]:
        return add_key_prefix("network", export_state_dict(self.network, self.network.saved_key_replacements)) | {
            "stand_ins.typical": self.regression.relation_means,
            "stand_ins.weight": self.regression.weight,
            "stand_ins.longest": self.regression.max_norm,
            "table": self.table,
            "ring": self.hops,
            "read": self.cutoff,
            "vectors": self.vectors,
            "penalties": self.penalties,
        }

    @classmethod
    def from_saved_run(
        cls, network: EmbeddingNetwork, graph: KnowledgeGraph, run: SavedRun, device: torch.device
    ) -> "EmbeddingModel":
        """The inverse of `tensors`. It loads the saved weights into `network`."""
        tensors = {key: move_to_device(tensor, device) for key, tensor in run.tensors.items() if key != "triples"}
        network.load_state_dict(
            import_state_dict(network, network.saved_key_replacements, select_by_prefix("network", tensors)),
            assign=True,
        )
        return cls(
            graph=graph,
            num_trained_entities=int((tensors["ring"] == 0).sum()),
            device=device,
            network=network.eval().requires_grad_(False),
            regression=EmbeddingRegression(
                tensors["stand_ins.typical"], tensors["stand_ins.weight"], tensors["stand_ins.longest"]
            ),
            table=tensors["table"],
            hops=tensors["ring"],
            cutoff=tensors["read"],
            num_training_triples=int(run.tensors["learned"]),
            penalties=tensors["penalties"],
            vectors=tensors["vectors"],
        )

    @cached_property
    def view(self) -> GraphView:
        tables = self.network.split_table(self.table)
        return GraphView(
            tables, self.adjacency, self.cutoff, self.num_trained_entities, self.penalties, self.graph.entities.names
        )

    @cached_property
    def is_reachable(self) -> Tensor:
        """`[N]`: whether each entity has a path to a trained one. The rows of the others are zero."""
        return self.hops < UNREACHABLE_HOPS

    @cached_property
    def _scorer(self) -> Scorer:
        return self.network.build_scorer(self.view)

    def compute_scores(self, entity: Tensor, relation: Tensor) -> Tensor:
        return self._scorer.compute_scores(entity, relation)

    def score_triples(self, triples: Tensor) -> Tensor:
        return self._scorer.score_triples(triples)

    def estimate_cost(self, triples: Tensor, is_ranked: bool) -> Tensor:
        return self._scorer.estimate_cost(triples, is_ranked)

    def has_neighbors(self, entities: Tensor) -> Tensor:
        distinct_entities, inverse_index = entities.unique(return_inverse=True)
        edges = self.view.select_visible_edges(distinct_entities, self.adjacency.get_incident_edges(distinct_entities))
        edges = self.network.select_usable_edges(edges, len(distinct_entities), self.view)
        has_edges = torch.zeros_like(distinct_entities, dtype=torch.bool).index_fill_(0, edges.row, True)
        return has_edges[inverse_index]

    def mask_triples(self, is_hidden: Tensor) -> "EmbeddingModel":
        is_kept = ~is_hidden
        model = dataclasses.replace(
            self,
            graph=dataclasses.replace(self.graph, triples=self.graph.triples[is_kept]),
            cutoff=_remap_cutoffs(self.cutoff, is_kept),
            num_training_triples=int(is_kept[: self.num_training_triples].sum()),
        )
        return dataclasses.replace(model, penalties=self.network.compute_penalties(model.adjacency))

    def remove_triples(self, removal: RemovalResult) -> "EmbeddingModel":
        """Reduces the model to its remaining trained entities, and then extends it to `removal.graph`.

        So all added entities are estimated again, as are the vectors of trained ones that had read a removed triple.
        """
        is_triple_kept = removal.is_triple_kept
        kept_ids = (
            removal.is_entity_kept[: self.num_trained_entities].nonzero()[:, 0].to(self.device)
        )  # [K], as old ids

        # An endpoint of a removed triple had read it if the triple's id is below the endpoint's cutoff.
        removed_triple_ids = (~is_triple_kept).nonzero().to(self.device)  # [R, 1]
        endpoints = self.graph.triples[~is_triple_kept, ::2].to(self.device)  # [R, 2]
        is_stale = torch.isin(kept_ids, endpoints[removed_triple_ids < self.cutoff[endpoints]])  # [K]

        # A cutoff of 0 makes `add_triples` encode the entity again. If it has no edge left, its vector stays zero.
        cutoff = _remap_cutoffs(self.cutoff[kept_ids], is_triple_kept).masked_fill_(is_stale, 0)
        vectors = self.vectors[kept_ids].masked_fill_(is_stale[:, None], 0)
        table = self.table[kept_ids]

        num_training_triples = int(is_triple_kept[: self.num_training_triples].sum())
        regression = self.regression
        if len(kept_ids) < self.num_trained_entities:  # its statistics would reveal the deleted rows
            training_triples = removal.graph.triples[:num_training_triples]
            training_triples = training_triples[(training_triples[:, ::2] < len(kept_ids)).all(1)]
            adjacency = Adjacency(training_triples.to(self.device), len(kept_ids), self.network.num_relations)
            regression = regression.recompute_statistics(table, adjacency)

        trained_part = dataclasses.replace(
            self,
            graph=dataclasses.replace(removal.graph, triples=removal.graph.triples[:0]),  # every triple counts as new
            num_trained_entities=len(kept_ids),
            regression=regression,
            table=table,
            hops=self.hops[kept_ids],
            cutoff=cutoff,
            num_training_triples=num_training_triples,
            vectors=vectors,
        )
        return trained_part.add_triples(removal.graph, False)

    def add_triples(self, graph: KnowledgeGraph, refresh: bool) -> "EmbeddingModel":
        """Returns the model on `graph`, whose first entities and triples are those of this model's graph.

        Added entities get the same rows and vectors as if all their triples had arrived at once, but only those that
        the new triples affect are computed. With `refresh`, all are, and trained entities read their new edges too.
        """
        triples = graph.triples.to(self.device)
        num_entities = len(graph.entities)
        num_relations = self.network.num_relations

        # Entities from `num_kept` on start as unreachable, and as having read no triple.
        num_kept = self.num_trained_entities if refresh else len(self.table)
        hops = pad(self.hops[:num_kept], (0, num_entities - num_kept), value=UNREACHABLE_HOPS)
        cutoff = pad(self.cutoff[:num_kept], (0, num_entities - num_kept))

        # The search starts at the first new triple, or at the lowest cutoff of an added entity if that is earlier.
        first_triple = 0
        if not refresh:
            first_triple = int(
                pad(cutoff[self.num_trained_entities : num_kept], (0, 1), value=len(self.graph.triples)).min()
            )
        entity, neighbor = find_unread_edges(triples, first_triple, cutoff, self.num_trained_entities, refresh)

        # Follow those edges through the added entities. This updates `hops`.
        added_triples = triples[triples[:, 0] >= self.num_trained_entities]
        added_triples = added_triples[added_triples[:, 2] >= self.num_trained_entities]
        stale = find_stale_entities(hops, entity, neighbor, Adjacency(added_triples, num_entities, num_relations))

        # Only the triples of stale entities are indexed, and only stale rows of a memory-mapped tensor are copied.
        adjacency = build_incident_adjacency(stale.vectors, [triples], num_entities, num_relations)
        table = copy_with_rows(self.table, num_entities, stale.rows)
        vectors = copy_with_rows(self.vectors, num_entities, stale.vectors)
        self._estimate_rows(table, stale.rows, adjacency, hops, triples[: self.num_training_triples])

        cutoff[stale.vectors] = len(triples)
        if len(stale.vectors):
            tables = self.network.split_table(table)
            view = GraphView(tables, adjacency, cutoff, self.num_trained_entities, self.penalties, graph.entities.names)
            is_reachable = hops[stale.vectors, None] < UNREACHABLE_HOPS
            vectors[stale.vectors] = _encode_entities(self.network, stale.vectors, view).where(is_reachable, 0)
        return dataclasses.replace(self, graph=graph, table=table, hops=hops, cutoff=cutoff, vectors=vectors)

    def _estimate_rows(
        self, table: Tensor, entities: Tensor, adjacency: Adjacency, hops: Tensor, training_triples: Tensor
    ) -> None:
        """Writes the regression's estimate to `table[entities]`, in order of `hops`. `adjacency` has their edges."""
        edges = adjacency.get_incident_edges(entities)
        # The regression finds an entity's siblings in the training triples of its neighbors.
        sibling_adjacency = build_incident_adjacency(
            edges.neighbor, [training_triples], len(table), self.network.num_relations
        )
        training_edges = TrainingEdges(sibling_adjacency, len(sibling_adjacency.triples))
        edge_triples = torch.stack([entities[edges.row], edges.relation, edges.neighbor], 1)
        infer_embeddings_by_hop(table, edge_triples, hops, partial(self.regression.estimate_rows, training_edges))

    def explain_edges(self, entity: int, relation: int, targets: list[int]) -> list[WeightedEdges]:
        as_tensor = self.hops.new_tensor
        return self.network.explain_edges(self, as_tensor([entity]), as_tensor([relation]), as_tensor(targets))

    def compute_leave_one_out_drops(
        self, entity: Tensor, edges: Edges, candidates: Tensor, compute_scores: _ScoreFunction
    ) -> WeightedEdges:
        """Leaves out each of one entity's edges in turn, and measures how much each candidate's score drops.

        Args:
            entity: `[1]`.
            edges: Its edges. If there are too many, only those with the largest first-order effect are tried.
            candidates: `[C]` entity ids.
            compute_scores: Scores the candidates for copies of `entity` that have different edges.

        Returns:
            The K edges that were tried, and the `[K, C]` drops.
        """
        degree = len(edges.row)
        if degree == 0:
            return edges, self.table.new_zeros(0, len(candidates))

        # Use a small table of only the entities involved, so that the cost does not grow with the graph.
        global_ids, local_ids = torch.cat([entity, candidates, edges.neighbor]).unique(return_inverse=True)
        local_entity, local_candidates, local_neighbor = local_ids.split([1, len(candidates), degree])
        local_table = self.table[global_ids]

        def score_without_triples(triple_ids: Tensor, table: Tensor) -> Tensor:
            """Returns `[B, C]` scores. Copy b of the entity has all edges except those of `triple_ids[b]`."""
            copy_index, edge_index = (edges.triple != triple_ids[:, None]).nonzero().T
            kept_edges = Edges(
                copy_index, edges.relation[edge_index], local_neighbor[edge_index], edges.triple[edge_index]
            )
            return compute_scores(
                self.network.split_table(table), local_entity.expand_as(triple_ids), kept_edges, local_candidates
            )

        no_triple = entity.new_tensor([-1])
        edge_budget = self.network.explanation_edge_budget
        max_tried = max(_MIN_TRIED_EDGES, edge_budget // degree)
        is_tried = torch.ones_like(local_neighbor, dtype=torch.bool)
        if max_tried < degree:
            # Try the edges to candidates, and those whose neighbor's row has the largest gradient times input.
            with torch.inference_mode(False), torch.enable_grad():
                leaf_table = local_table.clone().requires_grad_()
                (gradient,) = torch.autograd.grad(score_without_triples(no_triple, leaf_table).sum(), leaf_table)
            saliency = (gradient * local_table).sum(1).abs()
            is_tried = torch.isin(local_neighbor, local_candidates)
            is_tried[saliency[local_neighbor].topk(max_tried).indices] = True
        # A self-loop is two edges of one triple, so its inverse edge is skipped.
        is_tried &= (edges.neighbor != entity) | (edges.relation < self.network.num_relations)

        tried_triples = edges.triple[is_tried]
        cost_per_copy = torch.full_like(tried_triples, degree + len(global_ids))
        scores_without = [local_table.new_zeros(0, len(candidates))]
        for chunk in split_by_cost(cost_per_copy, edge_budget):
            scores_without.append(score_without_triples(tried_triples[chunk], local_table))
        return edges.select_edges(is_tried), score_without_triples(no_triple, local_table) - torch.cat(scores_without)


def merge_weighted_edges(first: WeightedEdges, second: WeightedEdges) -> WeightedEdges:
    """Returns the union of two lists of weighted edges. A triple that is in both gets the sum of its weights."""
    first_edges, first_weights = first
    second_edges, second_weights = second

    # Match the lists by triple id.
    sorted_triples, order = first_edges.triple.sort()
    second_index, sorted_index = join_sorted_keys(sorted_triples, second_edges.triple)
    first_weights = first_weights.index_add(0, order[sorted_index], second_weights[second_index])

    # Append the edges that only the second list has.
    is_new = torch.ones_like(second_edges.triple, dtype=torch.bool).index_fill_(0, second_index, False)
    edges = Edges(*map(torch.cat, zip(first_edges, second_edges.select_edges(is_new), strict=True)))
    return edges, torch.cat([first_weights, second_weights[is_new]])


def _remap_cutoffs(cutoff: Tensor, is_triple_kept: Tensor) -> Tensor:
    """Returns, for each cutoff, the number of kept triples before it: its value once the others are deleted."""
    kept_before = pad(is_triple_kept.cumsum(0), (1, 0))  # [T + 1]
    return kept_before.to(cutoff.device)[cutoff]


def _encode_entities(network: EmbeddingNetwork, entities: Tensor, view: GraphView) -> Tensor:
    """Returns the vectors of `entities`, ignoring their cutoffs. It works in chunks of bounded memory."""
    adjacency = view.adjacency

    def encode_chunk(chunk: slice) -> list[Tensor]:
        chunk_entities = entities[chunk]
        edges = network.select_usable_edges(adjacency.get_incident_edges(chunk_entities), len(chunk_entities), view)
        return [network.encode_entities(view.tables, chunk_entities, edges)]

    chunks = split_by_cost(adjacency.degree[entities] + _ENCODING_COST_PER_ENTITY, _budgets.MAX_CHUNK_EDGES)
    return compute_in_chunks(chunks, encode_chunk)[0]
