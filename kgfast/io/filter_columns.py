"""Extra columns that mark some rows of a file of triples or pairs as false. Those rows are skipped."""

import dataclasses
import re
from collections.abc import Sequence
from enum import Enum, auto

from kgfast.errors import InputError
from kgfast.io.normalization import is_boolean, is_heading_match, is_missing, is_number, parse_boolean, parse_number
from kgfast.io.verdicts import (
    ColumnType,
    Verdict,
    classify_heading,
    has_removal_word,
    is_symbol,
    is_verdict_heading,
    normalize_field,
    parse_verdict,
)

RELATION_HEADING_PATTERN = "(relation|relationship|rel|predicate)(type|name|id|uri|iri)?"
_LABEL_HEADING_PATTERN = (
    "(is|gold|ground|true|binary)?(label|labels|true|truth|valid|correct|positive|match|same|fact|class|gold|y)(value)?"
    "|true/false|target|verdict|veracity|holds|exists|plausible|verified|confirmed|accepted|approved"
)
# Label headings that are also common for categories and regression targets.
_WEAK_LABEL_HEADING_PATTERN = "class|match|target|y"
_NEGATION_HEADING_PATTERN = (
    "(is)?(false|negative|negated|negation|wrong|incorrect|invalid|rejected|corrupted|fake)|predicatemodifier"
)
# Headings that ask no question, but under which a word such as "wrong" can only describe the row.
_STATUS_HEADING_PATTERN = (
    "(review)?(status|decision|result)|review|action|assessment|judge?ment|check|mark|flag|verdict"
)
# Columns that are not labels even if they contain only booleans.
_METADATA_HEADING_PATTERN = (
    r"(is)?(weight|score|confidence|probability|similarity|rank|id|index|key|count|known|(un)?directed|inferred|sign"
    r"|fold|split|time|timestamp|version|unnamed\d+|note.*|(left|right|subject|object)label|)"
)
_NON_IDENTITY_PATTERN = r"(?i)(broad|narrow|related)(er|match)|different|disjoint|sub(class|property)of|^[<>%]$"


class FilterType(Enum):
    LABEL = auto()  # every field is a boolean, and false rejects the row
    OPTIONAL_LABEL = auto()  # empty in the sample rows, so a field may also be missing
    CONFIDENCE = auto()  # of a pair: a field may be any number, and 0 or -1 rejects the row
    NEGATION = auto()  # headed `wrong`, `negated` or the like: true rejects the row
    VERDICT = auto()  # headed `remove`, `keep` or the like: rejects the rows that a removal file would remove
    STATUS = auto()  # headed `status` or the like: a word such as `wrong` rejects the row
    POSSIBLE_REVIEW = auto()  # marks or nothing under an unknown heading: an error if some rows may be marked as wrong
    MAPPING_RELATION = auto()  # of a pair: any relation other than identity, such as skos:broadMatch, rejects the row
    AMBIGUOUS = auto()  # booleans under an unknown heading: an error if both true and false occur


@dataclasses.dataclass
class FilterColumn:
    position: int
    heading: str
    filter_type: FilterType
    _seen_booleans: set[bool | None] = dataclasses.field(default_factory=set)  # of an ambiguous column
    _first_field: str | None = None
    _is_constant: bool = True
    _unclear_field: str = ""  # the first one that may mark its row as wrong

    def rejects_row(self, field: str) -> bool:
        """Whether a row with `field` in this column is false. The caller adds the location to an `InputError`."""
        if self.filter_type is FilterType.MAPPING_RELATION:
            return bool(re.search(_NON_IDENTITY_PATTERN, field))
        if self.filter_type is FilterType.NEGATION:
            field = normalize_field(field)
            return field == "not" or self._is_marked_wrong(field, ColumnType.IS_WRONG)  # "Not" is SSSOM's modifier
        if self.filter_type is FilterType.VERDICT:
            return self._is_marked_wrong(normalize_field(field), classify_heading(self.heading))
        if self.filter_type in (FilterType.STATUS, FilterType.POSSIBLE_REVIEW):
            return self._record_review_field(normalize_field(field))
        label = parse_boolean(field)
        if self.filter_type is FilterType.AMBIGUOUS:
            if not is_missing(field):
                self._seen_booleans.add(label)
            return False
        if label is None and not self._allows_non_boolean(field):
            raise InputError(
                f"a label is 1/0, 1/-1 or true/false, not {field[:80]!r}. Correct the field, or rename the column "
                f"{self.heading!r} to note if it does not say which rows are true"
            )
        return label is False

    def _allows_non_boolean(self, field: str) -> bool:
        if self.filter_type is FilterType.OPTIONAL_LABEL:
            return is_missing(field)
        return self.filter_type is FilterType.CONFIDENCE and is_number(field)

    def _is_marked_wrong(self, field: str, column_type: ColumnType) -> bool:
        verdict = parse_verdict(field, column_type)
        if verdict is None:
            raise InputError(self._describe_unclear_field(field))
        return verdict is Verdict.REMOVE

    def _record_review_field(self, field: str) -> bool:
        """Returns whether the normalised `field` rejects its row, and records it if its meaning is unclear."""
        if self._first_field is None:
            self._first_field = field
        self._is_constant &= field == self._first_field
        verdict = parse_verdict(field, ColumnType.UNKNOWN)
        if verdict is Verdict.REMOVE and self.filter_type is FilterType.STATUS:
            return True
        is_false = verdict is None and parse_boolean(field) is False
        if is_false or has_removal_word(field) or is_symbol(field):
            self._unclear_field = self._unclear_field or field
        return False

    def _describe_unclear_field(self, field: str) -> str:
        return (
            f"it is unclear whether {field[:80]!r} in the column {self.heading!r} marks the row as false. "
            "Use the heading wrong, with yes in the false rows and no in the others, or the heading note to ignore it"
        )

    def check_unambiguous(self, source: str) -> None:
        """Call this after `rejects_row` has seen every row."""
        if self._unclear_field and not self._is_constant:
            raise InputError(f"{source}: {self._describe_unclear_field(self._unclear_field)}")
        if self._seen_booleans == {True, False}:
            raise InputError(
                f"{source}: the column {self.heading!r} is true in some rows and false in others, so it may be a "
                "label. Rename it to label to skip the false rows, or to note to ignore it"
            )


def infer_filter_type(heading: str, fields: Sequence[str], is_pair_file: bool) -> FilterType | None:
    """Returns how an extra column filters rows, from its `heading` and sample `fields`, or None if it is ignored."""
    filled_fields = [field for field in fields if not is_missing(field)]
    boolean_count = sum(map(is_boolean, filled_fields))
    is_numeric_data = any(is_number(field) and not is_boolean(field) for field in filled_fields)

    if is_heading_match(heading, _NEGATION_HEADING_PATTERN) or classify_heading(heading) is ColumnType.IS_WRONG:
        return None if is_numeric_data else FilterType.NEGATION

    if is_heading_match(heading, _LABEL_HEADING_PATTERN):
        if not filled_fields:
            return FilterType.OPTIONAL_LABEL
        # Many such columns contain captions or categories, and are ignored. Probabilities or two repeated words are
        # probably labels in an unsupported form. As labels they raise an error, so no false row is read as a fact.
        are_probabilities = all(number is not None and 0 <= number <= 1 for number in map(parse_number, filled_fields))
        is_binary = len(set(filled_fields)) == 2 and len(filled_fields) > 8
        may_be_labels = (are_probabilities or is_binary) and not is_heading_match(heading, _WEAK_LABEL_HEADING_PATTERN)
        if 2 * boolean_count >= len(filled_fields) or may_be_labels:
            return FilterType.LABEL
        return _infer_review_type(heading, filled_fields)

    if is_verdict_heading(heading):
        return None if is_numeric_data else FilterType.VERDICT

    if is_pair_file and is_heading_match(heading, RELATION_HEADING_PATTERN):
        return FilterType.MAPPING_RELATION
    is_metadata = is_heading_match(heading, _METADATA_HEADING_PATTERN)
    if 0 < boolean_count == len(filled_fields) and not is_metadata and not any(map(_is_verdict_word, filled_fields)):
        return FilterType.AMBIGUOUS
    if classify_heading(heading) is ColumnType.UNKNOWN and not is_metadata:
        return _infer_review_type(heading, filled_fields)
    return None


def _is_verdict_word(field: str) -> bool:
    return parse_verdict(normalize_field(field), ColumnType.UNKNOWN) is not None


def _infer_review_type(heading: str, filled_fields: Sequence[str]) -> FilterType | None:
    """Returns the type of a column whose `heading` gives no meaning to booleans, or None if it holds other data."""
    if is_heading_match(heading, _STATUS_HEADING_PATTERN):
        return FilterType.STATUS
    mark_count = sum(_is_verdict_word(field) or is_symbol(normalize_field(field)) for field in filled_fields)
    return FilterType.POSSIBLE_REVIEW if 2 * mark_count >= len(filled_fields) else None
