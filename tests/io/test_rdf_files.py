import gzip
import json
import re
import socket
import sys

import pytest

from kgfast.errors import InputError
from kgfast.io import PAIRS, TRIPLES, read_names, read_rows

EX = "http://example.org/"
ROWS = [
    (f"{EX}acme", f"{EX}based_in", f"{EX}São_Paulo"),
    (f"{EX}acme", "http://www.w3.org/1999/02/22-rdf-syntax-ns#type", f"{EX}007"),
    (f"{EX}NA", f"{EX}knows", f"{EX}a%20b"),
]
NT = "".join(f"<{head}> <{relation}> <{tail}> .\n" for head, relation, tail in ROWS)
PREFIX = f"@prefix : <{EX}> .\n"
TTL = f"{PREFIX}@base <{EX}> .\n:acme :based_in :São_Paulo ;\n  a :007 .\n\n<NA> :knows <a%20b> .\n"
XML = f"""<rdf:RDF xmlns:rdf="http://www.w3.org/1999/02/22-rdf-syntax-ns#" xmlns="{EX}">
<rdf:Description rdf:about="{EX}acme"><based_in rdf:resource="{EX}São_Paulo"/>
<rdf:type rdf:resource="{EX}007"/><name xml:lang="zh-classical">x</name></rdf:Description>
<rdf:Description rdf:about="{EX}NA"><knows rdf:resource="{EX}a%20b"/></rdf:Description>
</rdf:RDF>"""
JSON_LD = json.dumps([{"@id": h, r: {"@id": t}, "undefined": {"@id": t}, f"{EX}size": 7} for h, r, t in ROWS])


@pytest.fixture
def read_rdf(tmp_path):
    def write_and_read(content, name="kg.ttl"):
        content = content if isinstance(content, bytes) else content.encode()
        (tmp_path / name).write_bytes(gzip.compress(content) if name.lower().endswith(".gz") else content)
        return read_rows(tmp_path / name, TRIPLES, "left")

    return write_and_read


TEXT_VARIANTS = {
    "plain": lambda text: text,
    "BOM": lambda text: "\ufeff" + text,
    "CRLF": lambda text: text.replace("\n", "\r\n"),
    "CR": lambda text: text.replace("\n", "\r"),
    "no last line break": str.rstrip,
    "comments and blank lines": lambda text: "# Our graph\n" + text.replace("\n", " # note\n\n"),
    "escapes": lambda text: text.replace(":São_Paulo", f"<{EX}São_Paulo>").replace("ã", r"\u00E3"),
}


@pytest.mark.parametrize("variant", TEXT_VARIANTS)
@pytest.mark.parametrize("name", ["kg.nt", "kg.ttl", "KG.NT.GZ", "kg.v2.Ttl.gz"])
def test_one_graph_gives_the_same_names_without_warnings(read_rdf, name, variant, caplog):
    assert read_rdf(TEXT_VARIANTS[variant](NT if ".nt" in name.lower() else TTL), name).names == ROWS
    assert not caplog.text


OTHER_FORMATS = {
    "kg.nt": f'{NT}<{EX}a> <{EX}name> "x"@zh-classical .',
    "kg.ttl": f'{TTL}:a :name "x"@zh-classical, "y"@en_US .',
    "kg.nq": NT.replace(" .\n", f" <{EX}graph> .\n", 2),
    "kg.trig": f"{PREFIX}:graph {{ {NT} }}",
    "kg.rdf": XML,
    "kg.OWL.gz": f'<!DOCTYPE rdf:RDF [<!ENTITY ex "{EX}">]>' + XML.replace(f'about="{EX}', 'about="&ex;'),
    "kg.jsonld": JSON_LD,
}


@pytest.mark.parametrize("name", OTHER_FORMATS)
def test_every_format_gives_the_same_names_whatever_its_values(read_rdf, name):
    assert sorted(read_rdf(OTHER_FORMATS[name], name).names) == sorted(ROWS)


@pytest.mark.parametrize("scheme", ["file", "http"])
def test_nothing_that_a_file_points_to_is_fetched(read_rdf, tmp_path, scheme):
    (tmp_path / "other").write_text(json.dumps({"@context": {"@vocab": EX}}))
    with socket.create_server(("127.0.0.1", 0)) as server:
        other = (tmp_path / "other").as_uri() if scheme == "file" else f"http://127.0.0.1:{server.getsockname()[1]}/"
        for context in (other, {"@import": other}):
            with pytest.raises(InputError, match="fetches nothing; copy the context"):
                read_rdf(json.dumps({"@context": context, "@id": f"{EX}a", "r": {"@id": f"{EX}b"}}), "kg.jsonld")
        with pytest.raises(InputError, match="fetches nothing"):
            read_rdf(f'<!DOCTYPE rdf:RDF [<!ENTITY x SYSTEM "{other}">]>' + XML.replace(">x<", ">&x;<"), "kg.rdf")
        assert read_rdf(f'<!DOCTYPE rdf:RDF SYSTEM "{other}">{XML}', "kg.rdf").names == ROWS
        server.setblocking(False)
        with pytest.raises(BlockingIOError):
            server.accept()


def test_rows_have_their_line_numbers(read_rdf):
    assert read_rdf(TTL).numbers.tolist() == [3, 4, 6]
    rows = read_rdf(f"# {'long ' * 2000}\n\n{NT}".rstrip(), "kg.nt")
    assert rows.numbers.tolist() == [3, 4, 5]
    assert rows.format_location(0).endswith("kg.nt, line 3")


def test_values_are_skipped_with_one_warning(read_rdf, caplog):
    assert read_rdf(TTL + f':acme :label "{EX}x", "Acmé"@fr, 7, """two\nlines""" .\n').names == ROWS
    [warning] = caplog.messages
    assert re.search(r"kg\.ttl: rows left out: 4 whose tail is a value .*first at line 7", warning)


def test_annotated_triples(read_rdf, caplog):
    text = PREFIX + "[] :r :b {| :source :web |} .\n"
    assert [row[2] for row in read_rdf(text).names] == [f"{EX}b", f"{EX}web"]
    assert "1 whose tail is a value" in caplog.text
    assert read_rdf(text).names == read_rdf(text).names


BLANK_NODE_TURTLE = PREFIX + ':a :r [ :name "Ann" ], [], _:b1, ( :c :d ) .\n_:b1 :r :a .\n'


def get_blank_nodes(rows):
    return {name for row in rows.names for name in row if name.startswith("_:")}


def test_blank_nodes_get_the_same_names_on_every_read(read_rdf):
    rows = read_rdf(BLANK_NODE_TURTLE)
    assert len(get_blank_nodes(rows)) == 5
    assert rows.names[2][2] == rows.names[-1][0]
    for variant in TEXT_VARIANTS.values():
        assert read_rdf(variant(BLANK_NODE_TURTLE), "copy.ttl.gz").names == rows.names


def test_names_of_blank_nodes_are_fixed_because_saved_runs_hold_them(read_rdf):
    expected = [("_:b1-79200b7fbff2", f"{EX}r", f"{EX}a")]
    assert read_rdf(PREFIX + "[] :r :a .").names == read_rdf(f"_:x <{EX}r> <{EX}a> .", "kg.nt").names == expected


@pytest.mark.parametrize("other", [BLANK_NODE_TURTLE + ":a :r :e .", BLANK_NODE_TURTLE.replace("Ann", "Bob")])
def test_two_files_share_no_blank_node(read_rdf, other):
    assert not get_blank_nodes(read_rdf(BLANK_NODE_TURTLE)) & get_blank_nodes(read_rdf(other))


@pytest.mark.parametrize(
    ("name", "content", "message"),
    [
        ("kg.ttl", TTL + "ex:a :r :b .", ", line 7: cannot be read as Turtle: The prefix ex: has not been declared"),
        ("kg.ttl", TTL + ":a :r", ", line 7: .*Unexpected end"),
        ("kg.ttl", PREFIX + ":a :r <#me> .", ", line 2: .*relative.*@base"),
        ("kg.nt", NT + "<a> <r> <b> .", ", line 4: .*relative; write it in full$"),
        ("kg.nt", NT.replace("007> .", "007>"), ", line 2: .*a dot must follow"),
        ("kg.nt", NT.replace("007>", f"007> <{EX}graph>"), ", line 2: .*a dot must follow the third term"),
        ("kg.nt", NT.replace("%20", " "), ", line 3: .*Invalid IRI code point ' '"),
        ("kg.nt", TTL, ", line 1: cannot be read as N-Triples"),
        ("kg.nt", NT.encode("cp1252"), ", line 1: this is not UTF-8"),
        ("kg.ttl", PREFIX, " has no rows"),
        ("kg.ttl", PREFIX + ':a :r "b" .', " has no rows other than 1 whose tail is a value"),
        ("kg.rdf", XML.removesuffix("</rdf:RDF>"), ", line 5: cannot be read as RDF/XML: no element found"),
        ("kg.rdf", XML.replace(f'about="{EX}', 'about="#'), ", line 2: .*relative.*xml:base"),
        ("kg.owl", TTL, ", line 1: .*Turtle must end in .ttl"),
        ("kg.owl", '<Ontology xmlns="http://www.w3.org/2002/07/owl#"><Import/></Ontology>', ", line 1: .*OWL/XML"),
        ("kg.jsonld", JSON_LD.replace(f"{EX}NA", "NA"), ", line 1: .*relative.*@base"),
    ],
    ids=lambda value: ascii(value)[-20:],
)
def test_bad_files_are_reported_with_file_and_line(read_rdf, name, content, message):
    with pytest.raises(InputError, match=name + message):
        read_rdf(content, name)


def test_a_term_too_long_for_the_parser(read_rdf):
    with pytest.raises(InputError, match=r"line 2: .*16 MiB"):
        read_rdf(f"{PREFIX}:a :r <{'x' * 2**24}> .")


def test_rdf_is_rejected_as_names_and_as_pairs_if_it_has_no_identity_statement(tmp_path):
    (tmp_path / "kg.nt").write_text(NT, encoding="utf-8")
    with pytest.raises(InputError, match="no rows other than 3 whose relation is not owl:sameAs"):
        read_rows(tmp_path / "kg.nt", PAIRS, "pairs")
    with pytest.raises(InputError, match="only as triples"):
        read_names(tmp_path / "kg.nt", "left")


def test_without_pyoxigraph(read_rdf, monkeypatch):
    monkeypatch.setitem(sys.modules, "pyoxigraph", None)
    with pytest.raises(InputError, match=r"kg\.ttl needs pyoxigraph: pip install pyoxigraph"):
        read_rdf(TTL)
