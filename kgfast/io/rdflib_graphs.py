"""Reads an `rdflib.Graph` or `rdflib.Dataset` by the same rules as an RDF file.

rdflib is not a dependency. A program that passes one of its objects has already imported it.
"""

import hashlib
import sys
from collections import defaultdict
from collections.abc import Iterator
from typing import Any

from kgfast.io.collector import RowCollector
from kgfast.io.normalization import convert_to_text
from kgfast.io.rdf import BlankNodeNamer, Statement, add_statements, check_rdf_schema, route_statement

_Triple = tuple[Any, Any, Any]
_MAX_FINGERPRINT_ROUNDS = 8  # blank nodes that differ only more hops away than this are ordered by their ids


def is_rdflib_graph(source: Any) -> bool:
    rdflib = sys.modules.get("rdflib")
    return rdflib is not None and isinstance(source, rdflib.Graph)


def get_literal(term: Any) -> tuple[str, str] | None:
    """Returns the text and the language of an `rdflib.Literal`, or None for any other object."""
    rdflib = sys.modules.get("rdflib")
    if rdflib is None or not isinstance(term, rdflib.Literal):
        return None
    return convert_to_text(str(term)), term.language or ""


def is_rdflib_entity(term: Any) -> bool:
    rdflib = sys.modules.get("rdflib")
    return rdflib is not None and isinstance(term, (rdflib.URIRef, rdflib.BNode))


def add_graph_rows(graph: Any, rows: RowCollector) -> None:
    check_rdf_schema("an rdflib graph", rows)
    add_statements(_convert_triples(graph, rows), rows)


def _convert_triples(graph: Any, rows: RowCollector) -> Iterator[Statement]:
    """Yields the statements that belong among the rows. They are sorted, as rdflib's order differs on every run."""
    blank_node_type = sys.modules["rdflib"].BNode
    # A Dataset has quads. Its named graphs are merged, as those of a file are.
    read_all = graph.quads if hasattr(graph, "quads") else graph.triples
    triples = {statement[:3] for statement in read_all((None, None, None))}
    fingerprints = _fingerprint_blank_nodes(triples, blank_node_type)
    blank_nodes = BlankNodeNamer()
    for node in sorted(fingerprints, key=lambda node: (fingerprints[node], str(node))):
        blank_nodes.get_provisional_name(str(node))

    def get_name(term: Any) -> str:
        return blank_nodes.get_provisional_name(str(term)) if isinstance(term, blank_node_type) else _format_term(term)

    named_triples = [(tuple(map(get_name, triple)), triple[2]) for triple in triples]
    named_triples.sort(key=lambda named_triple: named_triple[0])
    for row_number, (names, rdf_object) in enumerate(named_triples, 1):
        blank_nodes.update_digest(names)
        statement = Statement(row_number, names, is_rdflib_entity(rdf_object), get_literal(rdf_object))
        if route_statement(statement, rows):
            yield statement
    rows.new_names = blank_nodes.get_final_names()


def _format_term(term: Any) -> str:
    literal = get_literal(term)
    return str(term) if literal is None else '"{}"@{}'.format(*literal)


def _fingerprint_blank_nodes(triples: set[_Triple], blank_node_type: type) -> dict[Any, str]:
    """Returns a hash of each blank node's neighbourhood, by which the nodes can be ordered without their random ids.

    This is colour refinement: each round hashes a node's triples, with blank nodes replaced by their previous hashes.
    """
    incident_triples = defaultdict[Any, list[tuple[int, _Triple]]](list)
    for triple in triples:
        for index, term in enumerate(triple):
            if isinstance(term, blank_node_type):
                incident_triples[term].append((index, triple))

    fingerprints = dict.fromkeys(incident_triples, "")
    distinct_count = 0
    for _ in range(_MAX_FINGERPRINT_ROUNDS):
        refined = {}
        for node, occurrences in incident_triples.items():
            neighborhood = sorted(
                (index, [fingerprints[term] if term in fingerprints else _format_term(term) for term in triple])
                for index, triple in occurrences
            )
            refined[node] = hashlib.sha256(ascii(neighborhood).encode()).hexdigest()
        fingerprints = refined
        previous_count = distinct_count
        distinct_count = len(set(fingerprints.values()))
        if distinct_count in (previous_count, len(fingerprints)):  # no further round can split a group
            break
    return fingerprints
