import gzip
import random

import pandas as pd
import pyarrow as pa
import pyarrow.parquet
import pytest

from kgfast import _budgets
from kgfast.errors import InputError
from kgfast.io import PAIRS, TRIPLES, read_names, read_rows

ROWS = [("Acme Corp", "based in", "São Paulo"), ("NA", "code", "007"), ("null", '"knows"', "7")]
FRAME = pd.DataFrame(ROWS, columns=["head", "relation", "tail"])
UNNAMED = FRAME.set_axis(["x", "y", "z"], axis=1)


@pytest.fixture
def write_parquet(tmp_path):
    def write(data, name="kg.parquet", **options):
        pyarrow.parquet.write_table(pa.table(data), tmp_path / name, **options)
        return tmp_path / name

    return write


def read_triples(path):
    return read_rows(path, TRIPLES, "left").names


CAN_WRITE_VIEWS = int(pa.__version__.split(".")[0]) >= 21
TABLE_VARIANTS = {
    "plain": FRAME,
    "other column names and order": FRAME.set_axis(["Subject", "PREDICATE", "object_id"], axis=1).iloc[:, ::-1],
    "extra columns": FRAME.assign(score=[0.5, None, 1], vector=[[1], [2], [3]]),
    "unknown column names": UNNAMED,
    "categories": FRAME.astype("category"),
    "saved index": UNNAMED.set_axis([5, 1, 9]),
    "named index": UNNAMED.set_axis(pd.Index(list("abc"), name="key")),
    "names in the index": FRAME.set_index(["head", "relation"]),
    **{
        str(string_type): {column_name: pa.array(FRAME[column_name].tolist(), string_type) for column_name in FRAME}
        for string_type in (pa.string(), pa.large_string(), *[pa.string_view()] * CAN_WRITE_VIEWS)
    },
}


@pytest.mark.parametrize("variant", TABLE_VARIANTS)
def test_tables_as_people_save_them_give_the_same_rows_without_warnings(write_parquet, variant, caplog):
    assert read_triples(write_parquet(TABLE_VARIANTS[variant], row_group_size=2)) == ROWS
    assert not caplog.text


def test_batches_share_their_names(write_parquet, monkeypatch):
    monkeypatch.setattr(_budgets, "MAX_CHUNK_EDGES", 2)
    rows = read_rows(write_parquet(pd.concat([FRAME, FRAME[::-1]])), TRIPLES, "left")
    assert rows.names == ROWS + ROWS[::-1] and rows.numbers.tolist() == [1, 2, 3, 4, 5, 6]


def test_ignored_columns_may_have_the_same_name(write_parquet):
    assert (
        read_triples(
            write_parquet(pa.table([*map(list, zip(*ROWS, strict=True)), [1] * 3, [2] * 3], [*FRAME, "note", "note"]))
        )
        == ROWS
    )


def test_uppercase_suffix_and_gzip(write_parquet, tmp_path):
    path = write_parquet(FRAME, "KG.Parquet")
    (tmp_path / "kg.parquet.gz").write_bytes(gzip.compress(path.read_bytes()))
    assert read_triples(path) == read_triples(tmp_path / "kg.parquet.gz") == ROWS
    assert read_rows(path, TRIPLES, "left").format_location(1) == f"{path}, row 2"


def test_integers_are_named_by_their_digits(write_parquet):
    path = write_parquet(
        {"right": pa.array([2**64 - 1, 0], pa.uint64()), "left": pa.array([7, -1]).dictionary_encode()}
    )
    assert read_rows(path, PAIRS, "pairs").names == [("7", "18446744073709551615"), ("-1", "0")]


def test_a_list_of_names(write_parquet):
    assert read_names(write_parquet(pd.DataFrame({"entity": ["007", "NA"]}, index=["a", "b"])), "x").names == [
        ("007",),
        ("NA",),
    ]
    with pytest.raises(InputError, match=r"kg\.parquet: expected 1 \(name\), found 3"):
        read_names(write_parquet(FRAME), "x")


@pytest.mark.parametrize(
    ("data", "message"),
    [
        (FRAME.assign(tail=["a", None, "c"]), ", row 2: the tail column is empty"),
        (FRAME.assign(tail=pd.Categorical(["a", "b", None])), ", row 3: the tail column is empty"),
        (FRAME.assign(tail=pd.array([1, None, 3], "Int64")), ", row 2: the tail column is empty"),
        (FRAME.assign(tail=None), ", row 1: the tail column is empty"),
        (FRAME.assign(tail=[1.0, 2.0, 3.0]), ": the column 'tail' holds double values; save names as text"),
        (FRAME.assign(tail=[b"a", b"b", b"c"]), ": the column 'tail' holds binary values"),
        (FRAME.assign(head=["a", "b\tc", "d"]), r", row 2: a name cannot hold '\\t'"),
        (UNNAMED.assign(w="a"), r": expected 3 \(head, relation, tail\), found 4: \['x', 'y', 'z', 'w'\]"),
        (UNNAMED[["x", "y"]].set_axis([5, 1, 9]), ": expected 3 .* found 2"),
        (FRAME[:0], " has no rows"),
    ],
)
def test_bad_tables(write_parquet, data, message):
    with pytest.raises(InputError, match=rf"kg\.parquet{message}"):
        read_triples(write_parquet(data))


@pytest.mark.parametrize("content", [b"", b"a\tr\tb\nc\tr\td\n"])
def test_a_non_parquet_file_with_that_suffix(tmp_path, content):
    (tmp_path / "kg.parquet").write_bytes(content)
    with pytest.raises(InputError, match=r"kg\.parquet cannot be read as Parquet"):
        read_triples(tmp_path / "kg.parquet")


def test_a_damaged_file_gives_rows_or_an_input_error(write_parquet):
    rng = random.Random(0)
    path = write_parquet(FRAME)
    original = path.read_bytes()
    for _ in range(200):
        content = bytearray(original)
        content[rng.randrange(len(content))] = rng.randrange(256)
        path.write_bytes(content)
        try:
            read_triples(path)
        except InputError as error:
            assert "kg.parquet" in str(error) and "\n" not in str(error)
