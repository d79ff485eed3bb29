"""`.nt` and `.sssom.tsv` assert that two entities are the same, so they get no improbable match by default."""

import functools
import random
import string
from pathlib import Path

import pytest

import kgfast
from kgfast.io import PAIRS, read_rows
from support.alignment import get_trained_aligner

pytestmark = pytest.mark.parametrize("name", ["same.nt", "same.sssom.tsv"])


@functools.cache
def align_partly_overlapping_lists():
    """Of 120 entities on each side, the first 60 have a counterpart."""
    rng = random.Random(0)
    titles = ["".join(rng.choices(string.ascii_lowercase, k=12)) for _ in range(180)]
    left = [(f"left:{index}", "title", title) for index, title in enumerate(titles[:120])]
    right = [(f"right:{index + 5000}", "title", title) for index, title in enumerate(titles[:60] + titles[120:])]
    return kgfast.align(left_values=left, right_values=right)


def read_pairs(name):
    return list(read_rows(name, PAIRS, "pairs").names)


@pytest.mark.parametrize("explain", [False, True])
def test_save_writes_only_probable_matches_unless_min_score_was_given(tmp_path, name, explain):
    aligner = align_partly_overlapping_lists()
    matches = aligner.match(explain=explain)
    expected = [row[:2] for row in aligner.match(min_score=0.9)]
    assert 0 < len(expected) <= 60
    matches.save(tmp_path / name)
    assert read_pairs(tmp_path / name) == expected
    aligner.match(min_score=0, explain=explain).save(tmp_path / name, overwrite=True)
    assert read_pairs(tmp_path / name) == [row[:2] for row in matches]


def test_the_command_counts_the_omitted_matches(command, name):
    aligner = align_partly_overlapping_lists()
    aligner.save("run")
    total_count = len(aligner.match())
    expected = [row[:2] for row in aligner.match(min_score=0.9)]
    message = command(f"match run --out {name}").err
    assert read_pairs(name) == expected
    assert f"Wrote {len(expected)} matches to {name}, and omitted {total_count - len(expected)} matches" in message
    assert f"Wrote {total_count} matches to all.tsv\n" in command("match run --out all.tsv").err
    assert (
        f"Wrote {total_count} matches to {name}\n" in command(f"match run --min-score 0 --out {name} --overwrite").err
    )


@pytest.mark.parametrize("options", ["", "--raw"])
def test_raw_scores_need_an_explicit_threshold(command, name, options):
    """With too few known pairs for probabilities, an aligner gives raw scores even without --raw."""
    get_trained_aligner().save("run")
    assert "--raw --min-score" in str(command(f"match run {options} --out {name}").status)
    assert not Path(name).exists()
