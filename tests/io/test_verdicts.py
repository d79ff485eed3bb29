"""A removal file with a verdict column removes the rows marked wrong, and an unclear column is rejected."""

import csv

import pandas as pd
import pytest

from kgfast.errors import InputError, NoRowsError
from kgfast.io import REMOVALS, read_rows
from kgfast.io import TRIPLES as TRIPLE_SCHEMA
from support.alignment import write_rows

AUDIT_HEADER = ("head", "relation", "tail", "score", "end", "replacement")
TRIPLES = [("a", "r", "b"), ("b", "r", "c"), ("c", "r", "d"), ("d", "r", "a")]
AUDIT_ROWS = [
    (*TRIPLES[0], "-2.5", "tail", "c"),
    (*TRIPLES[1], "-1.0", "", ""),
    (*TRIPLES[2], "0.0", "head", "1"),
    (*TRIPLES[3], "1.0", "", ""),
]
WRONG_TRIPLES = [TRIPLES[0], TRIPLES[3]]


def make_review(columns):
    """`columns` maps each added heading to its four fields, separated by bars."""
    fields = [text.split("|") for text in columns.values()]
    return [(*AUDIT_HEADER, *columns), *((*row, *added) for row, *added in zip(AUDIT_ROWS, *fields, strict=True))]


def read_removals(source):
    return read_rows(source, REMOVALS, "remove", keeps_values=True)


@pytest.fixture
def read_tsv(tmp_path):
    return lambda rows: read_removals(write_rows(tmp_path / "review.tsv", rows)).names


@pytest.mark.parametrize(
    "columns",
    [
        {"wrong": "yes|no||Yes"},
        {"wrong": "x|||X"},
        {"wrong": "1|0||1"},
        {"wrong": "wrong|ok|?|wrong"},
        {"Is wrong?": "y|n||y"},
        {"is_incorrect": "TRUE|FALSE|FALSE|TRUE"},
        {"Wrong (y/n)": "y|n|unsure|y"},
        {"not ok": "x|||x"},
        {"remove": "\u2713|||\u2713"},
        {"to delete": "1|0|0|1"},
        {"correct": "no|yes||no"},
        {"correct": "\u2717|\u2714\ufe0f||\u2717"},
        {"OK?": "n|y|-|n"},
        {"valid": "false|true||false"},
        {"keep": "0|1||0"},
        {"label": "0.0|1.0|nan|0.0"},
        {"label": "-1|1|1|-1"},
        {"label": "no|yes||no"},
        {"verdict": "wrong|right||Wrong."},
        {"verdict": "false|true||false"},
        {"action": "delete|keep||remove"},
        {"right/wrong": "wrong|right|right|wrong"},
        {"wrong": "x|||x", "notes": "should be c|looks right, keep||no source"},
        {"wrong": "yes|no||yes", "checked": "x|x||x", "by whom": "ann|bob||ann"},
        {"wrong": "yes|no||", "correct": "no|||no"},
        {"head_label": "no|yes|x|1", "wrong": "x|||x"},
    ],
    ids=str,
)
def test_only_the_rows_marked_wrong_are_removed(read_tsv, columns, caplog):
    assert read_tsv(make_review(columns)) == WRONG_TRIPLES
    assert "rows left out: 2 not marked for removal in the column" in caplog.text


@pytest.mark.parametrize(
    ("columns", "line"),
    [
        ({"check": "x|||x"}, 2),
        ({"correct": "|x||"}, 3),
        ({"keep": "|x|x|"}, 3),
        ({"verdict": "yes|no||yes"}, 2),
        ({"verified": "yes|no||yes"}, 2),
        ({"confirmed": "TRUE|TRUE|TRUE|TRUE"}, 2),
        ({"not wrong": "no|yes||no"}, 2),
        ({"wrong (1=no)": "0|1||0"}, 2),
        ({"wrong": "yes|x||yes"}, 3),
        ({"wrong": "yes|no|only the tail|yes"}, 4),
        ({"remove": "ok|||ok"}, 2),
        ({"negative": "negative|positive||negative"}, 2),
        ({"label": "-1|1|0|-1"}, 4),
        ({"label": "0.1|0.9|0.8|0.2"}, 2),
        ({"Bewertung": "schlecht|gut|gut|schlecht"}, 2),
        ({"review": "|||"}, 2),
        ({"notes": "|actually correct||"}, 3),
        ({"notes": "wrong|||wrong"}, 2),
        ({"checked": "x|x||"}, 2),
        ({"notes": "asked the owner||typo|"}, 2),
        ({"comment": "|delete this||"}, 3),
        ({"confidence": "0|1|1|0"}, 2),
        ({"because": "wrong|ok|ok|wrong"}, 2),
        ({"because": "a -r-> b|x||"}, 3),
        ({"wrong": "yes|no||yes", "second opinion": "|yes||"}, 3),
        ({"wrong": "yes|no||yes", "remove": "yes|no||no"}, 5),
    ],
    ids=str,
)
def test_an_unclear_column_is_rejected_by_name_and_line(read_tsv, columns, line):
    with pytest.raises(InputError, match=f"review.tsv, line {line}: ") as error:
        read_tsv(make_review(columns))
    assert f"the column {list(columns)[-1]!r}" in str(error.value)


@pytest.mark.parametrize("columns", [{}, {"notes": "typo|typo|typo|typo"}, {"because": "a -ok-> b|||"}], ids=str)
def test_without_a_verdict_column_every_row_is_removed(read_tsv, columns):
    assert read_tsv(make_review(columns)) == TRIPLES


def test_other_columns_of_an_export_are_ignored(read_tsv):
    header = ("", "subject", "predicate", "object", "weight", "source")
    rows = [("0", *TRIPLES[0], "2.5", "crawl"), ("1", *TRIPLES[1], "0", "unknown")]
    assert read_tsv([header, *rows]) == TRIPLES[:2]


@pytest.mark.parametrize("columns", [{"wrong": "|||"}, {"correct": "yes|yes||"}], ids=str)
def test_a_review_that_marks_nothing_wrong_removes_nothing(read_tsv, columns):
    with pytest.raises(NoRowsError, match="4 not marked for removal"):
        read_tsv(make_review(columns))


@pytest.mark.parametrize(
    ("heading", "fields"), [("wrong", [True, False, None, True]), ("label", [0, 1, None, 0]), ("remove", [*"x  x"])]
)
def test_every_format_selects_the_same_rows(heading, fields, tmp_path):
    frame = pd.DataFrame(AUDIT_ROWS, columns=AUDIT_HEADER).astype({"score": float}).assign(**{heading: fields})
    frame.to_csv(tmp_path / "indexed.csv")
    frame.to_csv(tmp_path / "quoted.csv", index=False, sep=";", quoting=csv.QUOTE_ALL, encoding="utf-8-sig")
    frame.to_parquet(tmp_path / "review.parquet")
    for source in (*tmp_path.iterdir(), frame, frame.convert_dtypes(), frame.iloc[:, ::-1]):
        assert read_removals(source).names == WRONG_TRIPLES


def test_a_verdict_far_below_unreviewed_rows_counts(read_tsv):
    rows = [(f"e{index}", "r", f"e{index + 1}", "") for index in range(30_000)] + [(*TRIPLES[0], "x")]
    assert read_tsv([(*AUDIT_HEADER[:3], "wrong"), *rows]) == TRIPLES[:1]
    with pytest.raises(InputError, match=r"line 30002: .* the column 'flag'"):
        read_tsv([(*AUDIT_HEADER[:3], "flag"), *rows])


def test_a_fourth_column_without_a_header_holds_labels(read_tsv):
    assert read_tsv([(*TRIPLES[0], "0"), (*TRIPLES[1], "1")]) == TRIPLES[:1]
    assert read_removals([(*TRIPLES[0], False), (*TRIPLES[1], True)]).names == TRIPLES[:1]
    with pytest.raises(InputError, match="'x' in column 4"):
        read_removals([(*TRIPLES[0], "x"), (*TRIPLES[1], "")])


@pytest.mark.parametrize(("fields", "heading"), [(("x",), "end"), (("", "ok"), "replacement")])
def test_a_verdict_in_an_empty_column_of_audit_is_rejected(read_tsv, fields, heading):
    with pytest.raises(InputError, match=f"line 3: .* the column '{heading}'"):
        read_tsv([AUDIT_HEADER, AUDIT_ROWS[0], (*AUDIT_ROWS[1][:4], *fields)])


def test_concatenated_reviews_must_agree(read_tsv):
    first = make_review({"wrong": "yes|no||"})
    assert read_tsv(first + make_review({"correct": "|yes||no"})) == WRONG_TRIPLES
    with pytest.raises(InputError, match=r"line 8: .* is marked for removal here, but to be kept at .* line 3"):
        read_tsv(first + make_review({"correct": "|no||"}))


def test_verdicts_select_literals_too(tmp_path):
    rows = [("node1", "label", "node2", "wrong"), ("Q1", "P1", '"old"', "x"), ("Q1", "P1", '"new"', "")]
    assert read_removals(write_rows(tmp_path / "review.tsv", rows)).values == [("Q1", "P1", "old")]


def make_marked_rows(header, wrong_field, correct_field):
    fields = [wrong_field, correct_field, correct_field, wrong_field]
    return [header.split(), *((*triple, field) for triple, field in zip(TRIPLES, fields, strict=True))]


@pytest.mark.parametrize(
    "names", ["entity attribute value", "item property value", "person property thing", "S1 P1 O1"]
)
@pytest.mark.parametrize(("heading", "fields"), [("wrong", "10"), ("wrong", ("TRUE", "FALSE")), ("remove", "10")])
def test_a_verdict_heading_applies_with_any_name_headings(names, heading, fields, tmp_path):
    rows = make_marked_rows(f"{names} {heading}", *fields)
    frame = pd.DataFrame(rows[1:], columns=rows[0])
    frame.set_index(heading).to_parquet(tmp_path / "review.parquet")
    text_path = write_rows(tmp_path / "review.tsv", rows)
    for source in (text_path, tmp_path / "review.parquet", frame, frame.set_index(heading)):
        assert read_removals(source).names == WRONG_TRIPLES
        assert read_rows(source, TRIPLE_SCHEMA, "facts").names == TRIPLES[1:3]


def test_an_ambiguous_first_row_is_rejected(read_tsv):
    with pytest.raises(InputError, match="may be a header or a row of data"):
        read_tsv(make_marked_rows("person property thing wrong", "wrong", "correct"))


@pytest.mark.parametrize(
    ("heading", "fields"),
    [
        ("status", ("declined", "approved")),
        ("review", ("no, wrong", "yes, fine")),
        ("falsch", ("ja", "nein")),
        ("assessment", ("FP", "TP")),
        ("mark", ("xx", "")),
        ("weight", "01"),
        ("score", ("wrong", "ok")),
    ],
)
def test_unclear_marks_next_to_plain_triples_are_rejected(read_tsv, heading, fields):
    with pytest.raises(InputError, match=f"the column '{heading}'"):
        read_tsv(make_marked_rows(f"head relation tail {heading}", *fields))


@pytest.mark.parametrize(
    ("heading", "fields"),
    [("remove", ("x", "")), ("delete", ("yes", "")), ("keep", ("no", "")), ("status", ("wrong", "ok"))],
)
def test_facts_omit_the_rows_that_a_removal_selects(heading, fields, tmp_path):
    path = write_rows(tmp_path / "review.tsv", make_marked_rows(f"head relation tail {heading}", *fields))
    assert read_removals(path).names == WRONG_TRIPLES
    assert read_rows(path, TRIPLE_SCHEMA, "facts").names == TRIPLES[1:3]


@pytest.mark.parametrize(
    ("heading", "fields"), [("delete", ("ja", "")), ("flag", ("x", "")), ("opinion", ("wrong", "ok"))]
)
def test_facts_with_unclear_marks_are_rejected(heading, fields, tmp_path):
    path = write_rows(tmp_path / "review.tsv", make_marked_rows(f"head relation tail {heading}", *fields))
    with pytest.raises(InputError, match=f"the column '{heading}'"):
        read_rows(path, TRIPLE_SCHEMA, "facts")
