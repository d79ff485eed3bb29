"""The default model, an ensemble: `score = (1 - path_share) * DAN's score + path_share * the path model's score`.

DAN memorises individual entities and the path model applies rules, so their errors differ. DAN is trained exactly as
in the model `dan`. Then the pretrained path model is fine-tuned, and `path_share` is chosen on the validation
triples; it may be 0 or 1. The path model alone scores a query that DAN cannot, such as one with a new relation.
"""

import dataclasses
from collections.abc import Iterable
from functools import cached_property

import torch
from torch import Tensor

from kgfast.data import KnowledgeGraph, Vocabulary
from kgfast.data.edges import Adjacency, Edges
from kgfast.data.removal import RemovalResult
from kgfast.prediction.embedding_model import EmbeddingModel, merge_weighted_edges
from kgfast.prediction.model import (
    FULL_MEMORY_FRACTION,
    InitialWeights,
    MemoryFraction,
    Model,
    PredictionTask,
    Scorer,
    Validation,
    WeightedEdges,
)
from kgfast.prediction.models.dan import DANRecipe, DANSettings
from kgfast.prediction.models.paths import PathEdgeCount, PathModel, PathRecipe, PathTask
from kgfast.rules.name_order import NameOrderedGraph
from kgfast.storage.saved_run import SavedRun, add_key_prefix, select_by_prefix
from kgfast.train.loop import train_task
from kgfast.train.task import EpochMetrics
from kgfast.train.workers import SINGLE_WORKER, Workers

_PATH_WEIGHTS = (0.5, 0.6, 0.4, 0.7, 0.3, 0.8, 0.2, 0.9, 0.1, 1.0, 0.0)  # for `path_share`; the first wins a tie
_UNVALIDATED_PATH_WEIGHT = 0.9  # a graph without validation triples is too small to train DAN well
# Fine-tuning must take less time than training DAN. A path query costs about half as much as this many DAN queries.
_DAN_QUERIES_PER_TUNING_QUERY = 64
_MIN_TUNING_QUERIES = 1024
_MAX_TUNING_QUERIES = 100_000
_MAX_TUNING_SCORES = 1 << 32  # queries times entities
_TUNING_EPISODES = 4


@dataclasses.dataclass(frozen=True, kw_only=True)
class AutoRecipe(DANSettings):
    """The settings of both components under flat names, which is how users pass them and how runs save them."""

    path_edges: PathEdgeCount = PathRecipe.path_edges

    @property
    def dan_recipe(self) -> DANRecipe:
        return DANRecipe(**{field.name: getattr(self, field.name) for field in dataclasses.fields(DANRecipe)})

    @property
    def path_recipe(self) -> PathRecipe:
        return PathRecipe(path_edges=self.path_edges)

    def estimate_training_bytes(
        self,
        num_entities: int,
        num_relations: int,
        num_triples: int,
        memory_fraction: MemoryFraction = FULL_MEMORY_FRACTION,
    ) -> int:
        dan_bytes = self.dan_recipe.estimate_training_bytes(num_entities, num_relations, num_triples, memory_fraction)
        # The path model is fine-tuned afterwards, when only the best copy of DAN's float32 table is left.
        path_bytes = self.path_recipe.estimate_training_bytes(num_entities, num_relations, num_triples)
        table_bytes = int(4 * memory_fraction.tables * self.dim * num_entities)
        return max(dan_bytes, path_bytes + table_bytes)

    def build_task(self, adjacency: Adjacency, validation: Validation, workers: Workers = SINGLE_WORKER) -> "AutoTask":
        return AutoTask(adjacency, validation, self, workers)

    def restore_model(self, graph: KnowledgeGraph, run: SavedRun, device: torch.device) -> "AutoModel":
        paths = self.path_recipe.restore_model(graph, run, device)
        num_trained_relations = len(run.tensors["penalties"]) // 2
        dan = self.dan_recipe.restore_model(_select_first_relations(graph, num_trained_relations), run, device)
        mix = {name: float(value) for name, value in select_by_prefix("mix", run.tensors).items()}
        return AutoModel.from_components(dan, paths, mix)


def _select_first_relations(graph: KnowledgeGraph, num_relations: int) -> KnowledgeGraph:
    """Returns the subgraph with all entities and the relations whose id is below `num_relations`."""
    if num_relations == len(graph.relations):
        return graph
    relations = Vocabulary(graph.relations.names[:num_relations])
    return KnowledgeGraph(graph.entities, relations, graph.triples[graph.triples[:, 1] < num_relations])


@dataclasses.dataclass(frozen=True, eq=False, kw_only=True)
class AutoModel(Model):
    """`paths` has the full graph. `dan` has all entities, but only the triples of trained relations.

    DAN has an embedding only for the entities that those triples connect to a trained entity.
    """

    accepts_any_triple = True

    dan: EmbeddingModel
    paths: PathModel
    mix: dict[str, float]

    @classmethod
    def from_components(cls, dan: EmbeddingModel, paths: PathModel, mix: dict[str, float]) -> "AutoModel":
        return cls(
            graph=paths.graph,
            num_trained_entities=dan.num_trained_entities,
            device=dan.device,
            vectors=dan.vectors,
            dan=dan,
            paths=paths,
            mix=mix,
        )

    @cached_property
    def adjacency(self) -> Adjacency:  # type: ignore[override]
        if self.dan.graph is self.graph:
            # Fills DAN's cached property, so that both components use one adjacency.
            vars(self.dan).setdefault("adjacency", self.paths.adjacency)
        return self.paths.adjacency

    @property
    def name_ordered_graph(self) -> NameOrderedGraph:
        return self.paths.name_ordered_graph

    @cached_property
    def _unembedded_entities(self) -> Tensor:
        return (~self.dan.is_reachable).nonzero()[:, 0]

    @cached_property
    def _dan_triple_ids(self) -> Tensor:
        """The id in the full graph of each triple of DAN's graph."""
        return (self.adjacency.triples[:, 1] < len(self.dan.graph.relations)).nonzero()[:, 0]

    def _map_queries_to_dan(self, entity: Tensor, relation: Tensor) -> tuple[Tensor, Tensor]:
        """Returns whether DAN can score each query, and the id of its directed relation in DAN's graph."""
        num_relations = len(self.graph.relations)
        num_dan_relations = len(self.dan.graph.relations)
        base_relation = relation % num_relations
        is_inverse = relation // num_relations
        is_scorable = self.dan.is_reachable[entity] & (base_relation < num_dan_relations)
        return is_scorable, base_relation + is_inverse * num_dan_relations

    def compute_scores(self, entity: Tensor, relation: Tensor) -> Tensor:
        scores = self.paths.compute_scores(entity, relation)
        is_scorable, dan_relation = self._map_queries_to_dan(entity, relation)
        rows = is_scorable.nonzero()[:, 0]
        if not len(rows):
            return scores
        has_all_rows = len(rows) == len(scores)
        path_scores = scores if has_all_rows else scores[rows]
        dan_scores = self.dan.compute_scores(entity[rows], dan_relation[rows])
        unembedded = self._unembedded_entities
        if len(unembedded):
            # A candidate without an embedding gets the path model's odds against all embedded candidates.
            dan_log_total = dan_scores.index_fill(1, unembedded, -torch.inf).logsumexp(1, keepdim=True)
            path_log_total = path_scores.index_fill(1, unembedded, -torch.inf).logsumexp(1, keepdim=True)
            dan_scores[:, unembedded] = path_scores[:, unembedded] + (dan_log_total - path_log_total)
        mixed_scores = dan_scores.lerp_(path_scores, self.mix["path_share"])
        return mixed_scores if has_all_rows else scores.index_copy_(0, rows, mixed_scores)

    def score_triples(self, triples: Tensor) -> Tensor:
        scores = self.paths.score_triples(triples)
        head, relation, tail = triples.T
        is_scorable, _ = self._map_queries_to_dan(head, relation)
        rows = (is_scorable & self.dan.is_reachable[tail]).nonzero()[:, 0]
        if len(rows):
            dan_scores = _EmbeddedCandidateScorer(self.dan).score_triples(triples[rows])
            scores[rows] = dan_scores.lerp(scores[rows], self.mix["path_share"])
        return scores

    def estimate_cost(self, triples: Tensor, is_ranked: bool) -> Tensor:
        return self.paths.estimate_cost(triples, is_ranked) + super().estimate_cost(triples, is_ranked)

    def has_vectors(self, entities: Tensor) -> Tensor:
        return self.dan.is_reachable[entities]

    def add_triples(self, graph: KnowledgeGraph, refresh: bool) -> "AutoModel":
        dan = self.dan.add_triples(_select_first_relations(graph, len(self.dan.graph.relations)), refresh)
        return self.from_components(dan, self.paths.add_triples(graph, refresh), self.mix)

    def mask_triples(self, is_hidden: Tensor) -> "AutoModel":
        dan = self.dan.mask_triples(is_hidden[self._dan_triple_ids.cpu()])
        return self.from_components(dan, self.paths.mask_triples(is_hidden), self.mix)

    def remove_triples(self, removal: RemovalResult) -> "AutoModel":
        dan_removal = removal._replace(
            graph=_select_first_relations(removal.graph, len(self.dan.graph.relations)),
            is_triple_kept=removal.is_triple_kept[self._dan_triple_ids.cpu()],
        )
        return self.from_components(self.dan.remove_triples(dan_removal), self.paths.remove_triples(removal), self.mix)

    def get_inductive_component(self) -> PathModel:
        return self.paths

    def find_paths(self, entity: int, relation: int, target: int) -> list[Edges]:
        return self.paths.find_paths(entity, relation, target)

    def explain_edges(self, entity: int, relation: int, targets: list[int]) -> list[WeightedEdges]:
        """Returns the weighted mean of both components' attributions, on the union of their edges."""
        is_scorable, dan_relation = self._map_queries_to_dan(*self.adjacency.degree.new_tensor([entity, relation]))
        if not is_scorable or not targets:
            return self.paths.explain_edges(entity, relation, targets)
        is_embedded = self.dan.is_reachable[targets].tolist()
        path_weights = [self.mix["path_share"] if has_embedding else 1.0 for has_embedding in is_embedded]

        # DAN's part. An edge that only the path model proposes gets 0.
        dan_explanations = self.dan.explain_edges(entity, int(dan_relation), targets)
        dan_parts = []
        for target, path_weight, (dan_edges, attributions) in zip(targets, path_weights, dan_explanations, strict=True):
            path_edges = self.paths.find_candidate_edges(entity, relation, target)
            zeros = attributions.new_zeros(len(path_edges.row))
            renumbered_edges = dan_edges._replace(triple=self._dan_triple_ids[dan_edges.triple])
            dan_parts.append(
                merge_weighted_edges((path_edges, zeros), (renumbered_edges, (1 - path_weight) * attributions))
            )

        path_parts = self.paths.compute_leave_one_out_drops(
            entity, relation, targets, [edges for edges, _ in dan_parts]
        )
        return [
            (edges, dan_part + path_weight * path_part)
            for (edges, dan_part), path_weight, path_part in zip(dan_parts, path_weights, path_parts, strict=True)
        ]

    def export_tensors(self) -> dict[str, Tensor]:
        mix = {name: torch.tensor(value, dtype=torch.float64) for name, value in self.mix.items()}
        return self.dan.export_tensors() | self.paths.export_tensors() | add_key_prefix("mix", mix)


class _EmbeddedCandidateScorer(Scorer):
    """DAN's scores, with `-inf` for the candidates without an embedding, so that a softmax ignores them."""

    def __init__(self, dan: EmbeddingModel) -> None:
        self.adjacency = dan.adjacency
        self._dan = dan

    def compute_scores(self, entity: Tensor, relation: Tensor) -> Tensor:
        return self._dan.compute_scores(entity, relation).masked_fill_(~self._dan.is_reachable, -torch.inf)


class _MixtureScorer(Scorer):
    """The ensemble on the training graph, where both components can score every query and candidate."""

    def __init__(self, dan: Scorer, paths: Scorer, path_weight: float) -> None:
        self.adjacency = dan.adjacency
        self._dan = dan
        self._paths = paths
        self._path_weight = path_weight

    def estimate_cost(self, triples: Tensor, is_ranked: bool) -> Tensor:
        return self._dan.estimate_cost(triples, is_ranked) + self._paths.estimate_cost(triples, is_ranked)

    def compute_scores(self, entity: Tensor, relation: Tensor) -> Tensor:
        return self._dan.compute_scores(entity, relation).lerp_(
            self._paths.compute_scores(entity, relation), self._path_weight
        )

    def score_triples(self, triples: Tensor) -> Tensor:
        return self._dan.score_triples(triples).lerp(self._paths.score_triples(triples), self._path_weight)


class AutoTask(PredictionTask):
    """Delegates the epochs to a DAN task. After the last one, it fine-tunes the path model and chooses the mix."""

    def __init__(self, adjacency: Adjacency, validation: Validation, recipe: AutoRecipe, workers: Workers) -> None:
        self._dan_task = recipe.dan_recipe.build_task(adjacency, validation, workers)
        self._path_recipe = recipe.path_recipe
        self._initial_path_weights: InitialWeights | None = None
        # The training loop sees the DAN task's state, so a checkpoint has the same keys as one of the model `dan`.
        self.workers = workers
        self.module = self._dan_task.module
        self.optimizer = self._dan_task.optimizer
        self.sparse_tables = self._dan_task.sparse_tables
        self.sharded_keys = self._dan_task.sharded_keys
        self.num_micro_batches = self._dan_task.num_micro_batches
        self.epochs = self._dan_task.epochs
        self.steps_per_epoch = self._dan_task.steps_per_epoch
        self.max_epochs_without_improvement = self._dan_task.max_epochs_without_improvement
        self.max_loss = self._dan_task.max_loss

    def load_initial_weights(self, initial_weights: InitialWeights) -> None:
        self._dan_task.load_initial_weights(initial_weights)
        path_tensors = select_by_prefix("paths", initial_weights.tensors)
        if path_tensors:
            self._initial_path_weights = initial_weights._replace(tensors=add_key_prefix("paths", path_tensors))

    def sample_batches(self) -> Iterable[Tensor]:
        return self._dan_task.sample_batches()

    def loss(self, batch: Tensor) -> Tensor:
        return self._dan_task.loss(batch)

    def backward(self, batch: Tensor, loss_scale: float = 1.0) -> Tensor:
        return self._dan_task.backward(batch, loss_scale)

    def update_weights(self, step: int) -> None:
        self._dan_task.update_weights(step)

    def compute_validation_metrics(self) -> EpochMetrics:
        return self._dan_task.compute_validation_metrics()

    def store_best_weights(self) -> None:
        self._dan_task.store_best_weights()

    def finish_training(self, epoch_count: int, progress: bool | None) -> None:
        # DAN's training state is freed before the path model allocates its own.
        del self.module, self.optimizer
        self.sparse_tables = None
        self._dan_task.finish_training(epoch_count, progress)
        self._path_task = self._tune_path_model(epoch_count, progress)
        self._mix = self._choose_mix()

    def _tune_path_model(self, dan_epoch_count: int, progress: bool | None) -> PathTask:
        """Returns the path task, fine-tuned on a number of queries in proportion to DAN's training time."""
        adjacency = self._dan_task.adjacency
        validation = self._dan_task.validation
        query_count = min(
            dan_epoch_count * len(adjacency) // _DAN_QUERIES_PER_TUNING_QUERY,
            _MAX_TUNING_QUERIES,
            _MAX_TUNING_SCORES // adjacency.num_entities,
        )
        # A held-out triple gives two queries. The additional first epoch only validates the pretrained weights.
        triples_per_episode = max(query_count // (2 * _TUNING_EPISODES), 1)
        recipe = dataclasses.replace(self._path_recipe, held_out=triples_per_episode, max_epochs=1 + _TUNING_EPISODES)
        task = recipe.build_task(adjacency, validation)
        if self._initial_path_weights is not None:
            # No path weight is specific to an entity, so a warm start needs no further fine-tuning.
            task.load_initial_weights(self._initial_path_weights)
        elif query_count >= _MIN_TUNING_QUERIES and len(validation.true_triples):
            train_task(task, progress, workers=self.workers, title="Tuning the paths, epoch")
        return task

    def _choose_mix(self) -> dict[str, float]:
        """Returns `Predictor.mix`: the best `path_share`, and the validation metrics of DAN, the paths and both."""
        validation = self._dan_task.validation
        metrics = validation.evaluate_mixtures(
            self._dan_task.build_best_scorer(), self._path_task.build_best_scorer(), _PATH_WEIGHTS
        )
        metrics = self.workers.broadcast_json(metrics)
        if not metrics:
            return {"path_share": _UNVALIDATED_PATH_WEIGHT}
        metric_by_weight = dict(zip(_PATH_WEIGHTS, metrics, strict=True))
        best_weight = max(_PATH_WEIGHTS, key=metric_by_weight.__getitem__)
        return {
            "path_share": best_weight,
            "dan": metric_by_weight[0.0],
            "paths": metric_by_weight[1.0],
            "auto": metric_by_weight[best_weight],
        }

    def build_best_scorer(self) -> Scorer:
        return _MixtureScorer(
            self._dan_task.build_best_scorer(), self._path_task.build_best_scorer(), self._mix["path_share"]
        )

    def build_model(self, graph: KnowledgeGraph) -> AutoModel:
        paths = self._path_task.build_model(graph)
        del self._path_task  # it holds the training graph, which must be freed before DAN builds the full one
        return AutoModel.from_components(self._dan_task.build_model(graph), paths, self._mix)
