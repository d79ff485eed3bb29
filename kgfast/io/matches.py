"""Writes matches as owl:sameAs triples or as SSSOM, and restores their names when they are read back.

Both formats hold only IRIs, so any other name is wrapped in one, such as `urn:kgfast:left:a%20b`.
"""

import hashlib
import re
from collections.abc import Iterable, Iterator
from dataclasses import replace
from urllib.parse import quote, unquote

from kgfast.errors import InputError, log
from kgfast.io.columns import format_truncated
from kgfast.io.names import Rows
from kgfast.io.normalization import FORBIDDEN_CHARACTER_PATTERN, normalize_name

Columns = dict[str, list[str]]
OWL_SAME_AS = "http://www.w3.org/2002/07/owl#sameAs"
IDENTITY_PREDICATES = (OWL_SAME_AS, "http://www.w3.org/2004/02/skos/core#exactMatch")
# The SSSOM slot of each column besides left and right.
SSSOM_SLOTS = {
    "score": "confidence",
    "left_label": "subject_label",
    "right_label": "object_label",
    "because": "comment",
}

# The IRI grammar of RFC 3987, without IP literals, private-use and rare planes, and YAML's line separators.
_UNRESERVED = (
    "-A-Za-z0-9._~\xa0-\u2027\u202f-\ud7ff\uf900-\ufdcf\ufdf0-\uffef\U00010000-\U0001fffd\U00020000-\U0002fffd"
)
_CHARACTER = f"[{_UNRESERVED}!$&'()*+,;=]|%[0-9A-Fa-f]{{2}}"
_AUTHORITY = f"//(({_CHARACTER}|:)*@)?({_CHARACTER})*(:[0-9]*)?(?![^/?#])"
_PATH = f"({_CHARACTER}|[:@/?])*"
_IRI = re.compile(f"[A-Za-z][-A-Za-z0-9+.]*:(?=.)({_AUTHORITY}|(?!//)){_PATH}(#{_PATH})?")
_WRAPPED_NAME = re.compile("urn:kgfast:(?:left|right):(.+)")
# A compact IRI, `prefix:reference`. Excludes our generated prefixes, and those that YAML parses as a boolean or null.
_CURIE = re.compile(r"(?i)(?!(?:kgfast\d+|y|n|yes|no|on|off|true|false|null):)([a-z][\w.-]*):[^/#:]+")
_BUILT_IN_PREFIXES = {"owl", "rdf", "rdfs", "semapv", "skos", "sssom", "xsd", "linkml"}
# The line that declares a generated prefix. A spreadsheet may have quoted it and added empty fields.
_PREFIX_DECLARATION = re.compile(r"""(?m)^"?# +(kgfast\d+): ["']*([^ \t\n"]*[/#:])["']*[ \t,;]*$""")


def _convert_to_iris(columns: Columns, side: str) -> list[str]:
    """Each side has its own namespace for wrapped names, as equal names in two graphs need not be one entity."""
    wrapped_names = {}
    for name in dict.fromkeys(columns[side]):
        if not normalize_name(name) or re.search(FORBIDDEN_CHARACTER_PATTERN, name):
            raise InputError(
                f"cannot write {format_truncated(name)}: a name cannot be blank, or contain a tab or a line break"
            )
        if not _IRI.fullmatch(name) or _WRAPPED_NAME.fullmatch(name):
            wrapped_names[name] = f"urn:kgfast:{side}:{quote(name, safe='')}"
    if wrapped_names:
        name, iri = next(iter(wrapped_names.items()))
        log.warning("Wrapping %s names that are not IRIs: %s becomes %s", side, format_truncated(name), iri)
    return [wrapped_names.get(name, name) for name in columns[side]]


def serialize_same_as(columns: Columns) -> bytes:
    """Returns N-Triples with one owl:sameAs statement for each row."""
    if len(set(columns["left"])) < len(columns["left"]):
        log.warning("A left entity has several matches, and each is written as owl:sameAs, without its score")
    pairs = zip(_convert_to_iris(columns, "left"), _convert_to_iris(columns, "right"), strict=True)
    return "".join(f"<{left}> <{OWL_SAME_AS}> <{right}> .\n" for left, right in pairs).encode()


def serialize_sssom(columns: Columns) -> bytes:
    """Returns an SSSOM TSV file: a YAML header in comment lines, and one skos:exactMatch mapping for each row."""
    # Both map a namespace to its prefix. The expansion of a name's own prefix is unknown, so it expands to itself.
    user_prefixes: dict[str, str] = {}
    generated_prefixes: dict[str, str] = {}

    def convert_to_curie(iri: str) -> str:
        if match := _CURIE.fullmatch(iri):
            user_prefixes[f"{match[1]}:"] = match[1]
            return iri
        namespace_length = 1 + max(iri.rfind(delimiter, 0, -1) for delimiter in "/#:")
        prefix = generated_prefixes.setdefault(iri[:namespace_length], f"kgfast{len(generated_prefixes) + 1}")
        return f"{prefix}:{iri[namespace_length:]}"

    subject_ids = [convert_to_curie(iri) for iri in _convert_to_iris(columns, "left")]
    object_ids = [convert_to_curie(iri) for iri in _convert_to_iris(columns, "right")]
    lines = [
        "#curie_map:",
        "#  semapv: https://w3id.org/semapv/vocab/",
        "#  skos: http://www.w3.org/2004/02/skos/core#",
    ]
    for namespace, prefix in [*user_prefixes.items(), *generated_prefixes.items()]:
        if prefix not in _BUILT_IN_PREFIXES:
            lines.append(f'#  {prefix}: "{namespace}"')
    # SSSOM requires a license. Its own tools write this value when none was chosen.
    lines += ["#license: https://w3id.org/sssom/license/unspecified", "#mapping_tool: kgfast"]

    slots = SSSOM_SLOTS
    if not all(0 <= float(score) <= 1 for score in columns["score"]):  # `confidence` must be in [0, 1]
        slots = SSSOM_SLOTS | {"score": "score"}
        lines += ["#extension_definitions:", "#  - slot_name: score", "#    type_hint: xsd:double"]
    slot_values = {slot: map(_format_sssom_field, columns[name]) for name, slot in slots.items() if name in columns}
    lines.append("\t".join(["subject_id", "predicate_id", "object_id", "mapping_justification", *slot_values]))
    for subject_id, object_id, *fields in zip(subject_ids, object_ids, *slot_values.values(), strict=True):
        lines.append("\t".join([subject_id, "skos:exactMatch", object_id, "semapv:UnspecifiedMatching", *fields]))

    # SSSOM requires a globally unique id. A hash of the content is unique, and keeps the output reproducible.
    content = ("\n".join(lines) + "\n").encode()
    return f"#mapping_set_id: urn:kgfast:matches:{hashlib.sha256(content).hexdigest()[:32]}\n".encode() + content


def quote_field(field: str) -> str:
    return '"{}"'.format(field.replace('"', '""'))


def _format_sssom_field(field: str) -> str:
    return quote_field(field) if re.search('["\t\n\r]', field) else field


def extract_prefixes(
    blocks: Iterable[tuple[str, int]], prefixes: dict[str, str], source: str
) -> Iterator[tuple[str, int]]:
    """Yields `blocks` without the declarations of generated prefixes (`kgfast1`), which it adds to `prefixes`.

    Other prefixes are not expanded, because a graph's names may themselves be CURIEs.
    """

    def record_prefix(declaration: re.Match[str]) -> str:
        prefix, namespace = declaration.groups()
        if prefixes.setdefault(prefix, namespace) != namespace:
            raise InputError(f"{source} declares the prefix {prefix} twice; SSSOM files cannot be concatenated")
        return ""

    for text, first_line_number in blocks:
        yield _PREFIX_DECLARATION.sub(record_prefix, text) if "kgfast" in text else text, first_line_number


def restore_names(rows: Rows, prefixes: dict[str, str]) -> Rows:
    """Returns pairs with `prefixes` expanded and wrapped names unwrapped."""

    def restore_name(name: str) -> str:
        prefix, _, reference = name.strip(" ").partition(":")
        iri = prefixes[prefix] + reference if prefix in prefixes else name
        match = _WRAPPED_NAME.fullmatch(iri)
        return unquote(match[1]) if match else iri

    original_names = {name: restore_name(name) for name in rows.names.distinct_names}
    return replace(rows, names=rows.names.replace_names([original_names, original_names]))
