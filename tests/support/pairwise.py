"""Pairwise testing, which needs fewer cases than the full product of the options."""

from itertools import combinations, product

import pytest

from support.comparison import format_test_id


def parametrize_pairwise(**options):
    """Parametrizes a test so that each value of an option occurs with each value of every other at least once."""
    # A case is a tuple with the index of a value for each option. Greedily add the one that covers most new pairs.
    all_cases = product(*(range(len(values)) for values in options.values()))
    pairs_by_case = {case: set(combinations(enumerate(case), 2)) for case in all_cases}
    uncovered_pairs = set().union(*pairs_by_case.values())
    cases = []
    while uncovered_pairs:
        best_case = max(pairs_by_case, key=lambda case: len(pairs_by_case[case] & uncovered_pairs))
        uncovered_pairs -= pairs_by_case[best_case]
        cases.append([values[index] for values, index in zip(options.values(), best_case, strict=True)])
    return pytest.mark.parametrize(list(options), cases, ids=format_test_id)
