"""Selects the rows of a removal file by the verdict columns that a reviewer added to it.

A file without a verdict column lists rows that are all to be removed. A file with one removes only the rows that it
marks as wrong. Misreading such a column deletes correct data, so every unclear column or field raises `InputError`.
`filter_columns.py` uses `classify_heading` and `parse_verdict` to skip the same rows when a file is read as facts.
"""

import re
from collections.abc import Sequence
from enum import Enum, IntEnum, auto
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from kgfast.errors import InputError
from kgfast.io.normalization import is_boolean, is_missing, is_number, normalize_name, parse_boolean, parse_number


class Verdict(IntEnum):
    KEEP = -1
    UNDECIDED = 0
    REMOVE = 1


class ColumnType(Enum):
    """What a column's heading says about its fields."""

    IS_WRONG = auto()  # true means remove
    SHOULD_REMOVE = auto()  # likewise, but "ok" could approve either the triple or its removal
    IS_CORRECT = auto()  # false means remove
    VERDICT = auto()  # likewise, but the heading asks no question that "yes" or "no" would answer
    NOTE = auto()
    RESULT = auto()  # kgfast writes it next to the triples of a result table
    METADATA = auto()  # provenance, or a number such as a weight
    UNKNOWN = auto()


class Column(NamedTuple):
    """A dictionary-encoded column other than head, relation and tail."""

    heading: str
    position: int
    distinct_fields: list[str]  # normalised by `normalize_field`
    codes: NDArray[np.int32]  # for each row, an index into `distinct_fields`

    def match_rows(self, fields: Sequence[str]) -> NDArray[np.bool_]:
        """Returns a mask of the rows whose field is in `fields`."""
        field_set = set(fields)
        return np.array([field in field_set for field in self.distinct_fields])[self.codes]

    def is_constant(self) -> bool:
        return len(set(self.distinct_fields)) == 1

    def format_name(self) -> str:
        return f"the column {self.heading!r}" if self.heading else f"column {self.position + 1}"


class Selection(NamedTuple):
    verdicts: NDArray[np.int8]  # a `Verdict` for each row
    verdict_columns: list[Column]


class UnclearRowError(InputError):
    """The caller prefixes the message with the location of `row_index`."""

    def __init__(self, row_index: int, message: str) -> None:
        super().__init__(message)
        self.row_index = row_index


_WRONG = (
    "wrong|incorrect|invalid|untrue|bad|error|erroneous|mistake|fake|negated|corrupted"
    "|not ?(ok|correct|true|valid|right)"
)
_CORRECT = "correct|right|valid|ok|okay|good|fine"
_REMOVE = "removed?|removal|deleted?|deletion|del|drop|discard|exclude|retract|reject(ed)?"
_KEEP = "keep|kept|retain"
_KEEP_WORD_PATTERN = rf"\b({_CORRECT}|{_KEEP}|true)\b"
_UNDECIDED = r"\?+|-+|\u2013|\u2014|unsure|not sure|uncertain|unclear|unknown|maybe|todo|tbd|skip|pending|unreviewed"
# Under a heading such as "wrong", these booleans may either answer the heading or describe the triple.
_CLASS_NAMES = "pos(itive)?|neg(ative)?|(no[nt]?[-_ ]?)?match"
_CHECK_MARKS = ("\u2713", "\u2714", "\u2611", "\u2705")
_CROSS_MARKS = ("\u2717", "\u2718", "\u274c")
_SYMBOLS = ("x", "\xd7", *_CHECK_MARKS, *_CROSS_MARKS)

# Headings are matched in lower case, without spaces and punctuation: "Is it wrong? (y/n)" is "isitwrongyn".
_PREFIX = "(is|it|this|the|triple|fact|row|should|we|to|be|mark|marked|as|for)*"
_SUFFIX = "(it|this|triple|fact|row|flag|yn|yesno|tf|truefalse|10|01|x)*"
_HEADING_PATTERNS = {
    ColumnType.IS_WRONG: f"{_PREFIX}({_WRONG}|false|negative|falsch|faux|falso){_SUFFIX}",
    ColumnType.SHOULD_REMOVE: f"{_PREFIX}({_REMOVE}){_SUFFIX}",
    ColumnType.IS_CORRECT: (
        f"{_PREFIX}({_CORRECT}|{_KEEP}|true|wahr|vrai|verdadero|truefalse|(ground)?truth|gold|(gold)?label){_SUFFIX}"
    ),
    ColumnType.VERDICT: f"verdict{_SUFFIX}",
    ColumnType.NOTE: "(my|review|reviewer)?(note|comment|remark|reason|explanation)s?\\d*|why|checked|reviewed|done",
    ColumnType.RESULT: (
        "score|rank|end|replacement|because|neighbor"
        "|(head|relation|tail|neighbor|replacement|subject|predicate|object|node1|node2)label"
    ),
    ColumnType.METADATA: (
        "weight|confidence|probability|count|(un)?directed|inferred|version|index|row|line"
        "|(row|edge|triple|fact|statement)?(id|uuid)|time|timestamp|date|year|(created|updated|modified)(at|on)?"
        "|(data)?(source|provenance|origin|reference|dataset|graph)s?(id|name|url|uri|file)?|url|uri|iri|doi"
    ),
}
_VERDICT_TYPES = (ColumnType.IS_WRONG, ColumnType.SHOULD_REMOVE, ColumnType.IS_CORRECT, ColumnType.VERDICT)
_DELETE_ADVICE = "Add such a column, or delete this one to remove every row"
_MOVE_ADVICE = "Move the field to a column of its own"
_ADVICE = "A column headed 'wrong' removes the rows with yes or x, and keeps those with no or nothing"


def normalize_field(field: str) -> str:
    """Returns `field` in lower case, without a final full stop or an emoji variation selector. Missing is ""."""
    if is_missing(field):
        return ""
    text = normalize_name(field)
    return text.lower().rstrip(".!\ufe0f") or text


def _strip_heading(heading: str) -> str:
    return re.sub(r"[\W_]", "", heading.lower())


def classify_heading(heading: str) -> ColumnType:
    word = _strip_heading(heading)
    matching_types = (key for key, pattern in _HEADING_PATTERNS.items() if re.fullmatch(pattern, word))
    return next(matching_types, ColumnType.UNKNOWN)


def is_verdict_heading(heading: str) -> bool:
    return classify_heading(heading) in _VERDICT_TYPES


def _parse_word(field: str) -> Verdict | None:
    """Returns the verdict of a field that needs no heading to be understood, and None for any other field."""
    if not field or re.fullmatch(_UNDECIDED, field):
        return Verdict.UNDECIDED
    if re.fullmatch(f"{_WRONG}|{_REMOVE}", field):
        return Verdict.REMOVE
    if re.fullmatch(f"{_CORRECT}|{_KEEP}", field):
        return Verdict.KEEP
    return None


def parse_verdict(field: str, column_type: ColumnType) -> Verdict | None:
    """Returns the verdict of a normalised `field`, or None if it is unclear under a heading of `column_type`."""
    if column_type is ColumnType.SHOULD_REMOVE and re.fullmatch(_CORRECT, field):
        return None
    word_verdict = _parse_word(field)
    if word_verdict is not None or column_type not in _VERDICT_TYPES:
        return word_verdict
    if column_type is ColumnType.VERDICT and field in ("yes", "y", "no", "n"):
        return None
    truth = parse_boolean(field)
    if column_type in (ColumnType.IS_WRONG, ColumnType.SHOULD_REMOVE):
        if re.fullmatch(_CLASS_NAMES, field):
            return None
        if truth or field in _SYMBOLS:
            return Verdict.REMOVE
        return None if truth is None else Verdict.KEEP
    # An "x" under "correct" may select the row or cross it out, so it stays unclear.
    if truth or field in _CHECK_MARKS:
        return Verdict.KEEP
    return Verdict.REMOVE if truth is False or field in _CROSS_MARKS else None


def is_verdict_like(field: str) -> bool:
    """Whether a normalised field is a verdict word, a boolean, or a single character other than a digit."""
    is_single_character = len(field) == 1 and not field.isdigit()
    return bool(field) and (is_single_character or is_boolean(field) or _parse_word(field) is not None)


def is_symbol(field: str) -> bool:
    """Whether a normalised field is an `x`, a check mark or a cross mark."""
    return field in _SYMBOLS


def has_removal_word(field: str) -> bool:
    """Whether a normalised field contains a word such as `wrong` or `delete`."""
    return re.search(rf"\b({_WRONG}|{_REMOVE}|false)\b", field) is not None


def _is_row_index(column: Column) -> bool:
    """Whether `column` holds the row numbers that pandas and R write without a name."""
    heading = _strip_heading(column.heading)
    if re.fullmatch(r"indexlevel\d+", heading):  # in Parquet
        return True
    is_unnamed = column.position == 0 and heading in ("", "unnamed0")
    is_unique = len(column.distinct_fields) == len(column.codes)
    return is_unnamed and is_unique and all(map(str.isdigit, column.distinct_fields))


def _get_column_type(column: Column, has_header: bool) -> ColumnType:
    if not has_header:  # the fourth column of a file of triples holds labels
        return ColumnType.VERDICT
    return classify_heading(column.heading)


def _reject_fields(column: Column, fields: Sequence[str], advice: str) -> None:
    """Raises for the first row whose field is in `fields`, if `fields` is not empty."""
    if fields:
        row_index = int(column.match_rows(fields).argmax())
        field = column.distinct_fields[column.codes[row_index]]
        problem = f"it is unclear whether {field[:80]!r} in {column.format_name()} means remove or keep"
        raise UnclearRowError(row_index, f"{problem}. {_ADVICE}. {advice}")


def _parse_column(column: Column, column_type: ColumnType) -> NDArray[np.int8]:
    """Returns the `Verdict` of each row."""
    verdicts = {field: parse_verdict(field, column_type) for field in column.distinct_fields}
    unclear_fields = [field for field, verdict in verdicts.items() if verdict is None]
    _reject_fields(column, unclear_fields, "Correct the field, or delete the column if it holds no verdicts")

    # In a column with "yes" or a check mark, an "x" may mean no.
    removal_fields = [field for field, verdict in verdicts.items() if verdict is Verdict.REMOVE]
    if column_type in (ColumnType.IS_WRONG, ColumnType.SHOULD_REMOVE) and len(removal_fields) > 1:
        symbols = [field for field in removal_fields if field in _SYMBOLS]
        _reject_fields(column, symbols, "Mark every row to remove in the same way")
    if {1, 0, -1} <= set(map(parse_number, verdicts)):
        zeros = [field for field in verdicts if parse_number(field) == 0]
        _reject_fields(column, zeros, "Use either 0 or -1 for false, not both")
    return np.array([verdicts[field] for field in column.distinct_fields], np.int8)[column.codes]


def _has_mostly_verdicts(column: Column) -> bool:
    decided_fields = [field for field in column.distinct_fields if _parse_word(field) is not Verdict.UNDECIDED]
    verdict_count = column.match_rows([*filter(is_verdict_like, decided_fields)]).sum()
    return verdict_count > 0 and 2 * verdict_count >= column.match_rows(decided_fields).sum()


def _check_audit_columns(end: Column, replacement: Column) -> None:
    """Rejects a verdict that was typed into one of the two columns that `audit` often leaves empty."""
    _reject_fields(end, [*filter(is_verdict_like, end.distinct_fields)], _MOVE_ADVICE)
    codes_without_end = np.unique(replacement.codes[end.match_rows([""])])
    fields_without_end = [replacement.distinct_fields[code] for code in codes_without_end]
    _reject_fields(replacement, [*filter(is_verdict_like, fields_without_end)], _MOVE_ADVICE)


def _check_note_column(column: Column) -> None:
    """In a file without a verdict column, rejects notes which suggest that some rows are meant to stay."""
    if all(_parse_word(field) is Verdict.REMOVE for field in column.distinct_fields):
        return
    fields = [
        field for field in column.distinct_fields if is_verdict_like(field) or re.search(_KEEP_WORD_PATTERN, field)
    ]
    _reject_fields(column, fields, _DELETE_ADVICE)
    _check_constant_column(column)


def _check_constant_column(column: Column) -> None:
    """Rejects a column that distinguishes between rows, at its first non-empty field."""
    if not column.is_constant():
        _reject_fields(column, [*filter(None, column.distinct_fields)], _DELETE_ADVICE)


def _check_metadata_column(column: Column) -> None:
    """Rejects provenance or weights that look like a reviewer's marks, such as 0 and 1, or `x` and nothing."""
    heading = _strip_heading(column.heading)
    if column.is_constant() or heading in ("directed", "undirected", "inferred"):
        return
    fields = [field for field in column.distinct_fields if _parse_word(field) is not Verdict.UNDECIDED]
    is_unique = len(fields) == len(column.codes)
    if is_unique and re.fullmatch(".*id|index|row|line|rank", heading) and all(map(str.isdigit, fields)):
        return
    if all(map(is_verdict_like, fields)):
        _reject_fields(column, fields, _DELETE_ADVICE)
    _reject_fields(column, [field for field in fields if _parse_word(field) is not None], _DELETE_ADVICE)


def _check_result_column(column: Column, has_ranks: bool) -> None:
    """In a result table without a verdict column, rejects the fields that kgfast cannot have written."""
    heading = _strip_heading(column.heading)
    fields = [*filter(None, column.distinct_fields)]
    if heading in ("score", "rank"):
        non_numbers = [field for field in fields if not is_number(field) and field not in ("inf", "-inf")]
        _reject_fields(column, non_numbers, _MOVE_ADVICE)
        if not has_ranks:  # `predict` gives stored triples the score 1, and may round the others to 0
            _check_metadata_column(column)
    elif heading == "end":
        _reject_fields(column, [field for field in fields if field not in ("head", "tail")], _MOVE_ADVICE)
    elif heading == "because":
        _reject_fields(column, [*filter(_is_typed_reason, fields)], _MOVE_ADVICE)


def _is_typed_reason(field: str) -> bool:
    """Whether a field of `because` is a verdict, or contains one and none of the arrows of an explanation."""
    has_verdict_word = has_removal_word(field) or re.search(_KEEP_WORD_PATTERN, field) is not None
    return is_verdict_like(field) or (has_verdict_word and not re.search("->|<-", field))


def _check_unreviewed_columns(columns: list[Column], is_result_table: bool) -> None:
    """Before every row is removed, rejects any of `columns` that could be a review in unrecognised words."""
    has_ranks = any(_strip_heading(column.heading) == "rank" for column in columns)
    for column in columns:
        column_type = classify_heading(column.heading)
        if column_type is ColumnType.NOTE:
            _check_note_column(column)
        elif column_type is ColumnType.UNKNOWN:
            _check_constant_column(column)
            if is_result_table:  # even an empty column was added for a review
                problem = f"it is unclear which rows {column.format_name()} marks for removal"
                raise UnclearRowError(0, f"{problem}. {_ADVICE}. {_DELETE_ADVICE}")
        elif not is_result_table:
            _check_metadata_column(column)
        elif column_type is ColumnType.RESULT:
            _check_result_column(column, has_ranks)
        else:  # kgfast writes no metadata, so a reviewer added it
            _check_constant_column(column)


def _combine_verdicts(columns: list[Column], verdicts: list[NDArray[np.int8]]) -> NDArray[np.int8]:
    """Merges the verdicts of several columns, which must not contradict each other in any row."""
    stacked = np.stack(verdicts)  # [columns, rows]
    is_contradictory = (stacked.max(0) == Verdict.REMOVE) & (stacked.min(0) == Verdict.KEEP)
    if is_contradictory.any():
        row_index = int(is_contradictory.argmax())
        removing = columns[stacked[:, row_index].argmax()].format_name()
        keeping = columns[stacked[:, row_index].argmin()].format_name()
        raise UnclearRowError(row_index, f"{removing} removes this row, but {keeping} keeps it; make them agree")
    return np.sign(stacked.sum(0)).astype(np.int8)


def select_removals(columns: list[Column], row_count: int, has_header: bool) -> Selection:
    """Returns the verdict of each of `row_count` rows, given all their columns other than head, relation and tail."""
    columns = [column for column in columns if not _is_row_index(column)]
    by_heading = {_strip_heading(column.heading): column for column in columns}
    is_audit_output = {"end", "replacement"} <= by_heading.keys()
    if is_audit_output:
        _check_audit_columns(by_heading["end"], by_heading["replacement"])

    verdict_columns = []
    verdicts = []
    for column in columns:
        column_type = _get_column_type(column, has_header)
        if column_type in _VERDICT_TYPES or (column_type is ColumnType.UNKNOWN and _has_mostly_verdicts(column)):
            verdict_columns.append(column)
            verdicts.append(_parse_column(column, column_type))
    if verdict_columns:
        return Selection(_combine_verdicts(verdict_columns, verdicts), verdict_columns)

    _check_unreviewed_columns(columns, is_result_table=is_audit_output or "score" in by_heading)
    return Selection(np.full(row_count, Verdict.REMOVE, np.int8), [])
