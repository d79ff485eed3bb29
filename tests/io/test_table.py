import csv

import numpy as np
import pandas as pd
import pyarrow.parquet
import pytest

from kgfast import InputError, Table
from kgfast.alignment.aligner import Match
from kgfast.data.splits import Triple
from kgfast.io import PAIRS, TRIPLES, read_rows

LEFT = ["007", "NA", '"Heroes"', "=1+1", "a,b;c", " 東京 "]
RIGHT = ["7", "null", "1e5", "-2", "@home", "+x"]
SCORES = np.float32([0.1, -0.25, 1 / 3, 1e-20, 0, 1]).tolist()
TABLE = Table(Match, map(Match, LEFT, RIGHT, SCORES))


def read_tsv(path):
    header, *rows = csv.reader(path.read_text(encoding="utf-8").splitlines(), delimiter="\t")
    columns = {name: [row[index] for row in rows] for index, name in enumerate(header)}
    return columns | {"score": np.float32(columns["score"]).tolist()}


def read_npz(path):
    with np.load(path, allow_pickle=False) as arrays:
        return {name: array.tolist() for name, array in arrays.items()}


def read_parquet(path):
    table = pyarrow.parquet.read_table(path)
    assert table.schema.types == [pyarrow.string(), pyarrow.string(), pyarrow.float64()]
    return table.to_pydict()


READERS = {"m.tsv": read_tsv, "M.TXT": read_tsv, "m.npz": read_npz, "m.parquet": read_parquet}


@pytest.mark.parametrize("name", READERS)
def test_names_and_scores_round_trip_exactly(tmp_path, name):
    path = tmp_path / "new directory" / name
    TABLE.save(str(path))
    assert READERS[name](path) == {"left": LEFT, "right": RIGHT, "score": SCORES}
    assert list(path.parent.iterdir()) == [path]


@pytest.mark.parametrize("name", READERS)
def test_an_empty_table_keeps_its_columns(tmp_path, name):
    Table(Match).save(tmp_path / name)
    assert READERS[name](tmp_path / name) == {"left": [], "right": [], "score": []}


def test_no_name_in_csv_becomes_a_formula(tmp_path):
    TABLE.save(tmp_path / "m.csv")
    with (tmp_path / "m.csv").open(encoding="utf-8", newline="") as file:
        assert file.read(1) == "\ufeff"
        left, right, scores = zip(*csv.reader(file), strict=True)
    assert left == ("left", "007", "NA", '"Heroes"', "'=1+1", "a,b;c", " 東京 ")
    assert right == ("right", "7", "null", "1e5", "'-2", "'@home", "'+x")
    assert np.float32(scores[1:]).tolist() == SCORES


UNUSUAL_NAMES = [
    *LEFT,
    *RIGHT,
    "'=guarded",
    "''-x",
    "'plain",
    '"open',
    '"Quoted" name',
    "# hash",
    "#tag",
    "<iri>",
    "'x'@en",
    "e1",
]


@pytest.mark.parametrize("suffix", ["tsv", "csv", "parquet"])
def test_tables_read_back_with_their_names_exact(tmp_path, suffix):
    pairs = list(zip(UNUSUAL_NAMES, reversed(UNUSUAL_NAMES), strict=True))
    Table(Match, (Match(*pair, 0.5) for pair in pairs)).save(tmp_path / f"m.{suffix}")
    assert read_rows(tmp_path / f"m.{suffix}", PAIRS, "pairs").names == pairs
    mixed = [*((left, right, right) for left, right in pairs), ("#made", "by", "hand")]
    for triples in (mixed, [("<a>", "<r>", "7")], [("e1", "r", "e2")]):
        Table(Triple, map(Triple._make, triples)).save(tmp_path / f"t.{suffix}", overwrite=True)
        assert read_rows(tmp_path / f"t.{suffix}", TRIPLES, "triples").names == triples


def test_an_apostrophe_stays_in_a_csv_that_kgfast_did_not_write(tmp_path):
    (tmp_path / "m.csv").write_text("left,right\n'=a,b\n")
    assert read_rows(tmp_path / "m.csv", PAIRS, "pairs").names == [("'=a", "b")]


def test_pandas_converts_a_table():
    assert pd.DataFrame(TABLE).to_dict("list") == {"left": LEFT, "right": RIGHT, "score": SCORES}


@pytest.mark.parametrize(("name", "message"), [("m.xlsx", "must end in .tsv"), (".", "is a directory")])
def test_destinations_that_cannot_be_written(tmp_path, name, message):
    with pytest.raises(InputError, match=message):
        TABLE.save(tmp_path / name)
    assert not list(tmp_path.iterdir())


def test_a_save_that_fails_halfway_keeps_the_old_file(tmp_path):
    path = tmp_path / "m.tsv"
    path.write_text("old")
    with pytest.raises(UnicodeEncodeError):
        Table(Match, [*TABLE, Match("\udcff", "b", 0.0)]).save(path, overwrite=True)
    assert path.read_text() == "old"
    assert list(tmp_path.iterdir()) == [path]
