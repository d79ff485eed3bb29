"""When an output file may replace an existing one, and how names are written in it."""

import io
import os
import tracemalloc
from pathlib import Path

import numpy as np
import pyarrow.parquet
import pytest

import kgfast
from kgfast import InputError, Table
from kgfast.alignment.aligner import Match
from support.alignment import SYNTHETIC_GRAPH_PAIR, get_trained_aligner, read_directory_files, write_rows
from support.prediction import ECONOMY, generate_labelled_triples

FIRM, _, CITY = ECONOMY.train[0]
PREDICT = "predict run --queries queries.tsv"
ESCAPES = "\x1b]0;title\x07\x1b[2J\x9b1m\u202eabc"


@pytest.fixture
def saved_runs(command, live):
    live.calibrate(list(generate_labelled_triples(ECONOMY.test))).save("run")
    get_trained_aligner().save("pair")
    write_rows(Path("triples.tsv"), ECONOMY.train[:3])
    write_rows(Path("small.tsv"), [("a", "r", "c"), ("b", "r", "c")])
    write_rows(Path("queries.tsv"), [(FIRM, "based_in", "?")])


FILE_WRITING_COMMANDS = [
    *(f"{PREDICT} --out result{suffix}" for suffix in (".tsv", ".csv", ".npz", ".parquet", "")),
    "audit run --top 2 --out result.tsv",
    "suggest run --top 2 --out result.tsv",
    "similar small.tsv a --out result.tsv",
    "classify run triples.tsv --out result.txt",
    *(f"match pair --raw --min-score 0 --out result{suffix}" for suffix in (".tsv", ".nt", ".sssom.tsv")),
    "embed run --out result.npz",
    "embed pair --out result.parquet",
    "report pair --out result.html",
]


@pytest.mark.parametrize("line", FILE_WRITING_COMMANDS)
def test_an_existing_file_is_replaced_only_with_overwrite(command, saved_runs, line):
    path = Path(line.split()[-1])
    assert command(line).status == 0
    for content in (path.read_bytes(), b"", b"edited"):
        path.write_bytes(content)
        assert f"{path} exists; choose another name, or replace it with --overwrite" in command(line).status
        assert path.read_bytes() == content
    assert command(f"{line} --overwrite").status == 0 and path.read_bytes() != b"edited"


def test_a_second_audit_keeps_the_reviewed_file(command, saved_runs):
    path = Path("doubtful.tsv")
    assert command("audit run --top 5 --out doubtful.tsv").status == 0
    reviewed = "".join(path.read_text().splitlines(keepends=True)[:3])
    path.write_text(reviewed)
    assert "--overwrite" in command("audit run --top 5 --out doubtful.tsv").status
    assert path.read_text() == reviewed


@pytest.mark.parametrize(
    ("line", "name"),
    [
        (f"{PREDICT} --out result.tsv", "result.tsv"),
        ("embed run --out result.npz", "result.npz"),
        ("report pair --out result.html", "result.html"),
        ("split kg.tsv --out .", "test.tsv"),
    ],
)
def test_a_file_that_appears_during_the_write_is_not_replaced(command, saved_runs, monkeypatch, line, name):
    write_rows(Path("kg.tsv"), ECONOMY.train)
    expected_paths = {*Path().iterdir(), Path(name)}
    monkeypatch.setattr(os, "fsync", lambda _: Path(name).write_text("concurrent"))
    assert f"{name} exists" in str(command(line).status)
    assert Path(name).read_text() == "concurrent"
    assert set(Path().iterdir()) == expected_paths


def test_every_result_can_be_saved_with_a_line_for_each_row(tmp_path, live):
    model = live.calibrate(list(generate_labelled_triples(ECONOMY.test)))
    triple = ECONOMY.train[0]
    path = tmp_path / "out.csv"
    tables = [model.predict(*triple[:2], explain=explain) for explain in (False, True)]
    tables += [
        model.explain(triple),
        model.classify([triple]),
        get_trained_aligner().explain(SYNTHETIC_GRAPH_PAIR.test[0]),
    ]
    tables += [model.suggest(), model.audit(top=2, explain=True), model.similar(triple[0])]
    tables += [*map(model.labelled, tables[:4])]
    tables += [get_trained_aligner().match(explain=explain) for explain in (True, False)]
    for table in tables:
        table.save(path, overwrite=True)
        assert len(path.read_text().splitlines()) == len(table) + 1


@pytest.mark.parametrize("name", ["out.tsv", "out.npz", "out.parquet", "out.html"])
def test_a_symlink_into_a_run_does_not_destroy_it(command, saved_runs, name):
    Path(name).symlink_to("run/names-1.json")
    before = read_directory_files(Path("run"))
    assert f"{name} exists" in command(f"{'report run' if 'html' in name else PREDICT} --out {name}").status
    assert read_directory_files(Path("run")) == before


def test_reproduce_keeps_a_users_record(command):
    Path("record.json").write_text('{"mine": 1}')
    assert "record.json exists" in command("reproduce wn18rr --out .").status


@pytest.mark.parametrize(("record", "is_kept"), [('{"kgfast": "0.2.0"}', False), ('{"mine": 1}', True)])
def test_replacing_a_run_removes_its_record_but_not_a_users(command, saved_runs, record, is_kept):
    Path("run/record.json").write_text(record)
    assert command("extend run --refresh --out run --overwrite").status == 0
    assert Path("run/record.json").exists() == is_kept


@pytest.mark.parametrize("fault", ["directory", "encoding", "rename"])
def test_a_split_that_fails_leaves_the_old_files(tmp_path, monkeypatch, fault):
    kgfast.split(ECONOMY.train).save(tmp_path)
    other = kgfast.split(ECONOMY.train, seed=1)
    replace = Path.replace

    def fail_on_last_file(source, target):
        if (source.name, target.name) == ("new", "test.tsv"):
            raise PermissionError
        return replace(source, target)

    if fault == "directory":
        (tmp_path / "test.tsv").unlink()
        (tmp_path / "test.tsv").mkdir()
    elif fault == "encoding":
        other.test.append(("\udcff", "r", "b"))
    else:
        monkeypatch.setattr(Path, "replace", fail_on_last_file)
    before = {path.name: path.is_file() and path.read_bytes() for path in tmp_path.iterdir()}
    with pytest.raises((ValueError, OSError)):
        other.save(tmp_path, overwrite=True)
    assert {path.name: path.is_file() and path.read_bytes() for path in tmp_path.iterdir()} == before


def test_control_characters_are_escaped_for_a_terminal_but_not_for_a_pipe():
    table = Table(Match, [Match(ESCAPES, "東京", 1.0)])
    pipe = io.StringIO()
    reader, writer = os.openpty()
    with os.fdopen(writer, "w", encoding="utf-8") as terminal, os.fdopen(reader, encoding="utf-8") as screen:
        table.write_tsv(terminal)
        assert [screen.readline(), screen.readline()][1] == ascii(ESCAPES)[1:-1] + "\t東京\t1.0\n"
    table.write_tsv(pipe)
    assert ESCAPES in pipe.getvalue()


def test_one_long_name_costs_neither_disk_nor_memory(command, predictor):
    model = predictor.extend([("n" * 100_000, "based_in", CITY)])
    model.save("run")
    tracemalloc.start()
    status = command("embed run --out v.npz").status
    peak_bytes = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    padded_bytes = 4 * 100_000 * len(model.entities)
    assert status == 0 and peak_bytes < padded_bytes / 2 and Path("v.npz").stat().st_size < padded_bytes / 100
    with np.load("v.npz") as arrays:
        assert arrays["names"].tolist() == model.entities and np.array_equal(arrays["vectors"], model.embed())
    assert command("embed run --out v.parquet").status == 0
    expected = {"names": model.entities, "vectors": model.embed().tolist()}
    assert pyarrow.parquet.read_table("v.parquet").to_pydict() == expected


def test_padding_past_the_limit_is_rejected(tmp_path):
    with pytest.raises(InputError, match=r"1,000,000 characters.*write a \.parquet"):
        Table(Match, [Match("n" * 10**6, "b", 1.0), *[Match("a", "b", 1.0)] * 1000]).save(tmp_path / "m.npz")
    assert not list(tmp_path.iterdir())
