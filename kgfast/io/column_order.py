"""Detects triples without a header whose relation is in the first or last column instead of the second."""

from typing import NoReturn

import numpy as np
from numpy.typing import NDArray

from kgfast.errors import InputError
from kgfast.io.columns import format_header_advice
from kgfast.io.headers import MIN_EVIDENCE_ROWS
from kgfast.io.names import Rows

_NameMask = NDArray[np.bool_]  # which of the distinct names occur in one column


def reject_column_order(rows: Rows, relation_position: int) -> NoReturn:
    columns = ["head", "tail"]
    columns.insert(relation_position, "relation")
    raise InputError(
        f"{rows.format_location(0)}: the relations seem to be in column {relation_position + 1} instead of column 2, "
        "and there is no header. If the order is head, relation, tail, confirm it with those headings. "
        f"Otherwise, {format_header_advice(columns, rows.delimiter)}"
    )


def _compute_jaccard(first: _NameMask, second: _NameMask) -> float:
    return float((first & second).sum() / (first | second).sum())


def _get_name_masks(rows: Rows, suspect_position: int) -> tuple[_NameMask, _NameMask, _NameMask]:
    """Returns the masks of the outer column that may contain the relations, the middle one, and the other outer one."""
    masks = rows.usage_masks
    return masks[suspect_position], masks[1], masks[2 - suspect_position]


def check_order_by_overlap(rows: Rows) -> None:
    """Raises if the middle column shares far more names with one outer column than any other two columns share.

    Heads and tails share names, and relations do not. This is also true of any subset of a graph.
    """
    if rows.has_header:
        return
    # Entity ids and relation ids often both start at 0, so their overlap is weak evidence.
    are_integer_ids = all(name.isdigit() for name in rows.names[0][:3])
    if are_integer_ids and len(rows) < MIN_EVIDENCE_ROWS:
        return
    for suspect_position in [2] if are_integer_ids else [2, 0]:
        suspect, middle, opposite = _get_name_masks(rows, suspect_position)
        overlap = _compute_jaccard(middle, opposite)
        suspect_overlap = max(_compute_jaccard(suspect, opposite), _compute_jaccard(suspect, middle))
        # An ontology has triples about relations, so a small overlap counts only if the suspect has fewer names.
        min_overlap = 0.1 if suspect.sum() < middle.sum() and not are_integer_ids else 0.8
        if (middle & opposite).sum() > 1 and overlap > max(min_overlap, 1.5 * suspect_overlap):
            reject_column_order(rows, suspect_position)


def check_order_by_counts(rows: Rows) -> None:
    """Raises if an outer column has far fewer names than the middle one, and shares none with the other outer column.

    Call this only for a complete graph. A subset, such as the triples of one entity, may validly look like that.
    """
    if rows.has_header or len(rows) < MIN_EVIDENCE_ROWS:
        return
    suspect_position = 2 if rows.usage_masks[2].sum() <= rows.usage_masks[0].sum() else 0
    suspect, middle, opposite = _get_name_masks(rows, suspect_position)
    max_overlap = 0.5 if rows.names[0][suspect_position].isdigit() else 0  # integer ids overlap by coincidence
    # Manually written files often have a few heads with many relations each, so the first column needs more evidence.
    min_middle_count = max(10 if suspect_position == 2 else 40, 2.5 * suspect.sum())
    if _compute_jaccard(suspect, opposite) <= max_overlap and middle.sum() >= min_middle_count:
        reject_column_order(rows, suspect_position)
