import functools
import math
import os

import numpy as np
import pytest

import kgfast
from kgfast import InputError
from kgfast.alignment.decoders import MATCH_DECODERS
from support.alignment import FAST_SETTINGS, SYNTHETIC_GRAPH_PAIR, collect_entity_names, get_trained_aligner, write_rows

LEFT_NAMES, RIGHT_NAMES = (list(names) for names in zip(*SYNTHETIC_GRAPH_PAIR.test, strict=True))
UNPAIRED_LEFT = collect_entity_names(SYNTHETIC_GRAPH_PAIR.left) - {left for left, _ in SYNTHETIC_GRAPH_PAIR.known}
UNPAIRED_RIGHT = collect_entity_names(SYNTHETIC_GRAPH_PAIR.right) - {right for _, right in SYNTHETIC_GRAPH_PAIR.known}


def compute_recall(matches):
    return len({match[:2] for match in matches} & set(SYNTHETIC_GRAPH_PAIR.test)) / len(SYNTHETIC_GRAPH_PAIR.test)


@pytest.mark.parametrize("decoder", MATCH_DECODERS)
def test_match_defaults_to_unpaired_entities(decoder):
    matches = get_trained_aligner().match(decoder=decoder)
    assert matches.columns == ["left", "right", "score"]
    assert [match.left for match in matches] == sorted(UNPAIRED_LEFT)
    assert {match.right for match in matches} <= UNPAIRED_RIGHT
    assert compute_recall(matches) > 0.5


def test_name_lists_restrict_both_sides_and_preserve_query_order(tmp_path):
    queries = [*LEFT_NAMES[:5], SYNTHETIC_GRAPH_PAIR.known[0][0]]
    path = write_rows(tmp_path / "names.txt", [(name,) for name in queries + queries[:1]])
    matches = get_trained_aligner().match(path, RIGHT_NAMES[:3], top=10)
    assert [match.left for match in matches] == [name for name in queries for _ in range(3)]
    assert {match.right for match in matches} == set(RIGHT_NAMES[:3])
    assert matches == get_trained_aligner().match(queries, RIGHT_NAMES[2::-1], top=3)


def test_paired_entity_gets_its_known_counterpart():
    matches = get_trained_aligner().match(
        [LEFT_NAMES[0], SYNTHETIC_GRAPH_PAIR.known[0][0], LEFT_NAMES[1]], top=2, decoder="nearest"
    )
    assert [match.left for match in matches] == [
        LEFT_NAMES[0],
        LEFT_NAMES[0],
        SYNTHETIC_GRAPH_PAIR.known[0][0],
        LEFT_NAMES[1],
        LEFT_NAMES[1],
    ]
    assert matches[2] == (*SYNTHETIC_GRAPH_PAIR.known[0], 1)
    assert get_trained_aligner().match([SYNTHETIC_GRAPH_PAIR.known[0][0]], explain=True)[0][:3] == matches[2]


def test_one_to_one_warns_about_unmatched_entities(caplog):
    assert len(get_trained_aligner().match(LEFT_NAMES[:30], RIGHT_NAMES[:20], one_to_one=True)) == 20
    assert "10 of the 30 left entities get no row" in caplog.text


def test_min_score_requires_calibration():
    aligner = get_trained_aligner()
    for method in (
        aligner.match,
        functools.partial(aligner.evaluate, SYNTHETIC_GRAPH_PAIR.test, candidates="unpaired"),
    ):
        with pytest.raises(InputError, match="needs confidences"):
            method(min_score=0.9)


def test_top_matches_are_sorted_by_score():
    matches = get_trained_aligner().match(top=4)
    assert matches[::4] == get_trained_aligner().match()
    assert (np.diff(np.reshape([match.score for match in matches], (-1, 4))) <= 0).all()


def test_min_score_accepts_a_printed_float32_score():
    matches = get_trained_aligner().match(top=2)
    for match in matches[:10]:
        kept = get_trained_aligner().match(top=2, raw=True, min_score=float(str(np.float32(match.score))))
        assert kept == [other for other in matches if other.score >= match.score]
    assert get_trained_aligner().match(raw=True, min_score=math.inf) == []


def test_unknown_names_are_reported_and_skipped(tmp_path, caplog):
    path = write_rows(tmp_path / "names.txt", [(LEFT_NAMES[0],), ("nobody",), (LEFT_NAMES[1],)])
    assert get_trained_aligner().match(path) == get_trained_aligner().match(LEFT_NAMES[:2])
    assert "1 of 3 rows name an unknown entity and are left out" in caplog.text
    assert "names.txt, line 2: 'nobody'" in caplog.text


def test_match_warns_if_no_candidate_is_unpaired(caplog):
    aligner = kgfast.align(
        [("a", "r", "b"), ("b", "r", "c")], [("x", "r", "y")], [("a", "x"), ("b", "y")], **FAST_SETTINGS
    )
    assert aligner.match() == []
    assert "every entity of the right graph is in a known pair" in caplog.text


def test_result_larger_than_memory_is_rejected(monkeypatch):
    aligner = get_trained_aligner()
    monkeypatch.setattr(os, "sysconf", lambda _: 1024)
    assert len(aligner.match()) == len(UNPAIRED_LEFT)
    with pytest.raises(InputError, match="lower top"):
        aligner.match(top=10**9)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"decoder": "greedy"}, "decoder must be one of nearest, csls, sinkhorn"),
        ({"top": 0}, "top must be"),
        ({"top": 2, "one_to_one": True}, "top must be 1"),
        ({"min_score": math.nan}, "min_score must be"),
        ({"left": RIGHT_NAMES}, "are the two swapped"),
        ({"right": []}, "right has no rows"),
    ],
)
def test_match_rejects_invalid_options(options, message):
    with pytest.raises(InputError, match=message):
        get_trained_aligner().match(**options)


@pytest.mark.parametrize("decoder", MATCH_DECODERS)
@pytest.mark.parametrize("candidates", ["test", "unpaired"])
def test_evaluate_agrees_with_match(decoder, candidates):
    pairs = SYNTHETIC_GRAPH_PAIR.test[:60]
    name_lists = zip(*pairs, strict=True) if candidates == "test" else ()
    rankings = {}
    for left, right, _ in get_trained_aligner().match(*name_lists, decoder=decoder, top=1000):
        rankings.setdefault(left, []).append(right)
    ranks = np.array([rankings[left].index(right) + 1 for left, right in pairs])
    metrics = {
        "hits@1": pytest.approx((ranks == 1).mean()),
        "hits@10": pytest.approx((ranks <= 10).mean()),
        "mrr": pytest.approx((1 / ranks).mean(), abs=1e-3),
        "pairs": 60,
    }
    expected = metrics | {"decoder": decoder, "unscored": 0, "candidates": 60, "seen": metrics, "unseen": None}
    if candidates == "unpaired":
        num_correct = (ranks == 1).sum()
        num_matched = len(UNPAIRED_LEFT)
        left_names, right_names = map(set, zip(*pairs, strict=True))
        num_judged = sum(left in left_names or ranking[0] in right_names for left, ranking in rankings.items())
        expected |= {
            "candidates": len(UNPAIRED_RIGHT),
            "matched": num_matched,
            "precision": num_correct / num_matched,
            "judged_precision": num_correct / num_judged,
            "recall": num_correct / 60,
            "f1": 2 * num_correct / (num_matched + 60),
        }
    assert get_trained_aligner().evaluate(pairs, decoder=decoder, candidates=candidates) == expected


def test_evaluate_ignores_row_order_and_duplicates():
    assert get_trained_aligner().evaluate(
        SYNTHETIC_GRAPH_PAIR.test[::-1] + SYNTHETIC_GRAPH_PAIR.test[:7]
    ) == get_trained_aligner().evaluate(SYNTHETIC_GRAPH_PAIR.test)


def test_unknown_test_entity_counts_as_a_miss(caplog):
    baseline = get_trained_aligner().evaluate(SYNTHETIC_GRAPH_PAIR.test[:9])
    result = get_trained_aligner().evaluate([*SYNTHETIC_GRAPH_PAIR.test[:9], ("nobody", RIGHT_NAMES[9])])
    assert (result["pairs"], result["unscored"]) == (10, 1)
    assert result["mrr"] == pytest.approx(0.9 * baseline["mrr"])
    assert "pairs, row 10: 'nobody'" in caplog.text


def test_evaluate_warns_about_known_pairs(caplog):
    get_trained_aligner().evaluate(SYNTHETIC_GRAPH_PAIR.test[:5] + SYNTHETIC_GRAPH_PAIR.known[:2])
    assert "2 of the 7 test pairs were trained on" in caplog.text


@pytest.mark.parametrize("options", [{"decoder": "greedy"}, {"candidates": "all"}])
def test_evaluate_rejects_invalid_options(options):
    with pytest.raises(InputError, match=f"{next(iter(options))} must be"):
        get_trained_aligner().evaluate(SYNTHETIC_GRAPH_PAIR.test, **options)
