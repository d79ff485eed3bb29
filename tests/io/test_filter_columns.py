"""A row that an extra column marks as false is never read as a fact."""

import pandas as pd
import pytest

from kgfast.errors import InputError, NoRowsError
from kgfast.io import LABELLED, PAIRS, REMOVALS, TRIPLES, Table, read_rows
from kgfast.prediction.classify import ClassificationRow
from support.alignment import write_rows

TRUE_ROWS = [("a", "r", "b"), ("b", "r", "c")]
FALSE_ROW = ("c", "r", "a")


@pytest.fixture
def read_tsv(tmp_path):
    return lambda rows, schema=TRIPLES: read_rows(write_rows(tmp_path / "kg.tsv", rows), schema, "facts").names


def make_marked_rows(heading, true_field, false_field, columns=TRIPLES):
    """Returns a true, a false and a true row with an extra column, below a header unless `heading` is empty."""
    width = len(columns)
    rows = [
        (*TRUE_ROWS[0][-width:], true_field),
        (*FALSE_ROW[-width:], false_field),
        (*TRUE_ROWS[1][-width:], true_field),
    ]
    return [(*columns, heading), *rows] if heading else rows


@pytest.mark.parametrize("columns", [TRIPLES, PAIRS], ids=["triples", "pairs"])
@pytest.mark.parametrize(
    "column_spec",
    [
        ("label", "1", "0"),
        ("", "1", "-1"),
        ("", "TRUE", "FALSE"),
        ("Is Correct?", "yes", "no"),
        ("ground_truth", "1.000e+00", "0.000e+00"),
        ("is_match", "Y", "N"),
        ("negated", "", "True"),
        ("wrong", "", "x"),
        ("wrong", "right", "wrong"),
        ("wrong", "Correct", "Incorrect"),
        ("incorrect", "valid", "invalid"),
        ("wrong", "", "\u2713"),
        ("Is it wrong?", "", "x"),
        ("negated", "", "negated"),
        ("correct", "right", "wrong"),
    ],
    ids=" ".join,
)
def test_false_rows_are_skipped_and_counted_in_one_warning(read_tsv, column_spec, columns, caplog):
    assert read_tsv(make_marked_rows(*column_spec, columns), columns) == [row[-len(columns) :] for row in TRUE_ROWS]
    [warning] = caplog.messages
    assert f"rows left out: 1 marked as false (line {2 + bool(column_spec[0])})" in warning


@pytest.mark.parametrize("fields", [("right", "wrong"), ("correct", "incorrect"), ("no", "yes"), ("ok", "x")], ids=str)
def test_facts_and_removals_of_one_file_are_complementary(read_tsv, fields):
    rows = make_marked_rows("wrong", *fields)
    assert read_tsv(rows) == TRUE_ROWS
    assert read_tsv(rows, REMOVALS) == [FALSE_ROW]


def test_classify_output_is_filtered_in_every_format(tmp_path):
    table = Table(
        ClassificationRow, [ClassificationRow(*row, 0.5, int(row != FALSE_ROW), "") for row in (FALSE_ROW, *TRUE_ROWS)]
    )
    paths = [tmp_path / f"verdicts.{extension}" for extension in ("tsv", "csv", "parquet")]
    for path in paths:
        table.save(path)
    frame = pd.DataFrame(table)
    rows = [(*row[:3], bool(row.label)) for row in table]
    for source in (*paths, table, list(table), frame, frame.astype({"label": bool}), rows, pd.DataFrame(rows)):
        assert read_rows(source, TRIPLES, "facts").names == TRUE_ROWS
        assert len(read_rows(source, LABELLED, "labelled")) == 3


def test_label_column_is_not_used_as_the_missing_relation_column(read_tsv):
    assert read_tsv(make_marked_rows("label", "1", "0", ("source", "how", "target"))) == TRUE_ROWS


def test_only_false_rows_raise_no_rows_error(read_tsv):
    with pytest.raises(NoRowsError, match="has no rows other than 1 marked as false"):
        read_tsv([(*TRIPLES, "label"), (*FALSE_ROW, "0")])


def test_false_row_after_the_unlabelled_sample_is_skipped():
    frame = pd.DataFrame([(*TRUE_ROWS[0], None)] * 1500 + [(*FALSE_ROW, 0)], columns=[*TRIPLES, "label"])
    assert set(read_rows(frame, TRIPLES, "facts").names) == {TRUE_ROWS[0]}


@pytest.mark.parametrize(
    ("rows", "message"),
    [
        (make_marked_rows("label", "1", "maybe"), "line 3: a label is 1/0, 1/-1 or true/false, not 'maybe'"),
        (make_marked_rows("label", "1", ""), "line 3: a label is"),
        (make_marked_rows("label", "oui", "non") + make_marked_rows("", "oui", "non") * 3, "line 2: a label is"),
        (make_marked_rows("label", "0.9", "0.1"), "line 2: a label is"),
        (
            make_marked_rows("negative", "positive", "negative"),
            "line 2: it is unclear whether 'positive' in the column 'negative'",
        ),
        (make_marked_rows("human_label", "1", "0"), "'human_label' is true in some rows"),
        (make_marked_rows("checked_by_ann", "1", "0"), "'checked_by_ann' is true in some rows and false in others"),
    ],
)
def test_ambiguous_labels_are_rejected(read_tsv, rows, message):
    with pytest.raises(InputError, match=message):
        read_tsv(rows)


@pytest.mark.parametrize(
    "column_spec",
    [("weight", "1", "0"), ("directed", "true", "false"), ("note", "1", "0"), ("y", "0.5", "0.1"), ("wrong", "1", "7")],
)
def test_other_binary_columns_are_not_labels(read_tsv, column_spec):
    assert len(read_tsv(make_marked_rows(*column_spec))) == 3


@pytest.mark.parametrize("heading", ["", "confidence"])
def test_pairs_may_have_a_confidence(read_tsv, heading):
    assert read_tsv(make_marked_rows(heading, "1", "0.25", PAIRS), PAIRS) == [("r", "b"), ("r", "a"), ("r", "c")]
    with pytest.raises(InputError, match="expected 2 fields"):
        read_tsv([("12", "0", "345")], PAIRS)


def test_confidences_may_look_like_labels_in_the_sample():
    rows = [("a", "b", 1)] * 1500 + [("c", "d", 0.5), ("e", "f", 0)]
    assert set(read_rows(rows, PAIRS, "pairs").names) == {("a", "b"), ("c", "d")}


def test_sssom_skips_negated_and_broader_mappings(read_tsv):
    header = "subject_id subject_label predicate_id predicate_modifier object_id object_label confidence"
    links = [("exactMatch", ""), ("exactMatch", "Not"), ("broadMatch", ""), ("closeMatch", "")]
    rows = [
        (f"A:{index}", "x", f"skos:{link}", modifier, f"B:{index}", "y", "0.9")
        for index, (link, modifier) in enumerate(links)
    ]
    metadata_lines = [
        ("#curie_map:",),
        ("#", "A: http://example.org/a/"),
        *((f"#  P{index}: http://example.org/{index}/",) for index in range(40)),
    ]
    assert read_tsv([*metadata_lines, header.split(), *rows], PAIRS) == [("A:0", "B:0"), ("A:3", "B:3")]
