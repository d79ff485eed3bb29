"""`Predictor`, the public interface of a link prediction model. Each method delegates to the module of its job."""

import dataclasses
import os
from collections.abc import Iterable, Mapping
from functools import cached_property
from itertools import chain
from pathlib import Path
from types import MappingProxyType
from typing import Any

import torch
from torch import Tensor

from kgfast._checks import as_count
from kgfast._torch_state import use_default_torch_modes
from kgfast.data import Extension, KnowledgeGraph
from kgfast.data.edges import Adjacency
from kgfast.data.insertion import read_additions, read_removals
from kgfast.data.knowledge_graph import is_among
from kgfast.data.labels import has_labels
from kgfast.data.lookup import build_candidate_mask, parse_queries, resolve_entity_ids, resolve_id
from kgfast.data.removal import drop_unknown_rows
from kgfast.data.values import add_label_columns, read_new_values
from kgfast.errors import InputError, log
from kgfast.io import LABELLED, QUERIES, TRIPLES, Source, Table, read_rows
from kgfast.io.rows import read_names
from kgfast.prediction.answers import (
    Answers,
    CandidateFilter,
    EdgeAttribution,
    PathAttribution,
    Prediction,
    build_prediction_rows,
    explain_by_edges,
    explain_by_paths,
    find_top_answers,
    format_explanations,
)
from kgfast.prediction.audit import AuditRow, audit_triples, build_audit_rows, explain_replacements
from kgfast.prediction.calibration import (
    ScoreCalibrator,
    compute_calibration_curve,
    convert_to_probability,
    fit_calibrator,
)
from kgfast.prediction.classify import (
    ClassificationRow,
    ClassifiedTriples,
    Thresholds,
    build_classification_rows,
    classify_test_triples,
    fit_thresholds_to_rows,
    lookup_labelled_test_triples,
)
from kgfast.prediction.evaluate import (
    RankedTriples,
    evaluate_on_validation,
    lookup_distinct_test_triples,
    rank_test_triples,
)
from kgfast.prediction.model import Model, PredictionRecipe
from kgfast.prediction.models import load_pretrained_model
from kgfast.prediction.reporting import break_down_triples, break_down_validation
from kgfast.prediction.similar import SimilarEntity, find_similar_entities
from kgfast.prediction.suggest import Suggestion, find_missing_triples
from kgfast.prediction.updates import GraphMetadata, apply_update
from kgfast.report import GraphSummary, RunSummary, prepare_report_file, write_report
from kgfast.storage.integrity import Origin, VerifiedField, get_unverified_fields
from kgfast.storage.saved_run import SavedRun, write_run
from kgfast.train.checkpoints import build_job_details
from kgfast.train.resources import require_memory
from kgfast.train.task import EpochRecord

RUN_KIND = "predictor"
_BYTES_PER_RESULT_ROW = 200


@dataclasses.dataclass(frozen=True, eq=False, repr=False, kw_only=True)
class Predictor:
    """A knowledge graph with a model that predicts its missing triples and checks its known ones.

    `kgfast.fit` trains one, `kgfast.from_triples` makes one with no training, and `kgfast.load` opens one. It is
    immutable: `extend` and `calibrate` return a new one.

    Attributes:
        model: The model's name, such as `"auto"`.
        task: What its epoch was selected for: `"prediction"` or `"classification"`. It can do both.
        recipe_name: The recipe that its settings started from.
        recipe: The settings that it was trained with.
        seed: The seed that it was trained with.
        history: The `epoch`, mean `loss`, `seconds` and, where it was measured, `valid_mrr` or `valid_accuracy` of
            each epoch. For `"auto"`, these are the epochs of its DAN.
        extension: On the result of `extend`, what that call added, removed and could not use.
    """

    # Scores do not need the entity vectors. Code that reads them uses `_model_with_vectors`.
    _model: VerifiedField[Model] = VerifiedField(skipped_prefix="vectors")
    _metadata: VerifiedField[GraphMetadata] = VerifiedField(skipped_prefix="vectors")
    _calibrator: ScoreCalibrator | None  # converts scores to probabilities
    _thresholds: Thresholds | None
    _input_digests: dict[str, str] | None  # of the training input; None after `extend` or `calibrate`
    model: str
    task: str
    recipe_name: str
    recipe: PredictionRecipe
    seed: int
    history: list[EpochRecord]
    _origin: Origin = dataclasses.field(default_factory=Origin)
    extension: Extension | None = None

    @property
    def entities(self) -> list[str]:
        """The trained entities, sorted, and then those that each `extend` added."""
        return list(get_unverified_fields(self)._model.graph.entities.names)

    @property
    def relations(self) -> list[str]:
        return list(get_unverified_fields(self)._model.graph.relations.names)

    @property
    def mix(self) -> dict[str, float] | None:
        """For `"auto"`: the `path_share` of its scores, and any validation metrics of `dan`, `paths` and `auto`."""
        mix = get_unverified_fields(self)._model.mix
        return None if mix is None else dict(mix)

    @property
    def labels(self) -> Mapping[str, str]:
        """The readable label of each entity and relation that has one among the values."""
        return MappingProxyType(get_unverified_fields(self)._metadata.values.labels)

    def labelled(self, table: Table[Any]) -> Table[Any]:
        """Returns a result `table` with a further column, such as `head_label`, for each column of names."""
        return add_label_columns(table, self.labels)

    @use_default_torch_modes()
    def extend(
        self,
        triples: Source | None = None,
        *,
        remove: Source | None = None,
        values: Source | None = None,
        refresh: bool = False,
    ) -> "Predictor":
        """Adds triples and the new entities in them, and removes others, with no training.

        Args:
            triples: A file, rows of three names, or a DataFrame. `"auto"` and `"paths"` take them all. In other
                models, those with an untrained relation or with no path to a trained entity are reported, and stay
                pending. A later call adds the latter once they have such a path.
            remove: Triples or values to remove. With a verdict column, such as `wrong` or `correct`, only the rows
                that it marks as wrong are removed. A removed triple is not predicted again unless it is added back.
                An entity leaves the graph with its last triple, and the run once its values are removed too. What
                training learned from them stays in the other weights.
            values: Rows of entity, attribute and value, such as labels. They replace that attribute's old values.
            refresh: Encode trained entities again from all their edges. Otherwise they keep their vectors, bit for bit,
                unless they lose a triple, and only the vectors of added entities follow new edges.
        """
        if triples is None and remove is None and values is None and not refresh:
            raise InputError("extend needs triples, remove, values or refresh")
        additions = None if triples is None else read_additions(triples, "triples", keeps_values=True)
        removals = None if remove is None else read_removals(remove)
        model, metadata, report = apply_update(
            self._model_with_vectors, self._metadata, additions, removals, read_new_values(values), refresh
        )
        return dataclasses.replace(
            self,
            _model=model,
            _metadata=metadata,
            _thresholds=self._thresholds and self._thresholds.pad_relations(len(model.graph.relations)),
            _input_digests=None,
            extension=report,
        )

    @use_default_torch_modes()
    def embed(self, names: Iterable[str] | str | None = None) -> Tensor:
        """Returns `[len(names), width]` float32 on the CPU, or `[width]` for one name. Default: all of `entities`."""
        fields = get_unverified_fields(self)
        model = fields._model
        if model.vectors is None:
            raise InputError(f"a {self.model!r} model has no vectors")
        entity_ids = resolve_entity_ids(model.graph.entities, fields._metadata.pending_triples, names)
        unreachable_ids = entity_ids[~model.has_vectors(entity_ids.to(model.device)).cpu()]
        if len(unreachable_ids):
            name = model.graph.entities.names[unreachable_ids[0]]
            message = f"{name!r} is not embedded yet, as it has no path of trained relations to a trained entity"
            if len(unreachable_ids) == len(entity_ids):
                raise InputError(message)
            log.warning("%s. The vectors of %s such entities are zero", message, f"{len(unreachable_ids):,}")
        self._origin.verifier.verify_tensor("vectors", entity_ids)  # only the rows that are read
        vectors = model.vectors[entity_ids].cpu()
        return vectors[0] if isinstance(names, str) else vectors

    @use_default_torch_modes()
    def predict(
        self,
        head: str | None = None,
        relation: str | None = None,
        tail: str | None = None,
        *,
        queries: Source | None = None,
        top: int = 10,
        candidates: Source | None = None,
        keep_known: bool = False,
        raw: bool = False,
        explain: bool = False,
    ) -> Table[Any]:
        """Returns the most probable tails of `head` and `relation`, or heads of `relation` and `tail`.

        Args:
            head: An entity.
            relation: A relation.
            tail: An entity, instead of `head`.
            queries: Instead of those three: triples with `?` for the head or the tail, as a file, rows or a
                DataFrame. Rows with an unknown name are reported and left out.
            top: The number of rows for each query.
            candidates: The only entities that may be predicted: their names, or a file with one on each line.
            keep_known: Also return the triples that the model was trained, validated or extended with. Each scores 1
                and ranks first, unless the scores are `raw`.
            raw: Return the model's own scores, which are comparable only within a query. A run that was saved without
                a score calibration has no others.
            explain: Add a column `because`, with the three triples that contribute most to each score.

        Returns:
            Rows of `head, relation, tail, score, rank`, in the order of the queries, best first. The score is the
            probability that the triple is true, assuming that the graph lacks one triple for every ten that it has.
        """
        top = as_count("top", top)
        model = self._model
        query_ids = self._read_queries(head, relation, tail, queries)
        calibrator = None if raw else self._calibrator
        candidate_filter = self._build_candidate_filter(candidates)._replace(
            keeps_known=keep_known, ranks_known_first=calibrator is not None
        )
        _check_result_memory(len(query_ids) * min(top, len(model.graph.entities)))
        num_isolated = int((~model.has_neighbors(query_ids[:, 0].to(model.device))).sum())
        if num_isolated:
            log.warning(
                "%d queries have an entity with no usable neighbor, so their predictions are guesses", num_isolated
            )

        top_candidates = find_top_answers(model, query_ids, top, [self._validation_edges], candidate_filter)
        scores = top_candidates.scores
        if calibrator is not None:
            scores = convert_to_probability(
                calibrator.compute_log_odds(top_candidates, model.missing_link_rates.estimate_rates(*query_ids.T))
            )
            scores = scores.masked_fill(top_candidates.is_known, 1)
        results = list(top_candidates.iterate_answers(query_ids, scores))
        table = Table(Prediction, chain.from_iterable(build_prediction_rows(model.graph, result) for result in results))
        return self._add_explanations(table, results) if explain else table

    @use_default_torch_modes()
    def suggest(
        self, relation: str | None = None, *, top: int = 100, candidates: Source | None = None, explain: bool = False
    ) -> Table[Any]:
        """Returns the most probable missing triples of the whole graph.

        Args:
            relation: The only relation to search. Default: all.
            top: The maximum number of triples.
            candidates: The only entities that may be tails: their names, or a file with one on each line.
            explain: Add a column `because`, with the three triples that contribute most to each score.

        Returns:
            Rows of `head, relation, tail, score`, highest first. The score is `predict`'s probability for the tail.
        """
        top = as_count("top", top)
        graph = self._graph
        _check_result_memory(min(top, len(graph.entities) ** 2 * len(graph.relations)))
        relation_id = None if relation is None else self._get_relation_id(relation)
        candidate_filter = self._build_candidate_filter(candidates)
        triples, scores = find_missing_triples(
            self._model, self._stored_or_fitted_calibrator, relation_id, top, [self._validation_edges], candidate_filter
        )
        rows = zip(graph.lookup_names(triples), scores.tolist(), strict=True)
        table = Table(Suggestion, (Suggestion(*names, score) for names, score in rows))
        if not explain:
            return table
        results = (Answers(head, relation, [tail], []) for head, relation, tail in triples.tolist())
        return self._add_explanations(table, results)

    @use_default_torch_modes()
    def audit(self, *, top: int | None = 100, explain: bool = False) -> Table[Any]:
        """Returns the known triples that the rest of the graph supports least.

        Trained embeddings memorize their triples, so a path model scores them: the run's own, or the pretrained one.

        Args:
            top: The maximum number of triples, or None for all.
            explain: Add a column `because`, with the three triples that contribute most to each replacement.

        Returns:
            Rows of `head, relation, tail, score, end, replacement`, lowest first. The score is the log of how many
            times more probable the triple is, once it is hidden, than a random one of its relation. With little
            evidence it moves towards the median. `replacement` is the entity that probably belongs at its `end`,
            `"head"` or `"tail"`. Both are empty unless one entity is more probable than all alternatives together.
        """
        num_rows = len(self._graph.triples)
        if top is not None:
            num_rows = min(as_count("top", top), num_rows)
        _check_result_memory(num_rows)
        path_model = self._model.get_inductive_component() or load_pretrained_model(self._graph, self._model.device)
        support = audit_triples(path_model, [self._validation_edges, self._removed_edges])
        triple_ids = support.score.argsort(stable=True)[:num_rows]
        table = Table(AuditRow, build_audit_rows(path_model, support, triple_ids))
        if not explain:
            return table
        return table.with_columns(because=explain_replacements(path_model, support, triple_ids, self.labels))

    @use_default_torch_modes()
    def similar(self, name: str, *, top: int = 10) -> Table[SimilarEntity]:
        """Returns the entities most similar to `name`, such as its duplicates.

        Returns:
            Rows of `entity, score, rank`. The score is the cosine of their vectors or, if `name` has none, of their
            sets of neighbors.
        """
        return Table(
            SimilarEntity,
            find_similar_entities(self._model_with_vectors, self._get_entity_id(name), as_count("top", top)),
        )

    @use_default_torch_modes()
    def explain(self, triple: Iterable[str], *, answer: str = "tail", top: int = 10, paths: bool = False) -> Table[Any]:
        """Returns the known triples that contribute to a triple's score. A weight is the score's drop without that one.

        Args:
            triple: Head, relation and tail. It need not be true.
            answer: `"tail"` explains the score that `predict(head=, relation=)` gives, and `"head"` the other one.
            top: The maximum number of rows.
            paths: Join the triples into paths, such as `acme -office-> lyon -in-> france`. A path has the lowest weight
                of its triples, since removing any one of them breaks it.

        Returns:
            Rows of `neighbor, head, relation, tail, weight`, or of `path, weight`, highest weight first.
        """
        if answer not in ("head", "tail"):
            raise InputError(f"answer must be 'head' or 'tail', not {answer!r}")
        top = as_count("top", top)
        head, relation, tail = read_rows([triple], TRIPLES, "triple").names[0]
        query_entity, target = (head, tail) if answer == "tail" else (tail, head)
        entity_id, relation_id = self._get_query_ids(query_entity, relation, is_inverse=answer == "head")
        result = Answers(entity_id, relation_id, [self._get_entity_id(target)], [])
        if paths:
            return Table(PathAttribution, next(explain_by_paths(self._model, result, top, self.labels)))
        return Table(EdgeAttribution, next(explain_by_edges(self._model, result, top)))

    @use_default_torch_modes()
    def calibrate(self, labelled: Source) -> "Predictor":
        """Fits the thresholds for `classify`: one for each relation, and a common one for those with few examples.

        Args:
            labelled: Triples with a fourth column of 1/0, 1/-1 or true/false, as a file, rows or a DataFrame.
                Rows that cannot be scored are reported and left out.
        """
        thresholds = fit_thresholds_to_rows(self._model, read_rows(labelled, LABELLED, "labelled"))
        return dataclasses.replace(self, _thresholds=thresholds.adapt_to_recipe(self.recipe_name), _input_digests=None)

    @use_default_torch_modes()
    def classify(self, triples: Source) -> Table[ClassificationRow]:
        """Predicts whether each triple is true. The model must have been calibrated.

        Args:
            triples: A file, rows of three names, or a DataFrame. A column of labels is ignored.

        Returns:
            A row of `head, relation, tail, score, label, note` for each triple, in order. The score is the triple's
            margin over its threshold. If it cannot be scored, that is 0, the label is a guess, and `note` says why.
        """
        thresholds = self._get_thresholds()
        rows = read_rows(triples, LABELLED, "triples")
        return Table(ClassificationRow, build_classification_rows(self._model, thresholds, rows, self._removed_triples))

    @use_default_torch_modes()
    def evaluate(self, triples: Source, *, known: Source | None = None, candidates: str = "all") -> dict[str, Any]:
        """Ranks the head and the tail of each held-out triple. Ties take their mean rank; an unknown name is a miss.

        Triples that have a column of labels are classified instead.

        Args:
            triples: A file, rows of three names, or a DataFrame.
            known: More true triples to filter by, in addition to the test triples and all that the model has.
            candidates: `"all"`, or `"trained"` to rank only targets that were trained, among trained entities.

        Returns:
            Filtered `mrr`, `mr`, `hits@1`, `hits@3` and `hits@10`, the same for three `baselines`, and all that again
            under `seen`, `unseen`, `unseen_question` and `unseen_answer`. For labelled triples: `accuracy`,
            `precision`, `recall` and the `majority` baseline, and those again under `seen` and `unseen`.
        """
        return self._score_test_triples(triples, known, candidates).summarize_metrics()

    @use_default_torch_modes()
    def report(
        self,
        path: str | os.PathLike[str],
        test: Source | None = None,
        *,
        known: Source | None = None,
        candidates: str = "all",
        title: str | None = None,
        overwrite: bool = False,
    ) -> None:
        """Writes one HTML page: the training curves, accuracy compared with the baselines, and score calibration.

        Args:
            path: A .html file.
            test: Held-out triples, as for `evaluate`. Default: the validation triples.
            known: As for `evaluate`.
            candidates: As for `evaluate`.
            title: The page's heading.
            overwrite: Replace the file if it exists.
        """
        if test is None and (known is not None or candidates != "all"):
            raise InputError("known and candidates apply to test triples, and none were given")
        model = self._model
        output_path = prepare_report_file(path, overwrite)
        breakdown = None
        if test is not None:
            test_result = self._score_test_triples(test, known, candidates)
            breakdown = break_down_triples(test_result, model.graph)
            scorer = model
            held_out_triples = test_result.true_triples[~is_among(test_result.true_triples, model.graph.triples)]
        else:
            scorer, held_out_triples = self._hide_validation_triples()
            if len(self._metadata.validation.labels):
                breakdown = break_down_validation(
                    evaluate_on_validation(model, self._thresholds, self._metadata.validation)
                )
        calibration_bins = None
        if breakdown is not None and self._calibrator is not None:
            calibration_bins = compute_calibration_curve(self._calibrator, scorer, held_out_triples)
        summary = RunSummary(
            model_description=f"{self.model}, for {self.task}",
            recipe_name=self.recipe_name,
            settings=dataclasses.asdict(self.recipe) | {"seed": self.seed},
            history=self.history,
            graphs={"Graph": GraphSummary.from_graph(model.graph, model.num_trained_entities)},
            mix=self.mix,
            labels=self.labels,
        )
        write_report(output_path, summary, breakdown, title=title, test=test, calibration_bins=calibration_bins)

    @use_default_torch_modes()
    def save(self, path: str | os.PathLike[str], *, overwrite: bool = False) -> None:
        """Writes a directory that `kgfast.load` opens. An existing run is replaced only with `overwrite`."""
        names = {"entities": self.entities, "relations": self.relations} | self._metadata.export_names()
        tensors = self._model.export_tensors() | {"triples": self._graph.triples} | self._metadata.export_tensors()
        if self._thresholds is not None:
            tensors["thresholds.cut"] = self._thresholds.cut
            tensors["thresholds.guess"] = self._thresholds.guess
            if self._thresholds.least_fit is not None:
                tensors["thresholds.least_fit"] = self._thresholds.least_fit
        if self._calibrator is not None:
            tensors["chances.weights"] = self._calibrator.weights
        details = {
            "model": self.model,
            "task": self.task,
            "recipe_name": self.recipe_name,
            "seed": self.seed,
            "history": self.history,
        } | build_job_details(self.recipe, self.seed, self._input_digests)
        write_run(SavedRun(RUN_KIND, details, names, tensors, self._origin), Path(path), overwrite)

    def __repr__(self) -> str:
        model = get_unverified_fields(self)._model
        graph = model.graph
        num_added = len(graph.entities) - model.num_trained_entities
        added = f", {num_added:,} of them added" if num_added else ""
        return (
            f"Predictor({len(graph.entities):,} entities{added}, "
            f"{len(graph.relations):,} relations, {len(graph.triples):,} triples)"
        )

    @property
    def _graph(self) -> KnowledgeGraph:
        return self._model.graph

    @property
    def _model_with_vectors(self) -> Model:
        self._origin.verifier.verify_all_tensors()
        return self._model

    @cached_property
    def _validation_edges(self) -> Adjacency:
        return self._build_adjacency(self._metadata.true_validation_triples)

    @cached_property
    def _removed_triples(self) -> Tensor:
        """`[R, 3]` ids of the removed triples whose names are all in the graph."""
        return drop_unknown_rows(self._graph.lookup_ids(self._metadata.removed_triples))

    @cached_property
    def _removed_edges(self) -> Adjacency:
        return self._build_adjacency(self._removed_triples)

    @cached_property
    def _stored_or_fitted_calibrator(self) -> ScoreCalibrator:
        return self._calibrator or fit_calibrator(*self._hide_validation_triples())

    def _build_adjacency(self, triples: Tensor) -> Adjacency:
        return Adjacency(triples.to(self._model.device), len(self._graph.entities), len(self._graph.relations))

    def _hide_validation_triples(self) -> tuple[Model, Tensor]:
        """Returns the model on its graph without the true validation triples, and those triples."""
        validation = self._metadata.validation
        true_triples = validation.triples[validation.labels]
        return self._model.mask_triples(is_among(self._graph.triples, true_triples)), true_triples

    def _get_thresholds(self) -> Thresholds:
        if self._thresholds is None:
            raise InputError("the model has no thresholds yet; give it labelled triples with --calibrate (calibrate)")
        return self._thresholds

    def _get_entity_id(self, name: Any) -> int:
        return resolve_id(self._graph.entities, name, "entity", self._metadata.pending_triples, self._metadata.values)

    def _get_relation_id(self, name: Any) -> int:
        return resolve_id(self._graph.relations, name, "relation", values=self._metadata.values)

    def _get_query_ids(self, entity: Any, relation: str, is_inverse: bool) -> tuple[int, int]:
        """A query for heads uses the inverse relation, whose id is offset by the number of relations."""
        entity_id = self._get_entity_id(entity)
        offset = len(self._graph.relations) if is_inverse else 0
        return entity_id, self._get_relation_id(relation) + offset

    def _read_queries(self, head: str | None, relation: str | None, tail: str | None, queries: Source | None) -> Tensor:
        """Returns `[Q, 2]` entity and relation ids for the arguments of `predict`."""
        if queries is not None and (head, relation, tail) == (None, None, None):
            return parse_queries(self._graph, read_rows(queries, QUERIES, "queries"))
        if queries is None and relation is not None and (head is None) != (tail is None):
            entity = tail if head is None else head
            return torch.tensor([self._get_query_ids(entity, relation, is_inverse=head is None)])
        raise InputError("predict needs a head and a relation, or a tail and a relation, or else queries")

    def _build_candidate_filter(self, candidates: Source | None) -> CandidateFilter:
        """Excludes the removed triples, and any entity outside `candidates`."""
        removed_edges = self._removed_edges if len(self._removed_edges) else None
        if candidates is None:
            return CandidateFilter(excluded=removed_edges)
        is_allowed = build_candidate_mask(
            self._graph.entities, read_names(candidates, "candidates"), self._metadata.values
        )
        return CandidateFilter(is_allowed, excluded=removed_edges)

    def _add_explanations(self, table: Table[Any], results: Iterable[Answers]) -> Table[Any]:
        explanations = chain.from_iterable(format_explanations(self._model, result, self.labels) for result in results)
        return table.with_columns(because=explanations)

    def _score_test_triples(
        self, triples: Source, known: Source | None, candidates: str
    ) -> RankedTriples | ClassifiedTriples:
        """Classifies `triples` if they have labels, and otherwise ranks them."""
        if candidates not in ("all", "trained"):
            raise InputError(f"candidates must be 'all' or 'trained', not {candidates!r}")
        test_rows = read_rows(triples, LABELLED, "triples")
        if has_labels(test_rows):
            if known is not None or candidates != "all":
                raise InputError("known and candidates are for ranking, and do not apply to labelled triples")
            thresholds = self._get_thresholds()
            examples = lookup_labelled_test_triples(self._graph, test_rows)
            return classify_test_triples(self._model, thresholds, examples, self._removed_triples)

        known_ids = self._graph.lookup_ids([] if known is None else read_rows(known, TRIPLES, "known").names)
        filtered_triples = torch.cat([self._metadata.true_validation_triples, drop_unknown_rows(known_ids)])
        test_triples = lookup_distinct_test_triples(self._graph, test_rows)
        return rank_test_triples(self._model, test_triples, filtered_triples, candidates)


def _check_result_memory(num_rows: int) -> None:
    require_memory(_BYTES_PER_RESULT_ROW * num_rows, torch.device("cpu"), "lower top")
