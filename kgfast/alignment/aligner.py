"""`Aligner`: a trained alignment of two graphs, and the operations on it."""

import dataclasses
import math
import os
from collections.abc import Iterable
from itertools import chain
from pathlib import Path
from typing import TYPE_CHECKING, Any, NamedTuple

import torch
from torch import Tensor

from kgfast._checks import as_count
from kgfast._torch_state import use_default_torch_modes, use_seed
from kgfast.alignment.confidence import MIN_CALIBRATION_PAIRS, Confidence, find_one_to_one_pairs, fit_confidence
from kgfast.alignment.decoders import MATCH_DECODERS, CosineMatrix, ScoreBonus, rank_pairs
from kgfast.alignment.embedding_space import EmbeddingSpace
from kgfast.alignment.explanations import (
    MAX_SUMMARY_ROWS,
    MatchedNeighbors,
    explain_by_neighbors,
    summarize_explanation,
)
from kgfast.alignment.graph_pair import SIDES, GraphPair, add_entities_from_values, read_pairs
from kgfast.alignment.matching import Matches, compute_match_metrics, select_matches
from kgfast.alignment.models import ALIGNMENT_RECIPES, AlignmentRecipe
from kgfast.alignment.pair_keys import count_common_pairs
from kgfast.alignment.reporting import break_down_pairs
from kgfast.data import Extension, KnowledgeGraph, Vocabulary
from kgfast.data.insertion import group_into_triples, insert_triples, read_additions
from kgfast.data.lookup import resolve_entity_ids
from kgfast.data.ranks import compute_rank_metrics
from kgfast.data.values import read_new_values, respell_values
from kgfast.errors import InputError, log
from kgfast.io import PAIRS, Source, Table, read_names, read_rows
from kgfast.report import GraphSummary, RunSummary, prepare_report_file, write_report
from kgfast.storage.integrity import Origin, VerifiedField, get_unverified_fields
from kgfast.storage.saved_run import SavedRun, add_key_prefix, move_to_device, select_by_prefix, write_run
from kgfast.train.checkpoints import build_job_details
from kgfast.train.resources import require_memory
from kgfast.train.task import EpochRecord

if TYPE_CHECKING:
    from kgfast.alignment.text.text_matcher import TextMatcher

RUN_KIND = "aligner"  # identifies an aligner's saved run
_BYTES_PER_MATCH = 400
_CONFIDENCE_BYTES_PER_TRIPLE = 700


class Match(NamedTuple):
    left: str
    right: str
    score: float


class ExplainedMatch(NamedTuple):
    left: str
    right: str
    score: float
    because: str


class RankedPairs(NamedTuple):
    """The outcome of ranking test pairs."""

    test_pairs: Tensor  # [P, 2]: the test pairs with no unknown name
    ranks: Tensor  # [P]
    is_seen: Tensor  # [P]: both entities existed during training
    num_unscored: int  # the number of test pairs with an unknown name
    num_leaked: int  # the number of test pairs that are also known pairs
    cosines: CosineMatrix
    decoder: str


@dataclasses.dataclass(frozen=True, eq=False, repr=False, kw_only=True)
class Aligner:
    """Two graphs embedded in one space. `kgfast.align` trains one, and `kgfast.load` opens a saved one.

    Attributes:
        recipe_name: `"default"`, `"paper"` or `"gat"`.
        recipe: The settings that it was trained with.
        seed: The seed that it was trained with.
        history: The `epoch`, mean `loss` and `seconds` of each epoch.
        extension: On the result of `extend`, what that call added and could not use, under `"left"` and `"right"`.
    """

    # Only `extend` needs the encoder's weights, so reading the other fields does not verify them.
    _graphs: VerifiedField[GraphPair] = VerifiedField(skipped_prefix="encoder.")
    _known_pairs: VerifiedField[Tensor] = VerifiedField(skipped_prefix="encoder.")  # [P, 2]
    _embeddings: VerifiedField[dict[str, Tensor]] = VerifiedField(skipped_prefix="encoder.")  # by side
    _encoder_weights: VerifiedField[dict[str, Tensor]] = VerifiedField()  # empty if only text is used
    _num_trained_entities: dict[str, int]  # by side; entities that `extend` adds have higher ids
    _pending_triples: dict[str, list[tuple[str, ...]]]  # by side: those that `extend` could not add yet
    _input_digests: dict[str, str] | None  # of the training input; None after `extend`
    recipe_name: str
    recipe: AlignmentRecipe
    seed: int
    history: list[EpochRecord]
    _confidence_tensors: dict[str, Tensor] = dataclasses.field(default_factory=dict)  # a cache, filled on first use
    _text_matcher: "TextMatcher | None" = None
    _origin: Origin = dataclasses.field(default_factory=Origin)
    extension: dict[str, Extension] | None = None

    @use_default_torch_modes()
    def extend(
        self,
        left: Source | None = None,
        right: Source | None = None,
        *,
        left_values: Source | None = None,
        right_values: Source | None = None,
        text_model: str | os.PathLike[str] | None = None,
        refresh: bool = False,
    ) -> "Aligner":
        """Returns a new aligner with more triples and values, and the new entities in them, without training.

        Args:
            left: Triples to add to the left graph. Those with an untrained relation, or with no path to an entity that
                is trained or has values, are reported and stay pending. A later call may connect the latter.
            right: Triples to add to the right graph.
            left_values: Rows of entity, attribute and value for the left graph. They replace the entity's previous
                values of that attribute.
            right_values: The same for the right graph.
            text_model: The text model that was given to `align`, to embed the new texts.
            refresh: Recompute the trained entities' embeddings from all their edges. Otherwise they stay equal bit for
                bit, and only the added entities' embeddings are recomputed.
        """
        text_matcher = self._text_matcher
        has_values = left_values is not None or right_values is not None
        if left is None and right is None and not has_values and not refresh:
            raise InputError("extend needs left triples, right triples, values, or refresh")
        if text_matcher is None and (has_values or text_model is not None):
            raise InputError(
                "this aligner uses structure alone, so extend cannot use values or a text model; run align with them"
            )

        extended_graphs = {}
        values = {}
        pending_triples = {}
        extension = {}
        for side, triple_source, value_source in (("left", left, left_values), ("right", right, right_values)):
            graph = self._graphs[side]
            rows = None if triple_source is None else read_additions(triple_source, side, text_matcher is not None)
            if text_matcher is not None:
                literals = () if rows is None else rows.values
                replacements = respell_values(graph, read_new_values(value_source, f"{side}_values"), warns=False)
                values[side] = text_matcher.values[side].append_values(literals).replace_values(replacements)
                graph = add_entities_from_values(graph, values[side])
            insertion = insert_triples(graph, self._pending_triples[side], rows)
            extended_graphs[side] = insertion.graph
            pending_triples[side] = insertion.pending_triples
            # Unlike the insertion's own report, this includes the new entities that have only values.
            new_names = insertion.graph.entities.names[len(self._graphs[side].entities) :]
            extension[side] = dataclasses.replace(insertion.report, entities=new_names)

        graphs = GraphPair(extended_graphs["left"], extended_graphs["right"])
        embeddings = self._compute_embeddings(graphs)
        if not refresh:
            for side, num_trained in self._num_trained_entities.items():
                embeddings[side][:num_trained] = self._embeddings[side][:num_trained]
        if text_matcher is not None:
            text_matcher = text_matcher.replace_values(graphs, values, text_model)
        return dataclasses.replace(
            self,
            _graphs=graphs,
            _embeddings=embeddings,
            _text_matcher=text_matcher,
            _confidence_tensors={},
            _pending_triples=pending_triples,
            _input_digests=None,
            extension=extension,
        )

    @property
    def entities(self) -> dict[str, list[str]]:
        """Names under `"left"` and `"right"`: trained entities, those with only values, and those of each `extend`."""
        graphs = get_unverified_fields(self)._graphs
        return {side: list(graphs[side].entities.names) for side in SIDES}

    @property
    def is_calibrated(self) -> bool:
        """Whether the scores of `match` are probabilities. That requires text, or 300 one-to-one known pairs."""
        return self._text_matcher is not None or len(find_one_to_one_pairs(self._known_pairs)) >= MIN_CALIBRATION_PAIRS

    @property
    def text_weights(self) -> dict[str, dict[str, float]] | None:
        """Each side's attribute weights, with the key `""` for names. None if the aligner uses structure alone."""
        if self._text_matcher is None:
            return None
        return {side: dict(self._text_matcher.weights[side]) for side in SIDES}

    @use_default_torch_modes()
    def embed(self, names: Iterable[str] | str | None = None, *, side: str = "left") -> Tensor:
        """Returns `[len(names), dim]` float32 on the CPU, or `[dim]` for one name. Default: that side's `entities`."""
        if side not in SIDES:
            raise InputError(f"side must be 'left' or 'right', not {side!r}")
        fields = get_unverified_fields(self)
        if not fields._encoder_weights:
            raise InputError(
                "this aligner has no vectors, because none of its matched entities had triples to train on"
            )
        entity_ids = resolve_entity_ids(fields._graphs[side].entities, self._pending_triples[side], names)
        self._origin.verifier.verify_tensor(f"{side}.vectors", entity_ids)
        embeddings = fields._embeddings[side][entity_ids].cpu()
        return embeddings[0] if isinstance(names, str) else embeddings

    @use_default_torch_modes()
    def match(
        self,
        left: Source | None = None,
        right: Source | None = None,
        *,
        decoder: str = "csls",
        top: int = 1,
        min_score: float | None = None,
        one_to_one: bool = False,
        raw: bool = False,
        explain: bool = False,
    ) -> Table[Match] | Table[ExplainedMatch]:
        """Finds each left entity's most probable counterparts.

        Args:
            left: The entities to match: a list of names, or a file with one per line. Default: every unpaired entity.
                Unless `right` is given, an entity in a known pair gets its known counterpart, with a score of 1.
            right: The candidates, in the same forms. Unknown names on either side are reported and left out.
            decoder: How candidates are ranked: `"nearest"` (cosine), `"csls"` (cosine, with a penalty for hubs) or
                `"sinkhorn"` (assuming that every entity on the smaller side has exactly one counterpart).
            top: The number of candidates to return for each entity, best first.
            min_score: Omit rows with a lower score. It requires `is_calibrated` or `raw`.
            one_to_one: Use each right entity at most once. A left entity whose best candidates are taken gets no row.
            raw: Return the decoder's score instead of the probability.
            explain: Add a column `because`, with the texts and matched neighbors that support each pair.

        Returns:
            Rows of `left, right, score`, in the order of `left`. The score is the probability that the pair is correct.
        """
        _check_options(decoder, min_score)
        top = as_count("top", top)
        if top > 1 and one_to_one:
            raise InputError(f"one_to_one returns one match for each entity, so top must be 1, not {top}")
        confidence = None if raw else self._check_and_get_confidence(min_score)
        space = self._build_embedding_space()
        unpaired_left_ids, unpaired_right_ids = space.unpaired_ids
        query_ids = unpaired_left_ids if left is None else self._read_entity_ids(left, "left")
        candidate_ids = unpaired_right_ids if right is None else self._read_entity_ids(right, "right")

        known_pairs = self._known_pairs[:0]
        if right is None:
            known_pairs = self._known_pairs[torch.isin(self._known_pairs[:, 0], query_ids)]
        matches = Matches(known_pairs, torch.ones(len(known_pairs)))

        unresolved_ids = query_ids[~torch.isin(query_ids, known_pairs[:, 0])]
        if not len(query_ids) or (len(unresolved_ids) and not len(candidate_ids)):
            exhausted_side = "right" if len(query_ids) else "left"
            log.warning("Nothing to match: every entity of the %s graph is in a known pair", exhausted_side)
        elif len(unresolved_ids):
            # The candidates are sorted, so that their input order cannot decide a tie.
            cosines = space.build_cosine_matrix(unresolved_ids, candidate_ids.sort().values)
            predicted = _predict_matches(cosines, decoder, top, one_to_one, confidence)
            matches = Matches(
                torch.cat([matches.pairs, predicted.pairs]), torch.cat([matches.scores, predicted.scores])
            )
        pairs, scores = matches.sort_by_query(query_ids, top).filter_by_score(min_score)

        rows = [Match(*names, score) for names, score in zip(self._get_names(pairs), scores.tolist(), strict=True)]
        table: Table[Any] = Table(Match, rows)
        if explain:
            summaries = map(summarize_explanation, self._explain_pairs(space, pairs, MAX_SUMMARY_ROWS))
            explained_rows = (ExplainedMatch(*row, summary) for row, summary in zip(rows, summaries, strict=True))
            table = Table(ExplainedMatch, explained_rows)
        table.min_score = min_score
        table.has_raw_scores = confidence is None
        return table

    @use_default_torch_modes()
    def explain(self, pair: Iterable[str], *, top: int = 10) -> Table[MatchedNeighbors]:
        """Lists the evidence for a pair: similar texts, and neighbors that are known pairs or each other's nearest.

        Args:
            pair: A left name and a right name. They need not be the same entity.
            top: The maximum number of rows.

        Returns:
            Rows of `left, right, left_relation, right_relation, known, score`, the strongest first. For texts, the
            relation columns hold their attributes, which are empty for names.
        """
        top = as_count("top", top)
        pairs, _ = self._graphs.lookup_ids(read_rows([pair], PAIRS, "pair"), SIDES, None)
        return Table(MatchedNeighbors, self._explain_pairs(self._build_embedding_space(), pairs, top)[0])

    @use_default_torch_modes()
    def evaluate(
        self,
        pairs: Source,
        *,
        decoder: str = "csls",
        candidates: str = "test",
        min_score: float | None = None,
        one_to_one: bool = False,
    ) -> dict[str, Any]:
        """Scores held-out pairs, from left to right. Ties take their mean rank, and an unknown name is a miss.

        Args:
            pairs: A file, rows of two names, a DataFrame, or a DBP15K or OpenEA directory for its test pairs.
            decoder: As for `match`.
            candidates: `"test"` ranks among the entities in `pairs`, as papers do. `"unpaired"` ranks among all that
                are in no known pair, which is harder, and also scores the result of `match` for all of them.
            min_score: Passed to that `match`.
            one_to_one: Passed to that `match`.

        Returns:
            `hits@1`, `hits@10` and `mrr`, the `decoder`, and the numbers of `pairs`, `unscored` and `candidates`.
            `seen` has the first three and `pairs` for the pairs of two trained entities, and `unseen` for the others.
            With `candidates="unpaired"`, there are also `matched`, `precision`, `recall` and `f1`, and
            `judged_precision`, which is the precision of the matches that have an entity in `pairs`.
        """
        _check_options(decoder, min_score)
        if candidates == "test" and (min_score is not None or one_to_one):
            raise InputError("min_score and one_to_one apply to precision and recall, so candidates must be 'unpaired'")
        confidence = None if min_score is None else self._check_and_get_confidence(min_score)
        ranked = self._rank_test_pairs(pairs, decoder, candidates)

        metrics = _summarize_ranks(ranked.ranks, ranked.num_unscored) or {}
        metrics |= {
            "decoder": decoder,
            "unscored": ranked.num_unscored,
            "candidates": len(ranked.cosines.columns),
            "seen": _summarize_ranks(ranked.ranks[ranked.is_seen], 0),
            "unseen": _summarize_ranks(ranked.ranks[~ranked.is_seen], ranked.num_unscored),
        }
        if candidates == "unpaired":
            matches = select_matches(ranked.cosines, decoder, 1, one_to_one, confidence).filter_by_score(min_score)
            metrics |= compute_match_metrics(matches.pairs, ranked.test_pairs, ranked.num_unscored)
        return metrics

    @use_default_torch_modes()
    def report(
        self,
        path: str | os.PathLike[str],
        test: Source | None = None,
        *,
        decoder: str = "csls",
        candidates: str = "test",
        title: str | None = None,
        overwrite: bool = False,
    ) -> None:
        """Writes one HTML page: the training curves, and Hits@1 by relation and by degree, compared with baselines.

        Args:
            path: A .html file.
            test: Held-out pairs, as for `evaluate`. Without them, the page has only the curves and the settings.
            decoder: As for `evaluate`.
            candidates: As for `evaluate`.
            title: The page's heading.
            overwrite: Replace the file if it exists.
        """
        _check_options(decoder, None)
        if test is None and (decoder, candidates) != ("csls", "test"):
            raise InputError("decoder and candidates apply to test pairs, and none were given")
        output_path = prepare_report_file(path, overwrite)
        breakdown = None
        if test is not None:
            breakdown = break_down_pairs(
                self._rank_test_pairs(test, decoder, candidates), self._graphs, self._known_pairs
            )
        summary = RunSummary(
            model_description="aligner",
            recipe_name=self.recipe_name,
            settings=dataclasses.asdict(self.recipe) | {"seed": self.seed},
            history=self.history,
            graphs={
                f"{side.title()} graph": GraphSummary.from_graph(self._graphs[side], self._num_trained_entities[side])
                for side in SIDES
            },
            known_pair_count=len(self._known_pairs),
        )
        write_report(output_path, summary, breakdown, title=title, test=test)

    def save(self, path: str | os.PathLike[str], *, overwrite: bool = False) -> None:
        """Writes a directory that `kgfast.load` opens. An existing run is replaced only with `overwrite`."""
        names: dict[str, list[str]] = {}
        tensors: dict[str, Tensor] = {}
        if self._text_matcher is not None:
            names |= self._text_matcher.export_names()
            tensors |= self._text_matcher.export_tensors()
        tensors["pairs"] = self._known_pairs
        tensors |= add_key_prefix("encoder", self._encoder_weights)
        tensors |= add_key_prefix("confidence", self._confidence_tensors)
        for side in SIDES:
            graph = self._graphs[side]
            names[f"{side}.entities"] = graph.entities.names
            names[f"{side}.relations"] = graph.relations.names
            names[f"{side}.waiting"] = list(chain.from_iterable(self._pending_triples[side]))
            tensors[f"{side}.triples"] = graph.triples
            tensors[f"{side}.vectors"] = self._embeddings[side]
        details = build_job_details(self.recipe, self.seed, self._input_digests)
        details |= {"recipe_name": self.recipe_name, "trained": self._num_trained_entities, "history": self.history}
        write_run(SavedRun(RUN_KIND, details, names, tensors, self._origin), Path(path), overwrite)

    def __repr__(self) -> str:
        fields = get_unverified_fields(self)
        return (
            f"Aligner({len(fields._graphs.left.entities):,} left entities, "
            f"{len(fields._graphs.right.entities):,} right entities, {len(fields._known_pairs):,} known pairs)"
        )

    def _read_entity_ids(self, source: Source, side: str) -> Tensor:
        """Returns the ids of the distinct names in `source`, in input order, and warns about unknown names."""
        entity_ids, _ = self._graphs.lookup_ids(read_names(source, side), (side,), "are left out")
        return entity_ids[:, 0]

    def _get_names(self, pairs: Tensor) -> list[tuple[str, str]]:
        left_names = self._graphs.left.entities.names
        right_names = self._graphs.right.entities.names
        return [(left_names[left_id], right_names[right_id]) for left_id, right_id in pairs.tolist()]

    def _explain_pairs(self, space: EmbeddingSpace, pairs: Tensor, top: int) -> list[list[MatchedNeighbors]]:
        """Returns up to `top` rows for each pair. Texts come first, but leave a third of the rows for neighbors."""
        neighbor_explanations = explain_by_neighbors(self._graphs, space, self._get_confidence(), pairs, top)
        if self._text_matcher is None:
            return neighbor_explanations
        explanations = []
        for names, neighbor_rows in zip(self._get_names(pairs), neighbor_explanations, strict=True):
            max_text_rows = top - min(len(neighbor_rows), top // 3)
            text_rows = self._text_matcher.explain_pair(*names)[:max_text_rows]
            explanations.append((text_rows + neighbor_rows)[:top])
        return explanations

    def _compute_embeddings(self, graphs: GraphPair) -> dict[str, Tensor]:
        """Runs the trained encoder on `graphs`, which may have more entities and triples than it was trained on."""
        if not self._encoder_weights:
            return {side: self._embeddings[side].new_zeros(len(graphs[side].entities), 1) for side in SIDES}
        with use_seed(0, torch.device("cpu")):  # initialization must not change the caller's random state
            encoder = self.recipe.build_encoder(graphs)
        encoder.load_weights(self._encoder_weights, graphs, [self._num_trained_entities[side] for side in SIDES])
        encoder.to(self._embeddings["left"].device)
        training_pairs = self._known_pairs if self._text_matcher is None else self._text_matcher.training_pairs
        embeddings = encoder.compute_embeddings(encoder.build_hops(graphs, training_pairs))
        return dict(zip(SIDES, embeddings.tensor_split([len(graphs.left.entities)]), strict=True))

    def _rank_test_pairs(self, source: Source, decoder: str, candidates: str) -> RankedPairs:
        if candidates not in ("test", "unpaired"):
            raise InputError(f"candidates must be 'test' or 'unpaired', not {candidates!r}")
        rows = read_pairs(source, self._graphs, test=True)
        test_pairs, num_unscored = self._graphs.lookup_ids(rows, SIDES, "count as misses")
        test_pairs = test_pairs.unique(dim=0)  # sorted, so that the input order cannot change the rounding of a sum
        num_leaked = count_common_pairs(test_pairs, self._known_pairs)
        if num_leaked:
            log.warning(
                "%d of the %d test pairs were trained on, which inflates the metrics", num_leaked, len(test_pairs)
            )

        space = self._build_embedding_space()
        left_ids, right_ids = test_pairs.T
        if candidates == "unpaired":
            left_ids = torch.cat([space.unpaired_ids[0], left_ids])
            right_ids = torch.cat([space.unpaired_ids[1], right_ids])
        cosines = space.build_cosine_matrix(left_ids.unique(), right_ids.unique())
        ranks = rank_pairs(cosines, test_pairs, decoder)
        is_seen = (test_pairs < torch.tensor([self._num_trained_entities[side] for side in SIDES])).all(1)
        return RankedPairs(test_pairs, ranks, is_seen, num_unscored, num_leaked, cosines, decoder)

    def _build_embedding_space(self) -> EmbeddingSpace:
        """Returns the embeddings, with the text matcher's score bonus if there is one."""
        bonus = None
        confidence = None if self._text_matcher is None else self._get_confidence()
        if confidence is not None and confidence.bonuses is not None:
            bonus = ScoreBonus(confidence.pairs[:, 0].contiguous(), confidence.pairs[:, 1], confidence.bonuses)
        left = self._embeddings["left"]
        right = self._embeddings["right"]
        return EmbeddingSpace(self._graphs, left, right, self._known_pairs, self.recipe.csls_neighbors, bonus)

    def _get_confidence(self) -> Confidence | None:
        """Returns the cached confidence, fitting it on first use, or None if the aligner is not calibrated."""
        if self._confidence_tensors:
            return Confidence.from_tensors(self._confidence_tensors)
        if self._text_matcher is not None:
            confidence = self._text_matcher.compute_confidence(self._graphs, self._known_pairs)
        elif self.is_calibrated:
            remedy = "that memory is for the confidence model, which `match` skips with --raw (raw=True)"
            require_memory(_CONFIDENCE_BYTES_PER_TRIPLE * self._graphs.num_triples, torch.device("cpu"), remedy)
            confidence = fit_confidence(self._graphs, self._known_pairs)
        else:
            return None
        self._confidence_tensors.update(confidence.as_tensors())
        return confidence

    def _check_and_get_confidence(self, min_score: float | None) -> Confidence | None:
        """Like `_get_confidence`, but an uncalibrated aligner rejects a `min_score`, and otherwise warns."""
        if not self.is_calibrated:
            requirement = (
                f"calibration requires {MIN_CALIBRATION_PAIRS} known pairs that share no entity with another pair"
            )
            if min_score is not None:
                raise InputError(
                    f"--min-score (min_score) needs confidences, and this aligner has none: {requirement}. "
                    "Align with more pairs, or run `match` with --raw (raw=True) to filter by the decoder's scores"
                )
            log.warning("The scores are the decoder's raw scores, not confidences: %s", requirement)
        return self._get_confidence()


def restore_aligner(run: SavedRun, device: torch.device) -> Aligner:
    """Returns the aligner that `Aligner.save` wrote, with its embeddings on `device`."""
    text_matcher = None
    if "text.taught" in run.tensors:
        from kgfast.alignment.text.text_matcher import TextMatcher  # deferred: SciPy is slow to import

        text_matcher = TextMatcher.from_saved_run(run)
    recipe_name = run.details["recipe_name"]
    encoder_weights = select_by_prefix("encoder", run.tensors)
    return Aligner(
        _graphs=GraphPair(_restore_graph(run, "left"), _restore_graph(run, "right")),
        _known_pairs=run.tensors["pairs"],
        _embeddings={side: run.tensors[f"{side}.vectors"].to(device) for side in SIDES},
        _encoder_weights={
            name: move_to_device(weight, torch.device("cpu")) for name, weight in encoder_weights.items()
        },
        _confidence_tensors=select_by_prefix("confidence", run.tensors),
        _text_matcher=text_matcher,
        _num_trained_entities=run.details["trained"],
        _pending_triples={side: group_into_triples(run.names[f"{side}.waiting"]) for side in SIDES},
        _input_digests=run.details["data"],
        recipe_name=recipe_name,
        recipe=dataclasses.replace(ALIGNMENT_RECIPES[recipe_name], **run.details["recipe"]),
        seed=run.details["seed"],
        history=run.details["history"],
        _origin=run.origin,
    )


def _restore_graph(run: SavedRun, side: str) -> KnowledgeGraph:
    entities = Vocabulary(run.names[f"{side}.entities"])
    relations = Vocabulary(run.names[f"{side}.relations"])
    return KnowledgeGraph(entities, relations, run.tensors[f"{side}.triples"])


def _predict_matches(
    cosines: CosineMatrix, decoder: str, top: int, one_to_one: bool, confidence: Confidence | None
) -> Matches:
    """Calls `select_matches` if its result fits in memory, and warns about the left entities that get no match."""
    num_queries = len(cosines.rows)
    require_memory(_BYTES_PER_MATCH * num_queries * min(top, len(cosines.columns)), torch.device("cpu"), "lower top")
    matches = select_matches(cosines, decoder, top, one_to_one, confidence)
    if one_to_one and len(matches.pairs) < num_queries:
        log.warning(
            "%s of the %s left entities get no row, because their best candidates were assigned to other entities",
            f"{num_queries - len(matches.pairs):,}",
            f"{num_queries:,}",
        )
    return matches


def _summarize_ranks(ranks: Tensor, num_unscored: int) -> dict[str, Any] | None:
    """Returns the ranking metrics and the number of pairs, or None if there are no pairs."""
    num_pairs = len(ranks) + num_unscored
    if not num_pairs:
        return None
    return compute_rank_metrics(ranks, num_unscored) | {"pairs": num_pairs}


def _check_options(decoder: str, min_score: float | None) -> None:
    if decoder not in MATCH_DECODERS:
        raise InputError(f"decoder must be one of {', '.join(MATCH_DECODERS)}, not {decoder!r}")
    if min_score is not None and math.isnan(min_score):
        raise InputError("min_score must be a number, not nan")
