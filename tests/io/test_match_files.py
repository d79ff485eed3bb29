import csv
import random

import numpy as np
import pyoxigraph
import pytest

from kgfast import InputError, Table
from kgfast.alignment.aligner import Match
from kgfast.alignment.explanations import MatchedNeighbors
from kgfast.data.splits import Triple
from kgfast.errors import NoRowsError
from kgfast.io import PAIRS, read_rows
from kgfast.io.table import get_table_writer

EX = "http://example.org/"
SAME_AS = "http://www.w3.org/2002/07/owl#sameAs"
IRIS = [f"{EX}São_Paulo", f"{EX}a%20b", f"{EX}O'Hara/", f"{EX}x?y=1#z:", "urn:isbn:1", "HP:0001", "no:1", "kgfast1:x"]
NON_IRIS = [
    "abt12",
    "a b",
    "a%20b",
    "_:b1-79200b7fbff2",
    " 東京 ",
    '"Heroes"',
    "<a>",
    "# hash",
    "=1+1",
    "x:",
    "\\u0041",
]
NON_IRIS += [f"{EX}a b", f"{EX}100%", f"{EX}a> <x:y> <x:z> . #", "urn:kgfast:left:abt12", "a\u2028b", "?", "subject"]
for_both_formats = pytest.mark.parametrize("name", ["m.nt", "M.sssom.tsv"])


def make_table(pairs, score=0.5):
    table = Table(Match, (Match(*pair, score) for pair in pairs))
    table.min_score = score
    return table


def read_pairs(path):
    return read_rows(path, PAIRS, "pairs").names


def read_sssom_rows(path):
    lines = path.read_text(encoding="utf-8").split("\n")
    return list(csv.DictReader((line for line in lines if not line.startswith("#")), delimiter="\t"))


@for_both_formats
def test_names_round_trip_exactly_without_warnings(tmp_path, name, caplog):
    rng = random.Random(0)
    fragments = [*"ab1:/#?%@[]'\" .é\xa0\u200c\ufeff\x7f", "//", "%41"]
    names = (
        IRIS
        + NON_IRIS
        + [rng.choice(["x", "x:", "x://", EX]) + "".join(rng.choices(fragments, k=4)) for _ in range(999)]
    )
    pairs = [*zip(names, reversed(names), strict=True), ("abt12", "abt12")]
    make_table(pairs, 0.0).with_columns(
        because=["a\rb\nc", *names], left_label=(["yes", "no"] * len(pairs))[: len(pairs)]
    ).save(tmp_path / name)
    caplog.clear()
    assert read_pairs(tmp_path / name) == pairs
    assert not caplog.text


def test_triples_are_valid_and_only_non_iri_names_are_wrapped(tmp_path, caplog):
    make_table((name, name) for name in IRIS + NON_IRIS).save(tmp_path / "m.nt")
    triples = [tuple(term.value for term in quad.triple) for quad in pyoxigraph.parse(path=tmp_path / "m.nt")]
    assert triples[: len(IRIS)] == [(iri, SAME_AS, iri) for iri in IRIS]
    assert triples[len(IRIS) + 1] == ("urn:kgfast:left:a%20b", SAME_AS, "urn:kgfast:right:a%20b")
    assert len(triples) == len(IRIS + NON_IRIS)
    assert "'abt12' becomes urn:kgfast:left:abt12" in caplog.text


def test_sssom_has_its_metadata_and_curies(tmp_path):
    table = make_table([(f"{EX}a", "HP:1"), ("b c", "owl:Thing")], 0.25)
    table.with_columns(because=['"x" = y', "z"], left_label=["A", ""]).save(tmp_path / "m.sssom.tsv")
    first, *lines = (tmp_path / "m.sssom.tsv").read_text().splitlines()
    assert first.startswith("#mapping_set_id: urn:kgfast:matches:")
    assert lines == [
        "#curie_map:",
        "#  semapv: https://w3id.org/semapv/vocab/",
        "#  skos: http://www.w3.org/2004/02/skos/core#",
        '#  HP: "HP:"',
        f'#  kgfast1: "{EX}"',
        '#  kgfast2: "urn:kgfast:left:"',
        "#license: https://w3id.org/sssom/license/unspecified",
        "#mapping_tool: kgfast",
        "subject_id\tpredicate_id\tobject_id\tmapping_justification\tconfidence\tsubject_label\tcomment",
        'kgfast1:a\tskos:exactMatch\tHP:1\tsemapv:UnspecifiedMatching\t0.25\tA\t"""x"" = y"',
        "kgfast2:b%20c\tskos:exactMatch\towl:Thing\tsemapv:UnspecifiedMatching\t0.25\t\tz",
    ]


@pytest.mark.parametrize("raw", [-0.25, 1.5])
def test_raw_scores_are_kept_but_not_as_confidences(tmp_path, raw):
    path = tmp_path / "m.sssom.tsv"
    table = Table(Match, [Match("a", "b", 0.5), Match("c", "d", raw)])
    table.min_score = -1
    table.save(path)
    assert [(float(row["score"]), "confidence" in row) for row in read_sssom_rows(path)] == [(0.5, False), (raw, False)]
    assert "slot_name: score" in path.read_text()
    assert read_pairs(path) == [("a", "b"), ("c", "d")]


def test_sssom_reads_back_from_a_spreadsheet_but_not_when_concatenated(tmp_path):
    make_table([(f"{EX}a", "b c")]).save(path := tmp_path / "m.sssom.tsv")
    text = path.read_text().replace("kgfast1:a", " kgfast1:a ")
    with (tmp_path / "sheet.csv").open("w", newline="") as file:
        csv.writer(file).writerows((line.split("\t") + [""] * 4)[:5] for line in text.splitlines())
    assert read_pairs(tmp_path / "sheet.csv") == [(f"{EX}a", "b c")]
    path.write_text(text + text.replace(EX, f"{EX}other/"))
    with pytest.raises(InputError, match="prefix kgfast1 twice"):
        read_pairs(path)


@for_both_formats
def test_an_empty_table_gives_a_file_with_no_pairs(tmp_path, name):
    Table(Match).save(tmp_path / name)
    with pytest.raises(NoRowsError):
        read_pairs(tmp_path / name)


@for_both_formats
def test_an_existing_file_is_replaced_only_with_overwrite(tmp_path, name):
    path = tmp_path / name
    make_table([("a", "b")]).save(path)
    with pytest.raises(InputError, match="exists"):
        make_table([("x", "y")]).save(path)
    assert read_pairs(path) == [("a", "b")]
    make_table([("x", "y")]).save(path, overwrite=True)
    assert read_pairs(path) == [("x", "y")]


@for_both_formats
def test_by_default_only_scores_of_at_least_0_9_are_written(tmp_path, name, caplog):
    scores = np.float32([0.0, 0.9, 0.899, 1.0]).tolist()
    table = Table(Match, (Match(f"x:{index}", f"y:{index}", score) for index, score in enumerate(scores)))
    table.save(tmp_path / name)
    assert read_pairs(tmp_path / name) == [("x:1", "y:1"), ("x:3", "y:3")]
    assert "omitted 2 matches that score below 0.9" in caplog.text
    assert len(table) == 4


@for_both_formats
def test_an_invalid_table_leaves_no_file(tmp_path, name):
    for table in (Table(Triple), Table(MatchedNeighbors)):
        with pytest.raises(InputError, match="only for matches"):
            table.save(tmp_path / name)
    with pytest.raises(InputError, match="only for matches"):
        get_table_writer(tmp_path / name, False, is_match_table=False)
    for invalid_name in (" ", "a\tb", "\udcff"):
        with pytest.raises(InputError, match="a name cannot"):
            make_table([("a", "b"), ("c", invalid_name)]).save(tmp_path / name)
    assert not list(tmp_path.iterdir())


def test_pairs_among_other_triples(tmp_path, caplog):
    (tmp_path / "links.ttl").write_text(
        f"@prefix : <{EX}> . @prefix skos: <http://www.w3.org/2004/02/skos/core#> .\n"
        f':a <{SAME_AS}> :x, "text" ; skos:prefLabel "A" .\n:b skos:exactMatch :y ; skos:broadMatch :z .\n'
    )
    assert read_pairs(tmp_path / "links.ttl") == [(f"{EX}a", f"{EX}x"), (f"{EX}b", f"{EX}y")]
    [warning] = caplog.messages
    assert "1 whose tail is a value" in warning and "2 whose relation is not owl:sameAs" in warning
