"""Reading triples, pairs, queries and names from text files and from Python objects."""

import bz2
import csv
import gzip
import io
import random
import subprocess
import sys

import numpy as np
import pandas as pd
import pyarrow as pa
import pytest

from kgfast.errors import InputError
from kgfast.io import PAIRS, QUERIES, TRIPLES, read_names, read_rows

ROWS = [("Acme Corp", "based in", "São Paulo"), ("NA", "code", "007"), ("null", "knows", "7"), ("#1", "nan", "東京")]
HEADER = ("head", "relation", "tail")


def join_rows(rows, delimiter="\t", end="\n"):
    return "".join(delimiter.join(row) + end for row in rows)


@pytest.fixture
def write_file(tmp_path):
    def write_content(content, name="kg.tsv"):
        (tmp_path / name).write_bytes(content if isinstance(content, bytes) else content.encode())
        return tmp_path / name

    return write_content


def read_triples(source):
    return read_rows(source, TRIPLES, "left").names


FILE_VARIANTS = {
    "tabs": join_rows(ROWS),
    "commas": join_rows(ROWS, ","),
    "commas and spaces": join_rows(ROWS, ", "),
    "semicolons": join_rows(ROWS, ";"),
    "bars": join_rows(ROWS, "|"),
    "bars and spaces": join_rows(ROWS, " | "),
    "quoted": join_rows([[f'"{name}"' for name in row] for row in [HEADER, *ROWS]], ","),
    "CRLF": join_rows(ROWS, end="\r\n"),
    "CR": join_rows(ROWS, end="\r"),
    "no last line break": join_rows(ROWS).rstrip(),
    "BOM": "\ufeff" + join_rows(ROWS),
    "blank lines": "\n" + join_rows(ROWS, end="\n \n\t\t\n"),
    "empty spreadsheet rows": join_rows(ROWS, ",", "\n,,\n,,\n"),
    "padded rows": join_rows(ROWS, ";", ";;\n"),
    "title and header": "Our graph\nExported by Ann, 2024\n\n" + join_rows([HEADER, *ROWS], ","),
    "Excel's sep line": "sep=;\n" + join_rows([HEADER, *ROWS], ";"),
    "other order": join_rows((tail, head, relation) for head, relation, tail in [HEADER, *ROWS]),
    "Gephi": "Source,Target,Type\n" + join_rows(((head, tail, relation) for head, relation, tail in ROWS), ","),
    "pandas index": pd.DataFrame(ROWS, columns=HEADER).to_csv(),
    "kind beside type": join_rows([("from", "type", "to", "kind"), *((*row, "x") for row in ROWS)]),
    "source column": join_rows([("subject", "predicate", "object", "source"), *((*row, "web") for row in ROWS)]),
    "label column, left empty": join_rows([(*HEADER, "label"), *ROWS]),
    "quoted between tabs": join_rows([[f'"{name}"' for name in row] for row in [HEADER, *ROWS]]),
    "quoted between spaces": join_rows([[f'"{name}"' for name in row] for row in ROWS], " "),
    "quoted after spaces": join_rows([[f'"{name}"' for name in row] for row in ROWS], ", "),
    "R's row names": join_rows([HEADER, *((f'"{index}"', *row) for index, row in enumerate(ROWS, 1))]),
    "line break in a note": join_rows([(*HEADER, "note"), *((*row, '"two,\n""lines"""') for row in ROWS)], ","),
    "line break in a note between tabs": join_rows([(*HEADER, "note"), *((*row, '"two\nlines"') for row in ROWS)]),
    "stray quotes in notes": join_rows(
        [(*HEADER, "note"), (*ROWS[0], '"So'), *((*row, 'he said"') for row in ROWS[1:])]
    ),
    "comments": "#source: survey\n#version\t2\n" + join_rows(ROWS, end="\n# checked up to here\n"),
    "a long block of comments": "# one, two\n" * 300 + join_rows([HEADER, *ROWS], ";"),
    "header in a comment": "# " + join_rows((head, tail, relation) for head, relation, tail in [HEADER, *ROWS]),
    "count below the header": join_rows([HEADER, ("4",), *ROWS]),
    "Hetionet": join_rows([("source", "metaedge", "target"), *ROWS]),
    "Neo4j": "who:START_ID(Place),:END_ID(Place),:TYPE,type,since:int\n"
    + "".join(f"{h},{t},{r},x,7\n" for h, r, t in ROWS),
    "Neptune": "~id,~from,~to,~label\n" + "".join(f"e,{h},{t},{r}\n" for h, r, t in ROWS),
    "Neo4j with options": ":START_ID(Actor){id-type:string}\t:TYPE\t:END_ID(Film)\n" + join_rows(ROWS),
    "notes of many lines": join_rows([(*HEADER, "note"), *((*row, '"' + "a b\n" * 250 + '"') for row in ROWS)], ","),
    "caption called label": join_rows([(*HEADER, "label"), *((*row, f"of {row[0]}") for row in ROWS)]),
    "joined files": "\ufeff" + join_rows([HEADER, *ROWS[:2]]) + "\ufeff" + join_rows([HEADER, *ROWS[2:]]),
}


@pytest.mark.parametrize("variant", FILE_VARIANTS)
def test_file_variants_give_the_same_rows_without_warnings(write_file, variant, caplog):
    assert read_triples(write_file(FILE_VARIANTS[variant])) == ROWS
    assert not caplog.text


@pytest.mark.parametrize(
    "header",
    [
        "HEAD,Relation\xa0,Tail ",
        "Head Entity,relation_type,Tail Entity",
        "?s,?p,?o",
        "h,r,t",
        ":START_ID,:TYPE,:END_ID",
    ],
)
def test_header_spellings_are_recognized(write_file, header):
    assert read_triples(write_file(join_rows([header.split(","), *ROWS]))) == ROWS


@pytest.mark.parametrize("header", ["", "Left\tRight\n", "source_id\ttarget_id\n", "entity1\tentity2\n"])
def test_pairs_are_read_with_or_without_a_header(write_file, header):
    assert read_rows(write_file(header + "007\t7\nNA\tnull\n"), PAIRS, "pairs").names == [("007", "7"), ("NA", "null")]


def test_spaces_are_the_fallback_delimiter(write_file):
    assert read_triples(write_file("a  r  b\nParis,_Texas in c\nd r e \n")) == [
        ("a", "r", "b"),
        ("Paris,_Texas", "in", "c"),
        ("d", "r", "e"),
    ]


def test_tsv_strips_only_quotes_that_enclose_a_field(write_file):
    rows = [('"Quoted" name', "a,b,c", '5" disk'), ('"open', "x;y;z", "line\u2028separator\x0c"), ("a", "b", 'end"')]
    quoted = ('"5"" disk"', '"in"', r'"say \"hi\""')
    assert read_triples(write_file(join_rows([*rows, quoted]))) == [*rows, ('5" disk', "in", 'say "hi"')]


def test_title_without_a_header_is_skipped_with_a_warning(write_file, caplog):
    assert read_triples(write_file("Our graph\n" + join_rows(ROWS))) == ROWS
    assert "kg.tsv: rows left out: 1 read as a title, 'Our graph' (line 1)" in caplog.text


@pytest.mark.parametrize("first", [[], [HEADER]])
def test_each_header_of_concatenated_files_applies_to_the_rows_below_it(write_file, first):
    second = [("id", "Object", "Subject", "Predicate", "label"), *(("x", t, h, r, "1") for h, r, t in ROWS[2:])]
    assert read_triples(write_file(join_rows([*first, *ROWS[:2], *second, ("x", "a", "b", "c", "0")]))) == ROWS


@pytest.mark.parametrize(
    "rows",
    [
        [("e1", "r", "e2"), ("e2", "r", "e3")],
        [("node1", "knows", "node2"), ("node3", "likes", "node4")],
        [("start", "antonym", "end"), ("end", "synonym", "finish")],
        [("start", "antonym", "end")],
        [("a", "type", "object"), ("subject", "type", "object")],
        [("#metoo", "used_by", "ann"), ("#ff0000", "is", "red")],
    ],
    ids=lambda rows: " ".join(rows[0]),
)
def test_triples_that_look_like_headers_or_comments_are_kept(write_file, rows):
    assert read_triples(write_file(join_rows(rows))) == read_triples(write_file(join_rows(rows, " "))) == rows


def test_one_heading_may_be_unknown(write_file, caplog):
    assert (
        read_triples(write_file("source\ttarget\thow\tweight\n" + join_rows((h, t, r, "2") for h, r, t in ROWS)))
        == ROWS
    )
    assert "1 read as a header, ['source', 'target', 'how', 'weight'] (line 1)" in caplog.text
    pairs = [("Target", "Target_Corporation"), ("a", "b")]
    assert read_rows(write_file(join_rows(pairs)), PAIRS, "pairs").names == pairs


def test_header_words_directly_below_a_header_are_a_triple(write_file):
    rows = [("subject", "predicate", "object"), *ROWS]
    assert read_triples(write_file(join_rows([HEADER, *rows]))) == rows


RING = [(f"town{index}", "road" if index % 3 else "rail", f"town{(index + 1) % 30}") for index in range(30)]


@pytest.mark.parametrize(("delimiter", "header"), [("\t", []), (",", [HEADER]), (" ", []), (" ", [HEADER])])
def test_three_word_comments_are_skipped(write_file, delimiter, header, caplog):
    comments = [("#made", "by", "hand"), ("# ends", "right", "here"), ("#source:", "road", "survey"), ("#", "a", "b")]
    rows = [*RING, ("#1", "wins", "prize"), ("#tag", "road", "town1")]
    assert (
        read_triples(write_file(join_rows([comments[0], *header, *rows[:9], *comments[1:], *rows[9:]], delimiter)))
        == rows
    )
    assert "read as a comment (first at line 1)" in caplog.text


@pytest.mark.parametrize("header", ["node1 link node2", "V1 V2 V3", "0 1 2", "x_name relation y_name"])
def test_unknown_header_is_detected_because_it_shares_no_name(write_file, header, caplog):
    assert read_triples(write_file(join_rows([header.split(), *RING]))) == RING
    assert f"1 read as a header, {tuple(header.split())} (line 1)" in caplog.text


def test_a_first_triple_that_shares_no_name_is_kept(write_file, caplog):
    rows = [("lake1", "feeds", "river2"), *RING]
    assert read_triples(write_file(join_rows(rows))) == rows and not caplog.text
    rows = [("São Paulo", "type", "City"), *RING]
    assert read_triples(write_file(join_rows(rows))) == rows and "if it is a header, delete it" in caplog.text


@pytest.mark.parametrize("first", [HEADER, ("source", "target", "how")])
def test_concatenated_files_may_have_an_unknown_heading(write_file, first):
    reordered = [(head, tail, relation) for head, relation, tail in RING]
    rows = [first, *(RING if first == HEADER else reordered)[:15], ("source", "target", "how"), *reordered[15:]]
    assert read_triples(write_file(join_rows(rows))) == RING


def test_names_may_be_shared_by_two_of_neo4js_id_spaces(write_file):
    assert read_triples(write_file(join_rows([(":START_ID(Origin)", ":TYPE", ":END_ID(Goal)"), *RING]))) == RING


@pytest.mark.parametrize("extension", ["tsv.gz", "CSV.GZ", "tsv.bz2", "tsv.zst"])
def test_concatenated_compressed_files_are_read(write_file, extension):
    compressors = {"gz": gzip.compress, "z2": bz2.compress, "st": lambda data: pa.compress(data, "zstd", asbytes=True)}
    parts = (compressors[extension[-2:].lower()](join_rows(part).encode()) for part in (ROWS[:2], ROWS[2:]))
    assert read_triples(write_file(b"".join(parts), f"kg.{extension}")) == ROWS


def test_rows_record_their_line_numbers(write_file):
    path = write_file("Title\n" + join_rows([HEADER, *ROWS], end="\r\n\r\n"))
    assert read_rows(str(path), TRIPLES, "left").format_location(1) == f"{path}, line 6"


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (
            join_rows(ROWS) + "\na\tb\n",
            r"line 6: expected 3 fields \(head, relation, tail\) separated by tabs, found 2",
        ),
        ("a\tb\n" + join_rows(ROWS), "line 1: expected 3 fields"),
        (join_rows(ROWS) + "a r b\n", "line 5: .* separated by tabs, found 1"),
        (join_rows(ROWS, ",") + "Paris, Texas,in,USA\n", "line 5: .* separated by commas, found 4"),
        (
            join_rows((*row, "0.85") for row in ROWS),
            "line 1: .* found 4: .* header line at the top: head\trelation\ttail",
        ),
        ("<a> <r> <b> .\n", "line 1: .* change the file's extension to .nt"),
        (join_rows([*ROWS, ("a", "r", " ?")]), "line 5: the tail is \\?, so this is a query"),
        ("Source,Target,Type,Id,Label\na,b,Directed,0,knows\n", "line 1: 'Type' and 'Label' could each be the rel"),
        ("relation,tail,label\nr,b,1\n", "line 1: no heading .* identifies the head"),
        ("source,target,label\na,b,1\nb,c,0\n", "line 1: no heading .* identifies the relation"),
        ("Source,Target,Weight\na,b,2\n", "line 1: no heading .* identifies the relation"),
        ("_id,_labels,name,_start,_end,_type\n0,:Town,a,,,\n,,,0,1,ROAD\n", "line 1: .* mixes nodes with edges"),
        (":START_ID(Actor),:END_ID(Film),:TYPE\n1,2,IN\n2,1,IN\n", "line 1: '1' is an id in both Actor and Film"),
        ('head,relation,tail,note\na,r,b,"open\nc,r,d,"x"\n', "line 2: .* has no closing quote"),
        ('head,relation,tail,note\na,r,b,"two\nlines"\nc,,d,\n', "line 4: the relation column is empty"),
        (join_rows([(*HEADER, "note"), (*ROWS[0], "a", "b")]), "line 2: expected 4 fields .* found 5"),
        (
            join_rows([("head_id", "head_name", "relation", "tail"), (*ROWS[0], "a")]),
            "'head_id' and 'head_name' could each",
        ),
        (join_rows(ROWS) + "a\t\tb\n", "line 5: the relation column is empty"),
        (join_rows(ROWS, ",") + '"a,r,b\n', "line 5: .* has no closing quote"),
        (join_rows(ROWS) + "a\0\tr\tb\n", r"line 5: a name cannot hold '\\x00'"),
        ("a,b;c,d;e\n", "commas or at semicolons"),
        (join_rows(ROWS[1:3]).encode() + "é\tr\tb\n".encode("cp1252"), "line 3: this is not UTF-8"),
        (join_rows(ROWS).encode("utf-16"), "line 1: this is not UTF-8"),
        ("", "has no rows"),
        (join_rows([HEADER]), "has no rows"),
    ],
    ids=lambda value: ascii(value)[-30:],
)
def test_bad_files_are_reported_with_file_and_line(write_file, content, message):
    with pytest.raises(InputError, match=rf"kg\.tsv.*{message}"):
        read_triples(write_file(content))


def test_a_huge_bad_line_gives_a_short_message(write_file):
    with pytest.raises(InputError) as error:
        read_triples(write_file(join_rows(ROWS) + "x" * 100_000))
    assert len(str(error.value)) < 500


@pytest.mark.parametrize(
    "content", [b"plain text", gzip.compress(join_rows(ROWS).encode())[:-10]], ids=["plain", "truncated"]
)
def test_corrupt_gzip_is_rejected(write_file, content):
    with pytest.raises(InputError, match="not a whole gzip file"):
        read_triples(write_file(content, "kg.gz"))


class PolarsLike:
    columns = HEADER

    def iter_rows(self):
        return iter(ROWS)


@pytest.mark.parametrize(
    "make_source",
    [
        lambda: ROWS,
        lambda: (list(row) for row in ROWS),
        lambda: np.array(ROWS),
        lambda: pd.DataFrame(ROWS),
        lambda: pd.DataFrame(ROWS, columns=["Subject", "Predicate", "Object"]).assign(weight=1.5).iloc[:, ::-1],
        PolarsLike,
    ],
)
def test_python_objects_are_read(make_source):
    rows = read_triples(make_source())
    assert rows == ROWS
    assert type(rows[0][0]) is str


@pytest.mark.parametrize(
    ("source", "message"),
    [
        ([ROWS[0], ("a", "b")], "left, row 2: expected 3"),
        (["abc"], "row 1: expected 3 .* found 1"),
        ([{"a", "r", "b"}], "row 1: expected 3 .* found 1"),
        ([dict(zip(HEADER, ROWS[0], strict=True))], "row 1: expected 3 .* found 1"),
        ([("a", "r", 7)], "the tail column contains 7, which is not a string"),
        ([("a\nb", "r", "c")], r"cannot hold '\\n'"),
        ([("a\udcff", "r", "c")], r"cannot hold '\\udcff'"),
        (pd.read_csv(io.StringIO(join_rows(ROWS)), sep="\t", header=None), "row 2: .* nan.*keep_default_na=False"),
        (pd.DataFrame([list("abcd")], columns=list("wxyz")), r"the columns of left: expected 3 \(head, relation, tail"),
        ([], "left has no rows"),
    ],
)
def test_invalid_python_rows_are_reported(source, message):
    with pytest.raises(InputError, match=message):
        read_triples(source)


def test_non_iterable_source_raises_type_error():
    with pytest.raises(TypeError, match="left must be a path"):
        read_triples(None)


NAMES = ["name", "Washington, D.C.", '"Quoted" name', "New York City", "007", "#1", "#tag"]


def test_a_list_of_names_has_no_header_and_no_delimiter(write_file):
    path = write_file("\ufeff# Candidates\r\n" + "\r\n\r\n".join(NAMES), "names.txt")
    for source in (path, NAMES, pd.Series(NAMES), pd.DataFrame({"candidate": NAMES})):
        assert read_names(source, "left").names == [(name,) for name in NAMES]


def test_a_list_of_names_saved_by_a_spreadsheet(write_file):
    path = write_file('"Washington, D.C."\n"""Heroes"""\nParis, Texas\nNA,\n', "names.CSV")
    assert read_names(path, "left").names == [("Washington, D.C.",), ('"Heroes"',), ("Paris, Texas",), ("NA",)]


def test_a_table_is_not_a_list_of_names(write_file):
    with pytest.raises(InputError, match="line 2: expected one name a line, found 2"):
        read_names(write_file("a\nb\tc\n"), "left")


def test_random_names_round_trip_through_tsv_and_csv(write_file):
    rng = random.Random(0)

    def generate_name():
        return "".join(rng.choices("ab07 ,;|\"'\\#é東🙂", k=rng.randint(1, 8))).strip().lstrip("# ") or "x"

    for _ in range(60):
        rows = [(generate_name(), generate_name(), generate_name()) for _ in range(rng.randint(1, 15))]
        text = io.StringIO()
        csv.writer(
            text, delimiter=rng.choice(",;\t"), quoting=rng.choice([csv.QUOTE_MINIMAL, csv.QUOTE_ALL])
        ).writerows([HEADER, *rows])
        assert read_triples(write_file(text.getvalue())) == rows


def test_random_bytes_give_rows_or_an_input_error(write_file):
    rng = random.Random(0)
    success_count = 0
    for _ in range(150):
        content = bytearray(rng.choice(list(FILE_VARIANTS.values())).encode())
        for _ in range(rng.randint(1, 4)):
            content[rng.randrange(len(content))] = rng.choice(b'\t\n\r\0 ,;|"a\xff')
        try:
            rows = read_triples(write_file(bytes(content)))
        except InputError as error:
            assert "kg.tsv" in str(error)
        else:
            success_count += 1
            assert all(len(row) == 3 and all(name.strip() for name in row) for row in rows)
    assert 0 < success_count < 150


@pytest.mark.parametrize("name", ["kg.xml", "kg.n3.gz", "kg.XLSX", "kg.json", "kg.nt.xz"])
def test_unsupported_extensions_are_rejected_even_if_the_content_parses(write_file, name):
    with pytest.raises(InputError, match=f"{name}: kgfast does not read"):
        read_triples(write_file(join_rows(ROWS), name))
    with pytest.raises(InputError, match=f"{name}: kgfast does not read"):
        read_names(write_file("a\nb\n", name), "left")


def test_the_first_error_is_reported(write_file):
    for later_line in ("a,b\n", '"a,r,b\n', ",r,b\n"):
        with pytest.raises(InputError, match="line 13: the relation column is empty"):
            read_triples(write_file(join_rows(ROWS * 3, ",") + "a,,b\n" + later_line))
    with pytest.raises(InputError, match=r"row 2: the tail column contains \['b'\]"):
        read_triples([ROWS[0], ("a", "r", ["b"]), ("a", "r")])


def test_a_subclass_of_str_becomes_str_even_after_an_equal_name():
    assert {type(name) for row in read_triples([*ROWS, *np.array(ROWS)]) for name in row} == {str}


# Without the question mark, the last three would be read as headers.
QUERY_ROWS = [
    ("acme", "based_in", "?"),
    ("?", "in", "007"),
    ("head", "relation", "?"),
    ("?", "p", "o"),
    ("s", "?", "o"),
]


def read_queries(source):
    return read_rows(source, QUERIES, "queries").names


@pytest.mark.parametrize("delimiter", ["\t", ", ", " "])
@pytest.mark.parametrize("header", [[], [HEADER]], ids=["no header", "header"])
def test_queries_are_not_read_as_headers(write_file, delimiter, header, caplog):
    for rows in (QUERY_ROWS, QUERY_ROWS[::-1], *([query] for query in QUERY_ROWS)):
        assert read_queries(write_file(join_rows(header + rows, delimiter).rstrip())) == rows
    assert not caplog.text


@pytest.mark.parametrize("first", ["acme based_in ?", "?,based_in,Paris", '"acme";"based_in";"?"'])
def test_a_query_with_the_wrong_delimiter_is_not_a_title(write_file, first):
    with pytest.raises(InputError, match=r"line 1: expected 3 fields .* separated by tabs, found 1"):
        read_queries(write_file(f"{first}\n{join_rows(QUERY_ROWS)}"))


def test_a_title_may_be_a_question(write_file):
    assert read_queries(write_file(f"Who is where?\n{join_rows(QUERY_ROWS)}")) == QUERY_ROWS


@pytest.mark.parametrize("delimiter", ["\t", ",", ";", "|", " "])
@pytest.mark.parametrize("rows", [[("acme", "based_in", "007"), HEADER], [("acme", "based_in", "007")]])
def test_a_table_of_results_reads_as_triples(write_file, delimiter, rows, caplog):
    table = [(*HEADER, "score", "rank"), *((*row, "0.5", "1") for row in rows)]
    assert read_triples(write_file(join_rows(table, delimiter))) == rows
    assert not caplog.text


@pytest.mark.parametrize(("delimiter", "name"), [(",", "a|b|c"), (";", "Paris, Texas, USA")])
def test_extra_columns_do_not_make_punctuation_in_names_the_delimiter(write_file, delimiter, name):
    table = [(*HEADER, "score", "rank"), *((name, "in", tail, "0.5", "1") for tail in "xy")]
    assert read_triples(write_file(join_rows(table, delimiter))) == [(name, "in", "x"), (name, "in", "y")]


@pytest.mark.slow
def test_reading_never_imports_pandas(write_file, tmp_path):
    """pyarrow's conversions would, and that import takes longer than a small `extend`."""
    rows = [(*row, label) for row in RING * 200 for label in "10"]
    pd.DataFrame(rows[:10], columns=[*HEADER, "label"]).to_parquet(tmp_path / "kg.parquet")
    write_file(gzip.compress(join_rows(rows).encode()), "kg.tsv.gz")
    write_file('?s\t?p\t?o\n<a>\t<r>\t<b>\n<a>\t<r>\t"x"\n', "sparql.tsv")
    write_file("<e:a> <e:r> <e:b> .", "kg.nt")
    program = """
import sys
from kgfast.io import TRIPLES, read_names, read_rows
assert "pyarrow" not in sys.modules
counts = [len(read_rows(source, TRIPLES, "")) for source in (*sys.argv[1:], [("a", "r", "b")])]
print(*counts, len(read_names(["a"], "")), "pandas" in sys.modules)
"""
    paths = sorted(tmp_path.iterdir())
    result = subprocess.run([sys.executable, "-P", "-c", program, *paths], capture_output=True, text=True)
    assert result.stdout == "1 5 6000 1 1 1 False\n", result.stderr
