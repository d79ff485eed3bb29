"""Reads triples and literals from RDF files. The parsers never fetch a remote document."""

import hashlib
import importlib.util
import io
import re
from collections.abc import Iterable, Iterator
from typing import Any, NamedTuple
from xml.parsers import expat

from kgfast.errors import InputError
from kgfast.io.collector import LITERAL_TAIL_CAUSE, RowCollector, TextBlock
from kgfast.io.columns import PAIRS, TRIPLES, VALUES, Layout, is_triple_schema
from kgfast.io.matches import IDENTITY_PREDICATES

# The first suffix of each format is the one that pyoxigraph knows it by.
_SUFFIXES_BY_FORMAT = {
    "N-Triples": (".nt", ".ntriples"),
    "N-Quads": (".nq", ".nquads"),
    "Turtle": (".ttl", ".turtle"),
    "TriG": (".trig",),
    "RDF/XML": (".rdf", ".rdfs", ".owl"),
    "JSON-LD": (".jsonld",),
}
FORMATS_BY_SUFFIX = {suffix: name for name, suffixes in _SUFFIXES_BY_FORMAT.items() for suffix in suffixes}
_TURTLE_BASE_HINT = "start the file with a line such as: @base <http://example.org/> ."
_BASE_IRI_HINTS = {
    "Turtle": _TURTLE_BASE_HINT,
    "TriG": _TURTLE_BASE_HINT,
    "RDF/XML": 'give the first element an attribute such as xml:base="http://example.org/"',
    "JSON-LD": 'give the context an entry such as "@base": "http://example.org/"',
}
_OWL_HINT = "; an ontology in Turtle must end in .ttl, and one in another syntax must be saved as RDF/XML"
# Matches up to the underscore of a language tag such as "x"@en_US, which even the lenient parser rejects.
_LANGUAGE_TAG_UNDERSCORE = re.compile(r'"@(?<=\S"@)([a-z]+)_(?=\w+\s*[.,;<\]}])')


class Statement(NamedTuple):
    """An RDF triple, independent of the library that parsed it."""

    position: int  # the line or row number, for messages
    names: tuple[str, ...]  # subject, predicate and object
    is_object_entity: bool  # an IRI or a blank node, not a literal or a triple term
    literal: tuple[str, str] | None  # text and language, if the object is a literal


def check_rdf_schema(format_name: str, rows: RowCollector) -> None:
    if not is_triple_schema(rows.schema) and rows.schema is not VALUES and rows.schema is not PAIRS:
        raise InputError(
            f"{rows.source}: {format_name} is read only as triples or pairs; "
            f"give a .tsv, .csv or .parquet file with these columns: {', '.join(rows.schema)}"
        )


def add_statements(statements: Iterable[Statement], rows: RowCollector) -> None:
    """Adds `statements`, which are between entities, as triples or as pairs of subject and object."""
    column_indices = [0, 2] if rows.schema is PAIRS else [0, 1, 2]
    numbered_rows = ((statement.position, statement.names) for statement in statements)
    rows.add_rows(numbered_rows, Layout(list(TRIPLES), column_indices, True))


def route_statement(statement: Statement, rows: RowCollector, is_predicate_defined: bool = True) -> bool:
    """Returns whether `statement` belongs among the rows. If not, it is added as a value or counted as omitted."""
    subject, predicate, _ = statement.names
    value = statement.literal if rows.keeps_values else None
    if value is None and rows.schema is VALUES:
        return False
    if rows.schema is PAIRS and predicate not in IDENTITY_PREDICATES:
        rows.record_skipped_rows("whose relation is not owl:sameAs or skos:exactMatch", statement.position)
    elif value is None and not statement.is_object_entity:
        rows.record_skipped_rows(LITERAL_TAIL_CAUSE, statement.position)
    elif not is_predicate_defined:
        rows.record_skipped_rows("whose key the context does not define", statement.position)
    elif value is not None:
        rows.add_value(subject, predicate, *value)
    else:
        return True
    return False


class BlankNodeNamer:
    """Names the blank nodes of one source, such as `_:b1-79200b7fbff2`: by order of appearance and a content digest.

    Parsers give blank nodes random ids. These names are the same on every read, and differ between sources.
    """

    def __init__(self) -> None:
        self._provisional_names: dict[str, str] = {}
        self._digest = hashlib.sha256()

    def get_provisional_name(self, node_id: str) -> str:
        return self._provisional_names.setdefault(node_id, f"_:b{len(self._provisional_names) + 1}")

    def update_digest(self, names: tuple[str, ...]) -> None:
        """Call this for every statement, since literals may be all that distinguishes two sources."""
        self._digest.update(f"{' '.join(names)}\n".encode(errors="surrogatepass"))

    def get_final_names(self) -> dict[str, str]:
        """Maps each provisional name to its final one, after the last statement."""
        suffix = self._digest.hexdigest()[:12]
        return {name: f"{name}-{suffix}" for name in self._provisional_names.values()}


def add_rdf_rows(suffix: str, blocks: Iterator[TextBlock], rows: RowCollector) -> None:
    """Parses the text `blocks` of a file in the RDF format that `suffix` names."""
    format_name = FORMATS_BY_SUFFIX[suffix]
    check_rdf_schema(format_name, rows)
    if importlib.util.find_spec("pyoxigraph") is None:
        raise InputError(f"reading {rows.source} needs pyoxigraph: pip install pyoxigraph")
    add_statements(_parse_statements(suffix, blocks, rows), rows)


def _parse_statements(suffix: str, blocks: Iterator[TextBlock], rows: RowCollector) -> Iterator[Statement]:
    """Yields the statements that belong among the rows, each with the line that the parser had reached."""
    from pyoxigraph import BlankNode, Literal, NamedNode, RdfFormat, parse

    format_name = FORMATS_BY_SUFFIX[suffix]
    rdf_format = RdfFormat.from_extension(_SUFFIXES_BY_FORMAT[format_name][0].removeprefix("."))
    blocks = ((_LANGUAGE_TAG_UNDERSCORE.sub(r'"@\1-', text), first_line_number) for text, first_line_number in blocks)
    reader: Any = _LineReader(_validate_xml(blocks) if format_name == "RDF/XML" else blocks)
    blank_nodes = BlankNodeNamer()

    def get_name(term: Any) -> str:
        if isinstance(term, NamedNode):
            return term.value
        if isinstance(term, BlankNode):
            return blank_nodes.get_provisional_name(term.value)
        return str(term) if isinstance(term, Literal) else " ".join(map(get_name, term))

    try:
        # Lenient, so that one malformed literal does not reject the file. IRIs are validated below.
        for quad in parse(reader, rdf_format, lenient=True):
            rdf_object = quad.object
            terms = quad.subject, quad.predicate, rdf_object
            names = tuple(map(get_name, terms))
            blank_nodes.update_digest(names)
            literal = (rdf_object.value, rdf_object.language or "") if isinstance(rdf_object, Literal) else None
            statement = Statement(reader.line_number, names, isinstance(rdf_object, NamedNode | BlankNode), literal)
            is_predicate_defined = format_name != "JSON-LD" or ":" in names[1]
            if route_statement(statement, rows, is_predicate_defined):
                for term in terms:
                    if isinstance(term, NamedNode):
                        NamedNode(term.value)  # raises ValueError for an invalid IRI
                yield statement
    except SyntaxError as error:
        line_number = error.lineno or max(reader.line_number, 1)
        cause = re.sub(r"^Parser error .*?: ", "", error.msg)
        if format_name == "N-Triples" and "followed by a dot" in cause:
            # The parser detects a missing dot at the start of the next line, and its message is about quads.
            if error.offset == 1:
                line_number -= 1
            cause = "a dot must follow the third term"
        raise _make_parse_error(rows, suffix, line_number, cause) from None
    except InputError:
        raise
    except ValueError as error:
        raise _make_parse_error(rows, suffix, reader.line_number, str(error)) from None
    except MemoryError as error:
        if "buffer" not in str(error):
            raise
        message = f"{rows.location_prefix} {reader.line_number}: a term is longer than the parser's limit of 16 MiB"
        raise InputError(message) from None
    rows.new_names = blank_nodes.get_final_names()


class _LineReader:
    """A file object that returns at most one line per `read`, because the parser reports no triple's position."""

    def __init__(self, blocks: Iterator[TextBlock]) -> None:
        self._lines = (line for text, _ in blocks for line in io.BytesIO(text.encode()))
        self._current_line = io.BytesIO()
        self.line_number = 0

    def read(self, size: int) -> bytes:
        if chunk := self._current_line.read(size):
            return chunk
        if line := next(self._lines, b""):
            self._current_line = io.BytesIO(line)
            self.line_number += 1
        return self._current_line.read(size)


def _validate_xml(blocks: Iterator[TextBlock]) -> Iterator[TextBlock]:
    """Yields `blocks`, and raises `SyntaxError` for truncated XML and for OWL/XML. pyoxigraph accepts both."""

    def check_root(name: str, _: Any) -> None:
        parser.StartElementHandler = None
        if name == "http://www.w3.org/2002/07/owl# Ontology":
            raise SyntaxError("this is OWL/XML")

    parser = expat.ParserCreate(namespace_separator=" ")
    parser.StartElementHandler = check_root
    try:
        for block in blocks:
            parser.Parse(block[0])
            yield block
        parser.Parse("", True)
    except expat.ExpatError as error:
        raise SyntaxError(expat.ErrorString(error.code), (None, error.lineno, 0, None)) from None


def _make_parse_error(rows: RowCollector, suffix: str, line_number: int, cause: str) -> InputError:
    """Replaces the parser's message, `cause`, with advice where the fault is a common one."""
    format_name = FORMATS_BY_SUFFIX[suffix]
    if "No scheme found" in cause:
        # The standard base IRI is the file's location, with which the names would change whenever the file is moved.
        cause = "an IRI is relative; write it in full"
        if format_name in _BASE_IRI_HINTS:
            cause += f", or {_BASE_IRI_HINTS[format_name]}"
    elif "LoadDocumentCallback" in cause:
        cause = "its @context is in another document, and kgfast fetches nothing; copy the context into the file"
    elif "<!ENTITY" in cause:
        cause = "an <!ENTITY> must have its text in double quotes; kgfast fetches nothing from elsewhere"
    else:
        cause = " ".join(cause.split())[:200]
        if suffix == ".owl":
            cause += _OWL_HINT
    return InputError(f"{rows.location_prefix} {line_number}: cannot be read as {format_name}: {cause}")
