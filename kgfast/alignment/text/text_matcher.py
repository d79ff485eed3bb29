"""The text component of an aligner: it weights the attributes, proposes pairs, and explains a pair by its texts."""

import dataclasses
import hashlib
import json
from bisect import bisect_left
from itertools import chain

import torch
from torch import Tensor
from torch.nn.functional import normalize, pad

from kgfast.alignment.confidence import Confidence
from kgfast.alignment.explanations import MatchedNeighbors
from kgfast.alignment.graph_pair import SIDES, GraphPair
from kgfast.alignment.neighbor_overlap import are_edges_mirrored
from kgfast.alignment.pair_keys import count_common_pairs, encode_pairs
from kgfast.alignment.text.decoy_calibration import calibrate_probabilities
from kgfast.alignment.text.propagation import ScoredPairs, TextPropagation, TextVectors, match_by_text
from kgfast.alignment.text.text_embeddings import TextModel, center_embeddings, embed_entities, update_embeddings
from kgfast.alignment.text.text_features import (
    MIN_PAIRS_FOR_WEIGHTS,
    AttributeText,
    AttributeWeights,
    TextCorpus,
    collect_texts,
    compute_significant_mean,
    match_texts,
)
from kgfast.data.insertion import group_into_triples
from kgfast.data.values import Values
from kgfast.errors import log
from kgfast.storage.saved_run import SavedRun, add_key_prefix, select_by_prefix
from kgfast.train.checkpoints import compute_digest

_MIN_SEED_LOG_ODDS = 3.0  # for a text match that is used to estimate the attribute weights
_MIN_PSEUDO_LABEL_LOG_ODDS = 2.0  # for a pair that the encoder is trained on

_BONUS_WEIGHT = 0.25  # of a pair's propagation score and belief, relative to the cosine of its trained embeddings
_CERTAINTY_EXPONENT = 8

# Unless the edges confirm the text matches, text is used only if enough entities have a very similar candidate.
_SIMILAR_COSINE = 0.6
_SIMILAR_COSINE_IF_EDGES_DISAGREE = 0.8
_REQUIRED_SIMILAR_FRACTION = 0.003  # of the smaller graph's entities
_MAX_REQUIRED_SIMILAR_COUNT = 50

_MIN_EXPLANATION_SIMILARITY = 0.4
_MAX_EXPLAINED_VALUES = 100  # per entity


@dataclasses.dataclass(frozen=True, kw_only=True)
class TextMatcher:
    """The text data and parameters that an aligner keeps. Each dictionary has an entry for each side."""

    values: dict[str, Values]
    weights: AttributeWeights
    text_embeddings: dict[str, Tensor]  # empty without a text model
    training_pairs: Tensor  # the known and the pseudo-labeled pairs that the encoder is trained on

    @classmethod
    def fit(
        cls, graphs: GraphPair, values: dict[str, Values], known_pairs: Tensor, text_model: TextModel | None
    ) -> "tuple[TextMatcher, Confidence] | None":
        """Returns a matcher and the confidence of its candidates, or None if the texts do not identify entities."""
        embeddings = {}
        if text_model is not None:
            embeddings = embed_entities(text_model, {side: graphs[side].entities.names for side in SIDES}, values)
            if _are_embeddings_uninformative(embeddings, known_pairs):
                log.warning("The text model scores the known pairs no higher than random pairs, so it is not used")
                embeddings = {}

        corpus = TextCorpus.from_graphs(graphs, values)
        weights = _choose_weights(graphs, corpus, embeddings, known_pairs)
        if weights is None:
            return None

        candidates, confidence = _score_candidates(graphs, corpus, weights, embeddings, known_pairs)
        pseudo_labels = candidates.pairs[candidates.log_odds > _MIN_PSEUDO_LABEL_LOG_ODDS]
        training_pairs = _drop_isolated_entities(graphs, torch.cat([known_pairs, pseudo_labels]).unique(dim=0))
        matcher = cls(values=values, weights=weights, text_embeddings=embeddings, training_pairs=training_pairs)
        return matcher, confidence

    def compute_confidence(self, graphs: GraphPair, known_pairs: Tensor) -> Confidence:
        """Scores the candidates again with the fitted weights, for graphs that have been extended."""
        corpus = TextCorpus.from_graphs(graphs, self.values)
        _, confidence = _score_candidates(graphs, corpus, self.weights, self.text_embeddings, known_pairs)
        return confidence

    def replace_values(
        self, graphs: GraphPair, values: dict[str, Values], text_model: TextModel | None
    ) -> "TextMatcher":
        """Returns a matcher for the extended `graphs` and their `values`. Only new and changed texts are embedded."""
        if not self.text_embeddings:
            if text_model is not None:
                log.warning("--text-model (text_model) is ignored, as the run was aligned without a text model")
            return dataclasses.replace(self, values=values)
        changed_names = {}
        for side in SIDES:
            changed_rows = set(values[side].rows) ^ set(self.values[side].rows)
            changed_names[side] = {row[0] for row in changed_rows}
        embeddings = update_embeddings(text_model, graphs, values, self.text_embeddings, changed_names)
        return dataclasses.replace(self, values=values, text_embeddings=embeddings)

    def explain_pair(self, left_name: str, right_name: str) -> list[MatchedNeighbors]:
        """Returns the two entities' similar texts, with their attributes in the relation columns."""
        text_matches = match_texts(self._get_texts("left", left_name), self._get_texts("right", right_name))
        return [
            MatchedNeighbors(
                left=match.left_text,
                right=match.right_text,
                left_relation=match.left_attribute,
                right_relation=match.right_attribute,
                known=False,
                score=match.similarity,
            )
            for match in text_matches
            if match.similarity >= _MIN_EXPLANATION_SIMILARITY
        ]

    def _get_texts(self, side: str, name: str) -> list[AttributeText]:
        """Returns an entity's texts, except those of attributes with weight 0."""
        # The rows are sorted, and `name + "\0"` is the first string after `name`.
        rows = self.values[side].rows
        start = bisect_left(rows, (name,))
        stop = bisect_left(rows, (f"{name}\0",))
        entity_values = [row[1:] for row in rows[start:stop][:_MAX_EXPLAINED_VALUES]]
        return [text for text in collect_texts(name, entity_values) if self.weights[side].get(text.attribute) != 0]

    def compute_digest(self) -> str:
        """Returns a hash that identifies the text input of a training job."""
        embedding_digests = [compute_digest(embeddings) for embeddings in self.text_embeddings.values()]
        content = [self.export_names(), self.training_pairs.tolist(), embedding_digests]
        return hashlib.sha256(json.dumps(content).encode()).hexdigest()

    def export_names(self) -> dict[str, list[str]]:
        """Returns the lists of strings under their keys in a saved run."""
        names = {f"{side}.values": list(chain.from_iterable(self.values[side].rows)) for side in SIDES}
        return names | {f"{side}.attributes": list(self.weights[side]) for side in SIDES}

    def export_tensors(self) -> dict[str, Tensor]:
        """Returns the tensors under their keys in a saved run."""
        weights = {side: torch.tensor(list(self.weights[side].values()), dtype=torch.float64) for side in SIDES}
        tensors = {"taught": self.training_pairs}
        tensors |= add_key_prefix("weights", weights)
        tensors |= add_key_prefix("meanings", self.text_embeddings)
        return add_key_prefix("text", tensors)

    @classmethod
    def from_saved_run(cls, run: SavedRun) -> "TextMatcher":
        tensors = select_by_prefix("text", run.tensors)
        return cls(
            values={side: Values(group_into_triples(run.names[f"{side}.values"])) for side in SIDES},
            weights={
                side: dict(zip(run.names[f"{side}.attributes"], tensors[f"weights.{side}"].tolist(), strict=True))
                for side in SIDES
            },
            text_embeddings=select_by_prefix("meanings", tensors),
            training_pairs=tensors["taught"],
        )


def _are_embeddings_uninformative(embeddings: dict[str, Tensor], known_pairs: Tensor) -> bool:
    """Returns whether there are enough known pairs to test, and they are no more similar than wrong pairs."""
    if len(known_pairs) < MIN_PAIRS_FOR_WEIGHTS:
        return False
    left = center_embeddings(embeddings["left"])[known_pairs[:, 0]]
    right = center_embeddings(embeddings["right"])[known_pairs[:, 1]]
    wrong_right = right.roll(len(right) // 2, 0)
    margins = (left * (right - wrong_right)).sum(1)
    return compute_significant_mean(margins) == 0


def _build_vectors(corpus: TextCorpus, weights: AttributeWeights, embeddings: dict[str, Tensor]) -> TextVectors:
    tf_idf = (corpus.build_entity_vectors("left", weights), corpus.build_entity_vectors("right", weights))
    if not embeddings:
        return TextVectors(tf_idf, None)
    return TextVectors(tf_idf, (center_embeddings(embeddings["left"]), center_embeddings(embeddings["right"])))


def _build_shuffled_vectors(
    corpus: TextCorpus, weights: AttributeWeights, embeddings: dict[str, Tensor]
) -> TextVectors:
    """Returns vectors in which the right graph's words, and each column of its text embeddings, are shuffled."""
    vectors = _build_vectors(corpus.shuffle_right_words(), weights, embeddings)
    if vectors.embeddings is None:
        return vectors
    left, right = vectors.embeddings
    permutations = torch.rand(right.shape, generator=torch.Generator().manual_seed(0)).argsort(0)
    return vectors._replace(embeddings=(left, normalize(right.gather(0, permutations))))


def _score_candidates(
    graphs: GraphPair, corpus: TextCorpus, weights: AttributeWeights, embeddings: dict[str, Tensor], known_pairs: Tensor
) -> tuple[ScoredPairs, Confidence]:
    """Returns the propagation's candidates, and the confidence of those and of the known pairs."""
    propagation = TextPropagation(graphs, _build_vectors(corpus, weights, embeddings), known_pairs)
    candidates = propagation.result
    probabilities = calibrate_probabilities(propagation, _build_shuffled_vectors(corpus, weights, embeddings))

    known_padding = (len(known_pairs), 0)
    pairs = torch.cat([known_pairs, candidates.pairs])
    probabilities = pad(probabilities, known_padding, value=1)
    bonuses = _BONUS_WEIGHT * pad(candidates.scores + candidates.log_odds.sigmoid(), known_padding)
    # This term is negligible unless a pair is nearly certain, and then keeps the trained embeddings from overruling it.
    bonuses += probabilities**_CERTAINTY_EXPONENT

    order = encode_pairs(pairs).argsort()
    return candidates, Confidence(pairs[order], probabilities[order], bonuses[order])


def _choose_weights(
    graphs: GraphPair, corpus: TextCorpus, embeddings: dict[str, Tensor], known_pairs: Tensor
) -> AttributeWeights | None:
    """Returns the attribute weights from the first source that works, or None if text is not to be used.

    1. The known pairs, if there are enough.
    2. The text matches by reliable attributes, which are words and keys.
    3. With too few known pairs, the text matches by all attributes. Ids may be equal by coincidence, so the edges must
       confirm these matches.
    """
    has_enough_pairs = len(known_pairs) >= MIN_PAIRS_FOR_WEIGHTS
    if has_enough_pairs:
        known_pair_weights = corpus.estimate_weights(known_pairs)
        if _has_weight_on_both_sides(known_pair_weights) or embeddings:
            return known_pair_weights

    reliable_weights = corpus.select_reliable_attributes()
    weights = _refine_weights(graphs, corpus, embeddings, known_pairs, reliable_weights, requires_mirrored_edges=False)
    if weights is not None or has_enough_pairs:
        return weights

    uniform_weights = corpus.make_uniform_weights()
    return _refine_weights(graphs, corpus, embeddings, known_pairs, uniform_weights, requires_mirrored_edges=True)


def _refine_weights(
    graphs: GraphPair,
    corpus: TextCorpus,
    embeddings: dict[str, Tensor],
    known_pairs: Tensor,
    initial_weights: AttributeWeights,
    *,
    requires_mirrored_edges: bool,
) -> AttributeWeights | None:
    """Matches by text with `initial_weights`, and estimates weights from the *seed pairs*: the most probable matches.

    Returns None if the matches are not credible.
    """
    if not _has_weight_on_both_sides(initial_weights) and not embeddings:
        return None
    # The known pairs are withheld, so that they can test the result.
    candidates = match_by_text(_build_vectors(corpus, initial_weights, embeddings), known_pairs[:0])
    seed_pairs = candidates.pairs[candidates.log_odds > _MIN_SEED_LOG_ODDS]
    testable_pairs = seed_pairs[torch.isin(seed_pairs[:, 0], known_pairs[:, 0])]
    if 2 * count_common_pairs(testable_pairs, known_pairs) < len(testable_pairs):
        return None

    is_mirrored = are_edges_mirrored(graphs, seed_pairs)
    edges_disagree = is_mirrored is False  # None means that there are too few edges to decide
    if not is_mirrored:
        min_cosine = _SIMILAR_COSINE_IF_EDGES_DISAGREE if edges_disagree else _SIMILAR_COSINE
        if requires_mirrored_edges or not _has_enough_similar_entities(graphs, candidates, min_cosine):
            return None
    if edges_disagree:
        log.warning("Entities with matching texts have different neighbors in the two graphs; check some matches")

    # An attribute that was excluded stays at 0 if the seed pairs have too few of its texts for an estimate.
    estimated_weights = corpus.estimate_weights(seed_pairs)
    weights = {}
    for side in SIDES:
        excluded = {attribute: 0.0 for attribute, weight in initial_weights[side].items() if not weight}
        weights[side] = excluded | estimated_weights[side]
    return weights if _has_weight_on_both_sides(weights) else initial_weights


def _has_enough_similar_entities(graphs: GraphPair, candidates: ScoredPairs, min_cosine: float) -> bool:
    similar_left_ids = candidates.pairs[candidates.text_cosines > min_cosine, 0].unique()
    num_entities = min(len(graphs.left.entities), len(graphs.right.entities))
    required_count = min(max(_REQUIRED_SIMILAR_FRACTION * num_entities, 1), _MAX_REQUIRED_SIMILAR_COUNT)
    return len(similar_left_ids) >= required_count


def _has_weight_on_both_sides(weights: AttributeWeights) -> bool:
    return all(any(side_weights.values()) for side_weights in weights.values())


def _drop_isolated_entities(graphs: GraphPair, pairs: Tensor) -> Tensor:
    """Returns the `pairs` in which both entities have a triple."""
    left_has_triple = torch.isin(pairs[:, 0], graphs.left.triples[:, ::2])
    right_has_triple = torch.isin(pairs[:, 1], graphs.right.triples[:, ::2])
    return pairs[left_has_triple & right_has_triple]
