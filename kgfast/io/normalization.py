"""Normalises names and headings, and parses numbers, booleans and literals from the text of a field."""

import re
import unicodedata
from collections.abc import Sequence
from functools import lru_cache

# All whitespace, then the invisible characters: soft hyphen, joiners, bidirectional controls and the byte-order mark.
BLANKS = "".join(filter(str.isspace, map(chr, range(0x3001)))) + (
    "\xad\u061c\u180e\u200b\u200c\u200d\u200e\u200f\u202a\u202b\u202c\u202d\u202e\u2060\u2063\u2066\u2067\u2068\u2069\ufeff"
)
# The start of a field that a spreadsheet evaluates. The `.csv` writer escapes it with one more leading apostrophe.
FORMULA_PATTERN = f"'*[{BLANKS}]*[-=+@]"
# The start of a line that is always a comment: `# text`, `##` or `#key: value`. `#1` or `#tag` may start a row.
COMMENT_PATTERN = r"#([#\s]|$|[^\W\d][\w-]*:([\s,;|]|$))"
FORBIDDEN_CHARACTER_PATTERN = "[\t\n\r\0\ud800-\udfff]"  # in a name
NUMBER_PATTERN = r"[-+]?(\d+\.?\d*|\.\d+)([eE][-+]?\d+)?"
IRI_PATTERN = r"[a-zA-Z][\w+.-]*://\S|urn:|mailto:|tel:|_:"  # the start of an absolute IRI or of a blank node
HEADING_PUNCTUATION = ' _":?~#.-'  # ignored when headings are compared

_NO_BREAK_SPACE = re.compile("[\xa0\u2007\u202f]")
_TRUE_PATTERN = "t(rue)?|y(es)?|pos(itive)?|correct|valid|right|match|wahr|vrai|verdadero"
_FALSE_PATTERN = "f(alse)?|no?|neg(ative)?|incorrect|invalid|wrong|no[nt]?[-_ ]?match|falsch|faux|falso"
_BOOLEAN_BY_NUMBER = {1.0: True, 0.0: False, -1.0: False}
_MISSING_VALUES = {"", "na", "n/a", "nan", "<na>", "none", "null"}
_LITERAL = re.compile(r"""(["'])(?P<text>(?:(?!\1)[^\\]|\\.)*)\1(?:@(?P<language>[a-zA-Z][\w-]*)|\^\^\S+)?""")
_ESCAPE_SEQUENCE = re.compile(r"""\\(?:(u[\da-fA-F]{4}|U00(?:0[\da-fA-F]|10)[\da-fA-F]{4})|([tnrbf"'|\\]))""")
_CONTROL_BY_LETTER = dict(zip("tnrbf", "\t\n\r\b\f", strict=True))
_HEADING_BY_NEO4J_ROLE = {"start_id": "head", "end_id": "tail", "type": "relation"}


def normalize_name(name: str) -> str:
    """Returns `name` in NFC, without surrounding blanks, and with a space for each no-break space."""
    if name.isascii():
        return name.strip()
    return _NO_BREAK_SPACE.sub(" ", unicodedata.normalize("NFC", name.strip(BLANKS)))


def strip_brackets(name: str) -> str:
    """Returns `a` for `<a>`, and any other name unchanged."""
    return name[1:-1] if len(name) > 2 and name[0] == "<" and name[-1] == ">" else name


def unquote_name(name: str) -> str:
    """Returns the normalised `name` without CSV quotes and without the angle brackets of an IRI."""
    name = normalize_name(name)
    if quoted := re.fullmatch(r'"((?:[^"]|"")+)"', name):
        name = normalize_name(quoted[1].replace('""', '"'))
    return strip_brackets(name)


@lru_cache(4096)
def normalize_heading(heading: str) -> str:
    """Returns `heading` in lower case, without punctuation and without Neo4j's annotations.

    Neo4j adds a property name, an id space or a type: `who:START_ID(Person)` gives `head`, `year:int` gives `year`.
    """
    annotation_pattern = r"\(.*\)|\{.*\}$|:(string|int|long|float|double|bool|boolean)$"
    word = re.sub(annotation_pattern, "", normalize_name(heading).lower())
    if role := re.search(r":(start_id|end_id|type)$", word):
        return _HEADING_BY_NEO4J_ROLE[role[1]]
    return word.translate(dict.fromkeys(map(ord, HEADING_PUNCTUATION)))


def is_heading_match(heading: str, pattern: str) -> bool:
    return re.fullmatch(pattern, normalize_heading(heading)) is not None


def find_headings(header: Sequence[str], pattern: str) -> list[int]:
    """Returns the positions in `header` whose normalised heading matches `pattern`."""
    return [position for position, heading in enumerate(header) if is_heading_match(heading, pattern)]


def convert_to_text(value: object) -> str:
    """Returns `value` as a string that can be encoded in UTF-8, or "" if it is a missing value such as None or NaN."""
    if isinstance(value, str):
        # The round trip joins surrogate pairs and replaces unpaired surrogates.
        return value if value.isascii() else value.encode("utf-16", "surrogatepass").decode("utf-16", "replace")
    text = str(value)
    if is_missing(text) or text == "NaT":
        return ""
    return text.removesuffix(".0")  # pandas stores a column of integers as floats if one of them is missing


def _decode_escape(escape: re.Match[str]) -> str:
    code_point, character = escape.groups()
    return chr(int(code_point[1:], 16)) if code_point else _CONTROL_BY_LETTER.get(character, character)


def parse_literal(field: str) -> tuple[str, str]:
    """Returns the text and the language tag (or "") of a literal in SPARQL's or KGTK's syntax."""
    if literal := _LITERAL.fullmatch(field):
        text = _ESCAPE_SEQUENCE.sub(_decode_escape, literal["text"])
        return convert_to_text(text), literal["language"] or ""
    # KGTK writes a date as `^1850-01-01/9`, where 9 is the precision.
    return re.sub(r"^\^(-?\d[^/]*)(/\d+)?$", r"\1", field), ""


def is_placeholder(field: str) -> bool:
    """Whether `field` is the `?` that stands for the unknown entity of a query."""
    return "?" in field and unquote_name(field) == "?"


def is_missing(field: str) -> bool:
    return normalize_name(field).lower() in _MISSING_VALUES


def parse_number(field: str) -> float | None:
    """Returns None if `field` is not a number. A decimal comma and the Unicode minus sign are accepted."""
    text = normalize_name(field).replace(",", ".").replace("\u2212", "-")
    return float(text) if re.fullmatch(NUMBER_PATTERN, text) else None


def is_number(field: str) -> bool:
    return parse_number(field) is not None


def parse_boolean(field: str) -> bool | None:
    """Returns True for 1 and words such as `yes`, False for 0, -1 and words such as `no`, and otherwise None."""
    number = parse_number(field)
    if number is not None:
        return _BOOLEAN_BY_NUMBER.get(number)
    word = normalize_name(field).lower()
    if re.fullmatch(_TRUE_PATTERN, word):
        return True
    return False if re.fullmatch(_FALSE_PATTERN, word) else None


def is_boolean(field: str) -> bool:
    return parse_boolean(field) is not None
