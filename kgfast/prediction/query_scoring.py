"""Networks that score a candidate by the dot product of a query embedding and the candidate's key."""

from abc import abstractmethod
from collections.abc import Callable
from typing import Annotated, NamedTuple

import torch
from torch import Tensor

from kgfast.data.edges import Adjacency, Edges
from kgfast.prediction.embedding_model import EmbeddingModel, EmbeddingNetwork, GraphView, merge_weighted_edges
from kgfast.prediction.inductive_embeddings import EmbeddingRegression, TrainingEdges
from kgfast.prediction.model import Scorer, WeightedEdges
from kgfast.train.recipes import make_choice_validator
from kgfast.train.tables import Tables

# A softmax loss above this has diverged: a uniform prediction has the loss log(num_entities).
MAX_SOFTMAX_LOSS = 1000.0
_NUM_KEY_BLOCKS = 512


def _multiply_complex(entity: Tensor, relation: Tensor) -> Tensor:
    """Multiplies rows of complex numbers, each stored as its real parts followed by its imaginary parts."""
    entity_real, entity_imaginary = entity.chunk(2, 1)
    relation_real, relation_imaginary = relation.chunk(2, 1)
    real = entity_real * relation_real - entity_imaginary * relation_imaginary
    imaginary = entity_real * relation_imaginary + entity_imaginary * relation_real
    return torch.cat([real, imaginary], 1)


# A decoder combines an entity vector and a relation vector into a query embedding.
# TransE's -|h + r - t|^2 gives the same ranking as (h + r) . t - |t|^2 / 2, and the bias of t can learn the last term.
DECODERS: dict[str, Callable[[Tensor, Tensor], Tensor]] = {
    "transe": torch.add,
    "distmult": torch.mul,
    "complex": _multiply_complex,
}
DecoderName = Annotated[str, make_choice_validator(*DECODERS)]


class QueryBatch(NamedTuple):
    entity: Tensor
    relation: Tensor  # directed


class QueryNetwork(EmbeddingNetwork):
    """`score = query_embedding . key + bias`. The embedding tables include "bias", of width 1."""

    # Added to the bias of an entity that was not trained. Its embedding is a regression's expected value, whose score
    # underestimates the probability of ranking first.
    new_entity_bias = 0.5

    @abstractmethod
    def encode_queries(self, tables: Tables, queries: QueryBatch, edges: Edges) -> Tensor:
        """Returns the query embeddings `[queries, width]`. `edges.row` indexes `queries`."""

    @abstractmethod
    def get_keys(self, tables: Tables) -> Tensor:
        """Returns the candidates' keys `[entities, width]`."""

    def score_queries(self, tables: Tables, queries: QueryBatch, edges: Edges, visible_edges: Edges) -> Tensor:
        """Returns the scores `[queries, entities]`.

        `edges` are all edges of the query entities. The encoder reads only their subset `visible_edges`.
        """
        query_embeddings = self.encode_queries(tables, queries, visible_edges)
        keys = self.get_keys(tables)
        bias = tables["bias"].T
        if len(query_embeddings) > 1 or not keys.is_cpu or len(keys) < _NUM_KEY_BLOCKS**2:
            return torch.addmm(bias, query_embeddings, keys.T)
        # On a CPU, a matrix-vector product uses one thread, but a batch of products over blocks of keys uses all.
        blocked_keys, remaining_keys = keys.tensor_split([len(keys) - len(keys) % _NUM_KEY_BLOCKS])
        key_blocks = blocked_keys.unflatten(0, (_NUM_KEY_BLOCKS, -1))
        products = torch.bmm(key_blocks, query_embeddings.T.expand(_NUM_KEY_BLOCKS, -1, 1))
        return torch.cat([products.view(1, -1), query_embeddings @ remaining_keys.T], 1).add_(bias)

    def build_scorer(self, view: GraphView) -> Scorer:
        return QueryScorer(self, view)

    def fit_regression(self, table: Tensor, adjacency: Adjacency) -> EmbeddingRegression:
        regression = super().fit_regression(table, adjacency)
        self.split_table(regression.intercept)["bias"][0] += self.new_entity_bias
        return regression

    def explain_edges(
        self, model: EmbeddingModel, entity: Tensor, relation: Tensor, targets: Tensor
    ) -> list[WeightedEdges]:
        """Attributes each score to the edges of `entity`, and to those that an untrained target is embedded from."""

        def score_candidates(tables: Tables, query_entity: Tensor, edges: Edges, candidates: Tensor) -> Tensor:
            queries = QueryBatch(query_entity, relation.expand_as(query_entity))
            visible_edges = edges.select_edges(edges.triple < model.cutoff[entity])
            return self.score_queries(tables, queries, edges, visible_edges)[:, candidates]

        all_edges = model.adjacency.get_incident_edges(entity)
        edges, attributions = model.compute_leave_one_out_drops(entity, all_edges, targets, score_candidates)
        visible_edges = model.view.select_visible_edges(entity, all_edges)
        query_embedding = self.encode_queries(model.view.tables, QueryBatch(entity, relation), visible_edges)[0]

        explanations = []
        for target, target_attributions in zip(targets[:, None], attributions.T, strict=True):
            explanation = (edges, target_attributions)
            if target >= model.num_trained_entities:
                explanation = merge_weighted_edges(
                    explanation, self._explain_inferred_key(model, target, query_embedding)
                )
            explanations.append(explanation)
        return explanations

    def _explain_inferred_key(self, model: EmbeddingModel, target: Tensor, query_embedding: Tensor) -> WeightedEdges:
        """Returns the attributions of the edges from which the key of the untrained entity `target` is inferred."""
        edges = model.view.select_visible_edges(target, model.adjacency.get_incident_edges(target))
        edges = edges.select_edges(model.hops[edges.neighbor] < model.hops[target])
        leave_one_out_rows = model.regression.estimate_leave_one_out(
            TrainingEdges(model.adjacency, model.num_training_triples), model.table, edges.relation, edges.neighbor
        )
        # The score is linear in the target's row, so the change of the row gives the change of the score.
        differences = self.split_table(model.table[target] - leave_one_out_rows)
        return edges, self.get_keys(differences) @ query_embedding + differences["bias"][:, 0]


class QueryScorer(Scorer):
    """Encodes only the query entities. Candidates are scored from their rows of the tables."""

    def __init__(self, network: QueryNetwork, view: GraphView) -> None:
        self.network = network
        self.adjacency = view.adjacency
        self.view = view._replace(tables={**view.tables, "bias": view.tables["bias"].contiguous()})

    def compute_scores(self, entity: Tensor, relation: Tensor) -> Tensor:
        edges = self.adjacency.get_incident_edges(entity)
        visible_edges = self.view.select_visible_edges(entity, edges)
        return self.network.score_queries(self.view.tables, QueryBatch(entity, relation), edges, visible_edges)
