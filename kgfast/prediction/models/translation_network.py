"""The network and the scorer of the models that aggregate both endpoints and score them with TransE.

An entity's *point* is its aggregated neighbourhood, normalised to unit length. It depends on the query relation.
"""

from collections.abc import Iterator

import torch
from torch import Tensor, nn
from torch.nn.functional import normalize

from kgfast import _budgets
from kgfast._index_ops import compute_in_chunks, split_by_cost
from kgfast.data.edges import Edges, add_inverse_triples
from kgfast.graph import Graph, build_trusted_graph
from kgfast.nn import LAN, Aggregator, NeighborT
from kgfast.nn.aggregator import Encoder, Query
from kgfast.prediction.embedding_model import EmbeddingModel, EmbeddingNetwork, GraphView, merge_weighted_edges
from kgfast.prediction.model import Scorer, WeightedEdges
from kgfast.train.tables import Tables, compact_table

AggregatorLayer = Aggregator | LAN | NeighborT

# The cost of one L1 distance and of encoding one edge, in dot products.
_DISTANCE_COST = 6
_EDGE_COST = 12
_MAX_CACHED_ELEMENTS = 1 << 28  # edges times dim; above it, the candidates are prepared again for each relation


class TranslationNetwork(EmbeddingNetwork):
    """At inference, an entity is aggregated from up to `max_neighbors` edges.

    Its neighbours include entities that were not trained only with `uses_new_neighbors`.
    """

    explanation_edge_budget = 1 << 15  # below the default, because a transformer costs more per edge

    def __init__(
        self, num_relations: int, aggregator: AggregatorLayer, *, dim: int, max_neighbors: int, uses_new_neighbors: bool
    ) -> None:
        super().__init__()
        self.num_relations = num_relations
        self.table_widths = {"embedding": dim}
        self.dim = dim
        self.max_neighbors = max_neighbors
        self.uses_new_neighbors = uses_new_neighbors
        self.aggregator = aggregator
        self.translations = nn.Parameter(nn.init.xavier_normal_(torch.empty(num_relations, dim)))

    def create_tables(self, num_entities: int) -> dict[str, Tensor]:
        return {"embedding": nn.init.xavier_normal_(torch.empty(num_entities, self.dim))}

    def select_usable_edges(self, edges: Edges, row_count: int, view: GraphView) -> Edges:
        if not self.uses_new_neighbors:
            edges = edges.select_edges(edges.neighbor < view.num_trained_entities)
        if view.entity_names:  # neither the subsample nor the LSTM's input may depend on the order of insertion
            edges = edges.sort_by_name(view.entity_names, view.num_trained_entities)
        return edges.subsample_edges(row_count, self.max_neighbors)

    def invert_relations(self, relation: Tensor) -> Tensor:
        return (relation + self.num_relations) % (2 * self.num_relations)

    def compute_translations(self, relation: Tensor) -> Tensor:
        """Returns the unit vector from a query entity's point to its target's, for each directed relation id."""
        translation = normalize(self.translations.index_select(0, relation % self.num_relations))
        return torch.where(relation[:, None] < self.num_relations, translation, -translation)

    def build_graph(self, source_count: int, edges: Edges, row_count: int) -> Graph:
        return build_trusted_graph(
            edges.neighbor, edges.row, (source_count, row_count), edges.relation, 2 * self.num_relations
        )

    def gather_neighborhoods(self, tables: Tables, edges: Edges, row_count: int) -> tuple[Tensor, Graph]:
        """Returns an aggregator's inputs: the neighbours' embeddings, and the bipartite graph from them to the rows."""
        embeddings, source = compact_table(tables["embedding"], edges.neighbor)
        return embeddings, self.build_graph(len(embeddings), edges._replace(neighbor=source), row_count)

    def compute_points(self, tables: Tables, edges: Edges, row_count: int, query_relation: Query) -> Tensor:
        encode = self.aggregator.prepare(*self.gather_neighborhoods(tables, edges, row_count))
        return normalize(encode(query_relation))

    def encode_entities(self, tables: Tables, entities: Tensor, edges: Edges) -> Tensor:
        return self.compute_points(tables, edges, len(entities), None)

    def build_scorer(self, view: GraphView) -> "TranslationScorer":
        return TranslationScorer(self, view)

    def explain_edges(
        self, model: EmbeddingModel, entity: Tensor, relation: Tensor, targets: Tensor
    ) -> list[WeightedEdges]:
        """Attributes each score to the edges of both endpoints, because both are aggregated."""
        scorer = TranslationScorer(self, model.view)

        def explain_endpoint(endpoint: Tensor, query_relation: Tensor, opposite_endpoints: Tensor) -> WeightedEdges:
            """Returns the edges of `endpoint`, and their attributions `[edges, len(opposite_endpoints)]`."""
            inverse_relation = self.invert_relations(query_relation).expand_as(opposite_endpoints)
            opposite_points = scorer.compute_points(opposite_endpoints, inverse_relation)
            ideal_points = opposite_points - self.compute_translations(query_relation)

            def score_candidates(tables: Tables, query_entity: Tensor, edges: Edges, _: Tensor) -> Tensor:
                points = self.compute_points(tables, edges, len(query_entity), int(query_relation))
                return -torch.cdist(points, ideal_points, p=1)

            return model.compute_leave_one_out_drops(
                endpoint, scorer.select_edges(endpoint), opposite_endpoints, score_candidates
            )

        entity_edges, entity_attributions = explain_endpoint(entity, relation, targets)
        explanations = []
        for target, attributions in zip(targets[:, None], entity_attributions.T, strict=True):
            target_edges, target_attributions = explain_endpoint(target, self.invert_relations(relation), entity)
            explanations.append(
                merge_weighted_edges((entity_edges, attributions), (target_edges, target_attributions[:, 0]))
            )
        return explanations


class TranslationScorer(Scorer):
    """Ranking needs every candidate's point for each query relation.

    The relation-independent part of the aggregation (`prepare`) is cached, and so are the last relation's points.
    """

    def __init__(self, network: TranslationNetwork, view: GraphView) -> None:
        self.adjacency = view.adjacency
        self._network = network
        self._view = view
        self._encoders: dict[int, Encoder] = {}  # by the start of a chunk of candidates
        self._cached_points: tuple[int, Tensor] | None = None  # a relation, and the candidates' points for it

    def __reduce__(self) -> tuple[type, tuple[TranslationNetwork, GraphView]]:
        """Leaves out the cached encoders, which are closures and cannot be pickled."""
        return type(self), (self._network, self._view)

    def compute_scores(self, entity: Tensor, relation: Tensor) -> Tensor:
        translated_points = self.compute_points(entity, relation) + self._network.compute_translations(relation)
        # Candidates are aggregated for the inverse relation, once for each run of queries that share it.
        inverse_relations, run_lengths = self._network.invert_relations(relation).unique_consecutive(return_counts=True)
        runs = zip(translated_points.split(run_lengths.tolist()), inverse_relations.tolist(), strict=True)
        return torch.cat([self._compute_distances(points, inverse) for points, inverse in runs]).neg_()

    def _compute_distances(self, points: Tensor, candidate_relation: int) -> Tensor:
        """Returns the L1 distances `[len(points), entities]` to the entities' points for `candidate_relation`."""
        candidate_points = self._encode_candidates(candidate_relation)
        max_distance = 3 * candidate_points.shape[1] ** 0.5  # bounds the L1 norm of a sum of three unit vectors
        # A candidate without a usable neighbour is at the origin, which is close to every point. It is ranked last.
        distances = torch.cdist(points, candidate_points, p=1)
        distances.masked_fill_(candidate_points.norm(dim=1) == 0, max_distance)
        if self._view.candidates is None:
            return distances
        all_distances = distances.new_full((len(points), len(self._view.cutoff)), max_distance)
        return all_distances.index_copy_(1, self._view.candidates, distances)

    def score_triples(self, triples: Tensor) -> Tensor:
        entity, relation, _ = add_inverse_triples(triples, self._network.num_relations).T
        head_points, tail_points = self.compute_points(entity, relation).tensor_split(2)
        return -(head_points + self._network.compute_translations(triples[:, 1]) - tail_points).abs().sum(1)

    def estimate_cost(self, triples: Tensor, is_ranked: bool) -> Tensor:
        """Classification reads only the endpoints, which counts as free."""
        cost = _DISTANCE_COST * super().estimate_cost(triples, is_ranked)
        # The first triple of each relation pays for encoding the full graph, for the relation and for its inverse.
        relations, inverse_index = triples[:, 1].unique(return_inverse=True)
        first_rows = relations.scatter_reduce(0, inverse_index, torch.arange(len(triples)), "amin", include_self=False)
        cost[first_rows] += _EDGE_COST * 2 * len(self.adjacency)
        return cost * is_ranked

    def compute_points(self, entity: Tensor, relation: Tensor) -> Tensor:
        """Returns `[len(entity), dim]`: the point of each entity for the corresponding directed relation."""

        def encode_chunk(chunk: slice) -> list[Tensor]:
            encode = self._prepare_encoder(entity[chunk])
            return [normalize(encode(relation[chunk]))]

        return compute_in_chunks(self._split_chunks(entity), encode_chunk)[0]

    def select_edges(self, entity: Tensor) -> Edges:
        """Returns the edges that each of `entity` is aggregated from."""
        edges = self._view.select_visible_edges(entity, self.adjacency.get_incident_edges(entity))
        return self._network.select_usable_edges(edges, len(entity), self._view)

    def _split_chunks(self, entity: Tensor) -> Iterator[slice]:
        return split_by_cost(self.adjacency.degree[entity] + 1, _budgets.MAX_CHUNK_EDGES // 2)

    def _prepare_encoder(self, entity: Tensor) -> Encoder:
        neighborhoods = self._network.gather_neighborhoods(self._view.tables, self.select_edges(entity), len(entity))
        return self._network.aggregator.prepare(*neighborhoods)

    def _encode_candidates(self, relation: int) -> Tensor:
        """Returns the points for `relation` of the view's candidates, which by default are all entities."""
        cached = self._cached_points  # read once, as another thread may replace it
        if cached is not None and cached[0] == relation:
            return cached[1]
        view = self._view
        candidates = torch.arange(len(view.cutoff)).to(view.cutoff) if view.candidates is None else view.candidates
        edge_count = int(view.adjacency.degree[candidates].clamp(max=self._network.max_neighbors).sum())
        should_cache_encoders = edge_count * self._network.dim <= _MAX_CACHED_ELEMENTS

        def encode_chunk(chunk: slice) -> list[Tensor]:
            encode = self._encoders.get(chunk.start) or self._prepare_encoder(candidates[chunk])
            if should_cache_encoders:
                self._encoders[chunk.start] = encode
            return [normalize(encode(relation))]

        points = compute_in_chunks(self._split_chunks(candidates), encode_chunk)[0]
        self._cached_points = (relation, points)
        return points
