"""Probabilities and explanations of matches, in graphs with many dangling entities."""

import functools
import random
from dataclasses import replace

import numpy as np
import pytest
import torch
from alignment.confidence import sample_overlapping_graphs

import kgfast
from kgfast import InputError
from kgfast.alignment import aligner as aligner_module
from kgfast.data.synthetic import generate_graph_pair
from kgfast.experiments.datasets import WN18RR, open_dataset_files
from kgfast.io import TRIPLES, read_rows
from support.alignment import SYNTHETIC_GRAPH_PAIR, align_synthetic_graphs, collect_entity_names, get_trained_aligner

TRAINING_SETTINGS = {"dim": 32, "epochs": 15, "negatives": 500, "label_dim": 128}


def remove_entities(triples, names):
    return [triple for triple in triples if names.isdisjoint(triple[::2])]


@pytest.fixture(scope="module")
def dataset():
    """Two graphs in which about half of the unpaired entities are dangling."""
    original = generate_graph_pair(entities=3000, overlap=0.95)
    left = remove_entities(original.left, {name for name, _ in original.test[0::3]})
    right = remove_entities(original.right, {name for _, name in original.test[1::3]})
    left_names = collect_entity_names(left)
    right_names = collect_entity_names(right)

    def filter_pairs(pairs):
        return [pair for pair in pairs if pair[0] in left_names and pair[1] in right_names]

    return replace(
        original, left=left, right=right, known=filter_pairs(original.known), test=filter_pairs(original.test)
    )


@pytest.fixture(scope="module")
def aligner(dataset):
    return kgfast.align(dataset.left, dataset.right, dataset.known, dim=32, epochs=10, negatives=200, label_dim=128)


def generate_taxonomy(num_entities=4500):
    """Returns triples like WordNet's: a tree with many indistinguishable leaves, plus random edges."""
    rng = random.Random(0)
    parent_pool = [0]
    triples = []
    for child in range(1, num_entities):
        parent = rng.choice(parent_pool)
        parent_pool += [child, parent]  # preferential attachment
        triples.append((str(child), rng.choice(["is_a", "is_a", "is_a", "part_of"]), str(parent)))
    for _ in range(num_entities // 2):
        triples.append((str(rng.randrange(num_entities)), "see", str(rng.randrange(num_entities))))
    return triples


@functools.cache
def align_taxonomy(bootstrap):
    dataset = sample_overlapping_graphs(generate_taxonomy(), seed=1)
    return dataset, kgfast.align(dataset.left, dataset.right, dataset.known, bootstrap=bootstrap, **TRAINING_SETTINGS)


def assert_calibrated(matches, test_pairs):
    test_pairs = set(test_pairs)
    for min_score in (0.5, 0.7, 0.9):
        is_correct = [match[:2] in test_pairs for match in matches if match.score >= min_score]
        assert sum(is_correct) >= 0.05 * len(test_pairs)
        assert np.mean(is_correct) >= min_score - 0.05


@pytest.mark.parametrize("bootstrap", [False, True])
@pytest.mark.slow
def test_min_score_bounds_precision_when_most_entities_are_dangling(bootstrap):
    dataset, aligner = align_taxonomy(bootstrap)
    for options in ({}, {"one_to_one": True}, {"top": 3}, {"decoder": "nearest"}, {"decoder": "sinkhorn"}):
        assert_calibrated(aligner.match(**options), dataset.test)


def test_min_score_bounds_precision_on_wordnet_samples(real_data):
    with open_dataset_files(WN18RR, real_data) as files:
        dataset = sample_overlapping_graphs([*map(tuple, read_rows(files["train"], TRIPLES, "train").names)], seed=50)
    aligner = kgfast.align(dataset.left, dataset.right, dataset.known, bootstrap=True, **TRAINING_SETTINGS)
    assert_calibrated(aligner.match(), dataset.test)


@pytest.mark.slow
def test_similar_dangling_entities_lower_the_confidence():
    dataset, aligner = align_taxonomy(False)
    paired_names = {name for pair in dataset.known for name in pair}
    copies = []
    for side, graph in enumerate((dataset.left, dataset.right)):
        copy_names = {name: f"{name} {side}" for name in sorted(collect_entity_names(graph) - paired_names)[::3]}
        renamed = {(copy_names.get(head, head), relation, copy_names.get(tail, tail)) for head, relation, tail in graph}
        copies.append(sorted(renamed - set(graph)))
    matches = aligner.extend(*copies).match()
    assert_calibrated(matches, dataset.test)
    assert sum(match.score >= 0.9 for match in matches) < len(aligner.match(min_score=0.9))


def test_confidence_matches_empirical_precision(dataset, aligner):
    matches = aligner.match()
    test_pairs = set(dataset.test)
    scores = np.array([match.score for match in matches])
    is_correct = np.array([match[:2] in test_pairs for match in matches])
    assert aligner.is_calibrated
    assert len(test_pairs) < 0.6 * len(matches)
    assert 0 <= scores.min() <= scores.max() <= 1
    score_bins = np.array_split(scores.argsort(), 6)
    calibration_errors = [abs(scores[index].mean() - is_correct[index].mean()) for index in score_bins]
    assert np.mean(calibration_errors) < 0.1
    assert is_correct[scores >= 0.8].mean() > 0.8
    assert (scores >= 0.8).sum() > 0.3 * len(test_pairs)


def test_confidence_is_independent_of_candidates_and_decoder(aligner):
    for left, right, score in aligner.match()[:5]:
        assert aligner.match([left], [right], decoder="sinkhorn")[0].score == pytest.approx(score, abs=1e-4)


def test_probabilities_do_not_increase_with_rank_and_raw_scores_are_cosines(aligner):
    names = [match.left for match in aligner.match()[:50]]
    matches = aligner.match(names, decoder="nearest", top=3)
    raw_matches = aligner.match(names, decoder="nearest", top=3, raw=True)
    assert (np.diff(np.reshape([match.score for match in matches], (-1, 3))) <= 0).all()
    assert [match[:2] for match in raw_matches] == [match[:2] for match in matches]
    left, right, raw_score = raw_matches[0]
    cosine = torch.cosine_similarity(aligner.embed(left), aligner.embed(right, side="right"), dim=0)
    assert raw_score == pytest.approx(float(cosine), abs=1e-5)


@pytest.mark.parametrize("one_to_one", [False, True])
def test_precision_and_recall_agree_with_match(dataset, aligner, one_to_one):
    options = {"min_score": 0.5, "one_to_one": one_to_one}
    matched_pairs = {match[:2] for match in aligner.match(**options)}
    result = aligner.evaluate(dataset.test, candidates="unpaired", **options)
    num_correct = len(matched_pairs & set(dataset.test))
    assert result["precision"] == num_correct / len(matched_pairs)
    assert result["recall"] == num_correct / len(dataset.test)
    left_names, right_names = map(set, zip(*dataset.test, strict=True))
    num_judged = sum(left in left_names or right in right_names for left, right in matched_pairs)
    assert result["judged_precision"] == num_correct / num_judged
    assert result["precision"] > aligner.evaluate(dataset.test, candidates="unpaired")["precision"] + 0.2
    with pytest.raises(InputError, match="candidates must be 'unpaired'"):
        aligner.evaluate(dataset.test, **options)


def test_one_to_one_uses_no_entity_twice(aligner):
    unconstrained = aligner.match()
    matches = aligner.match(one_to_one=True)
    assert len({match.right for match in unconstrained}) < len(unconstrained)
    assert len({match.right for match in matches}) == len({match.left for match in matches}) == len(matches)
    assert len(matches) > len(unconstrained) / 2


def test_align_saves_the_confidence(tmp_path, monkeypatch):
    monkeypatch.setattr(aligner_module, "MIN_CALIBRATION_PAIRS", 30)
    matches = align_synthetic_graphs(out=tmp_path).match(min_score=0.5)
    monkeypatch.delattr(aligner_module, "fit_confidence")
    assert matches
    assert kgfast.load(tmp_path).match(min_score=0.5) == matches


def test_run_is_saved_when_confidence_exceeds_memory(tmp_path, monkeypatch):
    monkeypatch.setattr(aligner_module, "MIN_CALIBRATION_PAIRS", 30)
    monkeypatch.setattr(aligner_module, "_CONFIDENCE_BYTES_PER_TRIPLE", 1 << 50)
    align_synthetic_graphs(out=tmp_path)
    assert kgfast.load(tmp_path).match(raw=True)
    with pytest.raises(InputError, match="for the confidence"):
        kgfast.load(tmp_path).match()


def test_run_with_obsolete_calibration_weights_refits_confidence(aligner, tmp_path, monkeypatch):
    def write_obsolete_run(run, *arguments, write=aligner_module.write_run):
        for name in [name for name in run.tensors if name.startswith("confidence.")]:
            del run.tensors[name]
        run.tensors["calibration"] = torch.full((5,), 9.0)
        write(run, *arguments)

    monkeypatch.setattr(aligner_module, "write_run", write_obsolete_run)
    aligner.save(tmp_path)
    assert kgfast.load(tmp_path).match() == aligner.match()


def test_uncalibrated_aligner_returns_raw_scores_and_warns(caplog):
    assert get_trained_aligner().match(raw=True)
    assert not caplog.text
    assert get_trained_aligner().match() == get_trained_aligner().match(raw=True)
    assert not get_trained_aligner().is_calibrated
    assert "not confidences" in caplog.text


def get_neighbors(triples, name):
    """Returns `(neighbor, relation)` for the entity's edges in both directions."""
    outgoing = {(tail, relation) for head, relation, tail in triples if head == name}
    incoming = {(head, relation) for head, relation, tail in triples if tail == name}
    return outgoing | incoming


def test_explain_lists_matched_neighbors(dataset, aligner):
    true_pairs = set(dataset.known + dataset.test)
    is_correct = []
    for left, right in dataset.test[:40]:
        rows = aligner.explain((left, right), top=1000)
        left_neighbors = get_neighbors(dataset.left, left)
        right_neighbors = get_neighbors(dataset.right, right)
        assert all((row.left, row.left_relation) in left_neighbors for row in rows)
        assert all((row.right, row.right_relation) in right_neighbors for row in rows)
        neighbor_pairs = {
            (left_name, right_name) for left_name, _ in left_neighbors for right_name, _ in right_neighbors
        }
        assert {row[:2] for row in rows if row.known} == neighbor_pairs & set(dataset.known)
        assert [row.score for row in rows] == sorted((row.score for row in rows), reverse=True)
        is_correct += [row[:2] in true_pairs for row in rows if not row.known and row.score > 0.5]
    assert len(is_correct) > 10
    assert np.mean(is_correct) > 0.8


def test_correct_pairs_have_more_known_neighbors_than_wrong_pairs():
    def count_known_neighbors(pairs):
        return sum(row.known for pair in pairs for row in get_trained_aligner().explain(pair))

    left_names, right_names = zip(*SYNTHETIC_GRAPH_PAIR.test[:30], strict=True)
    assert count_known_neighbors(SYNTHETIC_GRAPH_PAIR.test[:30]) > 5 * count_known_neighbors(
        zip(left_names, right_names[1:], strict=False)
    )


def test_match_adds_explanation_column(aligner):
    names = [match.left for match in aligner.match(min_score=0.8)[:10]]
    table = aligner.match(names, explain=True)
    assert [row[:3] for row in table] == aligner.match(names)
    assert table.columns[-1] == "because"
    first_row = aligner.explain(table[0][:2])[0]
    assert table[0].because.startswith(f"{first_row.left} = {first_row.right} (")
