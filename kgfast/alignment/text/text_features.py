"""TF-IDF vectors of entities' names and values.

A text is transliterated to Latin letters. Its features are its words, its character trigrams, and the trigrams of its
consonants, which most transliterations preserve. An entity's vector is the sum of its texts' vectors, each weighted by
its attribute. The two graphs' attributes need not have the same names.

An entity's name is treated as one more attribute. A *code* is a text without spaces that has a digit, such as an id
or a product number. An attribute's codes are weighted separately from its other texts.
"""

import random
import re
from collections import Counter, defaultdict
from functools import cached_property
from itertools import chain, count
from typing import NamedTuple

import numpy as np
import torch
from anyascii import anyascii
from torch import Tensor

from kgfast.alignment.graph_pair import SIDES, GraphPair
from kgfast.alignment.sparse import CsrMatrix, build_csr_matrix, compute_dot_products, normalize_rows
from kgfast.alignment.text.identifiers import are_serial_numbers, are_shared_keys
from kgfast.data.knowledge_graph import extract_local_name
from kgfast.data.values import Values

AttributeWeights = dict[str, dict[str, float]]  # by side, and then by attribute

NAME_ATTRIBUTE = ""
CODE_SUFFIX = " (code)"  # appended to the attribute of a code
MIN_PAIRS_FOR_WEIGHTS = 10

_MAX_TEXT_LENGTH = 1000  # characters; the rest is ignored
_MAX_PAIRS_FOR_WEIGHTS = 20_000
_MIN_WEIGHT = 0.02
_NUM_STANDARD_ERRORS = 3  # by which a weight must exceed `_MIN_WEIGHT`
_SMOOTHING_DIVISOR = 5  # normalization adds (largest text weight / this) ** 2 to each entity's squared norm

# Merges consonants that sound similar, and deletes vowels and semivowels.
_PHONETIC_TABLE = str.maketrans("lvcqzxjgdp", "rbkksssktb", "aeiouyhw")
_CODE_PATTERN = re.compile(r"\S*\d\S*")
_NUMBERED_NAME_PATTERN = re.compile(r"\w+[ -]\d+")  # `row_12`, whose underscore has become a space


class AttributeText(NamedTuple):
    attribute: str
    text: str


class TextMatch(NamedTuple):
    left_text: str
    right_text: str
    left_attribute: str
    right_attribute: str
    similarity: float


def _extract_trigrams(text: str) -> set[str]:
    return {text[start : start + 3] for start in range(len(text) - 2)}


def extract_features(text: str) -> set[str]:
    """Returns the character trigrams, the phonetic trigrams (prefixed with `~`) and the words (prefixed with `#`)."""
    ascii_text = anyascii(text[:_MAX_TEXT_LENGTH]).lower()
    tokens = re.findall(r"[a-z0-9]+", ascii_text)
    features = _extract_trigrams(f" {' '.join(tokens)} ")

    consonants = "".join(tokens).translate(_PHONETIC_TABLE)
    consonants = re.sub(r"(.)\1+", r"\1", consonants)  # without repeats
    features.update(f"~{trigram}" for trigram in _extract_trigrams(consonants))

    # Punctuation within a word is deleted, because `PS-LX350` and `PSLX350` are the same product code.
    words = (re.sub(r"[^a-z0-9]", "", word) for word in ascii_text.split())
    features.update(f"#{word}" for word in words if word)
    return features


def _extract_label(name: str) -> str:
    """Returns the readable part of an entity's name: the last segment of an IRI, and nothing for a blank node."""
    if name.startswith("_:"):
        return ""
    is_iri = ":" in name and " " not in name
    label = extract_local_name(name) if is_iri else name
    return label.replace("_", " ")


def collect_texts(name: str, values: list[tuple[str, str]]) -> list[AttributeText]:
    """Returns an entity's label and its `(attribute, text)` values, with `CODE_SUFFIX` on the attributes of codes."""
    texts = []
    label = _extract_label(name)
    if label:
        is_code = _CODE_PATTERN.fullmatch(label) or _NUMBERED_NAME_PATTERN.fullmatch(label)
        texts.append(AttributeText(NAME_ATTRIBUTE + CODE_SUFFIX if is_code else NAME_ATTRIBUTE, label))
    for attribute, text in values:
        texts.append(AttributeText(attribute + CODE_SUFFIX if _CODE_PATTERN.fullmatch(text) else attribute, text))
    return texts


class _GraphTexts(NamedTuple):
    """The `T` texts of one graph."""

    texts: list[str]
    entity_ids: Tensor  # [T]
    attribute_ids: Tensor  # [T]: indices into `attributes`
    attributes: list[str]
    num_entities: int

    @classmethod
    def from_values(cls, entity_names: list[str], values: Values) -> "_GraphTexts":
        values_by_name = values.group_by_name()
        attribute_vocabulary: dict[str, int] = {}
        texts = []
        entity_ids = []
        attribute_ids = []
        for entity_id, name in enumerate(entity_names):
            for attribute, text in collect_texts(name, values_by_name.get(name, [])):
                texts.append(text)
                entity_ids.append(entity_id)
                attribute_ids.append(attribute_vocabulary.setdefault(attribute, len(attribute_vocabulary)))
        return cls(
            texts=texts,
            entity_ids=torch.tensor(entity_ids, dtype=torch.int64),
            attribute_ids=torch.tensor(attribute_ids, dtype=torch.int64),
            attributes=list(attribute_vocabulary),
            num_entities=len(entity_names),
        )

    def group_by_attribute(self) -> dict[str, set[str]]:
        """Returns each attribute's distinct case-folded texts."""
        groups = defaultdict(set)
        for attribute_id, text in zip(self.attribute_ids.tolist(), self.texts, strict=True):
            groups[self.attributes[attribute_id]].add(text.casefold())
        return groups

    def expand_weights(self, weights: dict[str, float]) -> Tensor:
        """Returns `[T]`: the weight of each text's attribute.

        An attribute that is not in `weights` gets the lowest nonzero weight, or 0 if it holds codes.
        """
        lowest_weight = min((weight for weight in weights.values() if weight), default=0.0)
        attribute_weights = [
            weights.get(attribute, 0.0 if attribute.endswith(CODE_SUFFIX) else lowest_weight)
            for attribute in self.attributes
        ]
        return torch.tensor(attribute_weights)[self.attribute_ids]

    def shuffle_words(self) -> "_GraphTexts":
        """Returns texts whose words are permuted among the texts of the same attribute, position by position.

        A word that occurs only once represents the words that have not been seen, and becomes a random string.
        """
        rng = random.Random(0)
        attribute_ids = self.attribute_ids.tolist()
        tokenized_texts = [text[:_MAX_TEXT_LENGTH].split() for text in self.texts]
        word_counts = Counter(chain.from_iterable(tokenized_texts))

        word_pools = defaultdict(list)
        for attribute_id, words in zip(attribute_ids, tokenized_texts, strict=True):
            for position, word in enumerate(words):
                replacement = word if word_counts[word] > 1 else rng.randbytes(len(word) // 2 + 1).hex()
                word_pools[attribute_id, position].append(replacement)
        for pool in word_pools.values():
            rng.shuffle(pool)

        shuffled_texts = [
            " ".join(word_pools[attribute_id, position].pop() for position in range(len(words)))
            for attribute_id, words in zip(attribute_ids, tokenized_texts, strict=True)
        ]
        return self._replace(texts=shuffled_texts)


class TextCorpus:
    """The texts of both graphs, with one feature vocabulary."""

    def __init__(self, graph_texts: dict[str, _GraphTexts]) -> None:
        self._graph_texts = graph_texts

    @classmethod
    def from_graphs(cls, graphs: GraphPair, values: dict[str, Values]) -> "TextCorpus":
        return cls({side: _GraphTexts.from_values(graphs[side].entities.names, values[side]) for side in SIDES})

    def shuffle_right_words(self) -> "TextCorpus":
        """Returns a corpus in which any similarity between a left and a right entity is a coincidence."""
        return TextCorpus({"left": self._graph_texts["left"], "right": self._graph_texts["right"].shuffle_words()})

    @cached_property
    def _text_vectors(self) -> dict[str, CsrMatrix]:
        """For each side, `[texts, features]`: unit rows, in which a feature weighs its inverse document frequency."""
        feature_ids = defaultdict[str, int](count().__next__)
        rows = {}
        columns = {}
        for side, graph in self._graph_texts.items():
            # Features are sorted, because a set's order would change the rounding from one process to the next.
            ids_by_text = [
                np.fromiter(map(feature_ids.__getitem__, sorted(extract_features(text))), np.int32)
                for text in graph.texts
            ]
            rows[side] = np.repeat(np.arange(len(ids_by_text)), [len(ids) for ids in ids_by_text])
            columns[side] = np.concatenate([np.zeros(0, np.int32), *ids_by_text])

        num_texts = sum(len(graph.texts) for graph in self._graph_texts.values())
        document_frequency = np.bincount(np.concatenate(list(columns.values())), minlength=len(feature_ids))
        idf = np.log1p(num_texts / document_frequency)

        vectors = {}
        for side, graph in self._graph_texts.items():
            shape = (len(graph.texts), len(feature_ids))
            vectors[side] = normalize_rows(build_csr_matrix(rows[side], columns[side], idf[columns[side]], shape))
        return vectors

    def build_entity_vectors(self, side: str, weights: AttributeWeights) -> CsrMatrix:
        """Returns `[entities, features]`. The dot product of a left row and a right row is their *text cosine*."""
        return self._sum_text_vectors(side, self._graph_texts[side].expand_weights(weights[side]))

    def _sum_text_vectors(self, side: str, text_weights: Tensor) -> CsrMatrix:
        """Returns each entity's normalized weighted sum. An entity with only low weights gets a norm below 1."""
        graph = self._graph_texts[side]
        num_texts = len(graph.texts)
        entity_to_text = build_csr_matrix(
            graph.entity_ids, range(num_texts), text_weights, (graph.num_entities, num_texts)
        )
        max_weight = float(text_weights.max()) if num_texts else 0
        smoothing = (max_weight / _SMOOTHING_DIVISOR) ** 2 + 1e-12
        return normalize_rows(entity_to_text @ self._text_vectors[side], smoothing)

    def make_uniform_weights(self) -> AttributeWeights:
        return {side: dict.fromkeys(graph.attributes, 1.0) for side, graph in self._graph_texts.items()}

    def select_reliable_attributes(self) -> AttributeWeights:
        """Returns weight 1 for codes that are keys and for other texts that are not serial numbers, and otherwise 0."""
        groups = {side: graph.group_by_attribute() for side, graph in self._graph_texts.items()}
        weights: AttributeWeights = {side: {} for side in SIDES}
        for side, other_side in zip(SIDES, reversed(SIDES), strict=True):
            other_codes = {
                text
                for attribute, texts in groups[other_side].items()
                if attribute.endswith(CODE_SUFFIX)
                for text in texts
            }
            for attribute, texts in groups[side].items():
                if attribute.endswith(CODE_SUFFIX):
                    weights[side][attribute] = float(are_shared_keys(texts, other_codes))
                else:
                    weights[side][attribute] = float(not are_serial_numbers(texts))
        return weights

    def estimate_weights(self, pairs: Tensor) -> AttributeWeights:
        """Returns how much more similar each attribute's texts are to their entities' counterparts than to others.

        The counterparts are given by `pairs`. An attribute with too few texts in those is omitted.
        """
        generator = torch.Generator().manual_seed(0)
        pairs = pairs[torch.randperm(len(pairs), generator=generator)[:_MAX_PAIRS_FOR_WEIGHTS]]
        return {
            "left": self._estimate_side_weights("left", "right", pairs, generator),
            "right": self._estimate_side_weights("right", "left", pairs.flip(1), generator),
        }

    def _estimate_side_weights(
        self, side: str, other_side: str, pairs: Tensor, generator: torch.Generator
    ) -> dict[str, float]:
        """`pairs` is `[P, 2]`, with the entities of `side` in its first column."""
        graph = self._graph_texts[side]
        text_vectors = self._text_vectors[side]
        other_vectors = self._sum_text_vectors(other_side, torch.ones(len(self._graph_texts[other_side].texts)))

        # Select the texts of paired entities, grouped by attribute and in random order within an attribute.
        counterpart = torch.full((graph.num_entities,), -1).scatter_reduce_(0, pairs[:, 0], pairs[:, 1], "amax")
        text_index = (counterpart[graph.entity_ids] >= 0).nonzero()[:, 0]
        text_index = text_index[torch.randperm(len(text_index), generator=generator)]
        attribute_ids, order = graph.attribute_ids[text_index].sort(stable=True)
        text_index = text_index[order]

        # A text's negative is the previous text's counterpart. As that has the same attribute, it has the same type.
        positive_ids = counterpart[graph.entity_ids[text_index]]
        negative_ids = positive_ids.roll(1)
        positive_cosines = compute_dot_products(text_vectors, other_vectors, torch.stack([text_index, positive_ids], 1))
        negative_cosines = compute_dot_products(text_vectors, other_vectors, torch.stack([text_index, negative_ids], 1))

        text_counts = attribute_ids.bincount(minlength=len(graph.attributes)).tolist()
        margins_by_attribute = (positive_cosines - negative_cosines).split(text_counts)
        return {
            attribute: compute_significant_mean(margins)
            for attribute, margins in zip(graph.attributes, margins_by_attribute, strict=True)
            if len(margins) >= MIN_PAIRS_FOR_WEIGHTS
        }


def compute_significant_mean(margins: Tensor) -> float:
    """Returns the mean of `margins`, or 0 if it is not significantly above `_MIN_WEIGHT`."""
    lower_bound = margins.mean() - _NUM_STANDARD_ERRORS * margins.std() / len(margins) ** 0.5
    return round(float(margins.mean()), 3) if lower_bound > _MIN_WEIGHT else 0.0


def match_texts(left_texts: list[AttributeText], right_texts: list[AttributeText]) -> list[TextMatch]:
    """Pairs each left text with the right text whose feature set has the highest cosine with its own.

    The result is sorted by descending similarity, to one decimal, and then with longer texts first.
    """
    if not right_texts:
        return []
    right_feature_sets = [extract_features(right.text) for right in right_texts]
    text_matches = []
    for left in left_texts:
        left_features = extract_features(left.text)
        similarities = [
            len(left_features & right_features) / max(len(left_features) * len(right_features), 1) ** 0.5
            for right_features in right_feature_sets
        ]
        similarity = max(similarities)
        right = right_texts[similarities.index(similarity)]
        left_attribute = left.attribute.removesuffix(CODE_SUFFIX)
        right_attribute = right.attribute.removesuffix(CODE_SUFFIX)
        text_matches.append(TextMatch(left.text, right.text, left_attribute, right_attribute, similarity))
    return sorted(text_matches, key=lambda match: (-round(match.similarity, 1), -len(match.left_text)))
