"""The fast path and the block size do not affect what is read from a text file."""

import gzip
import os
import random
import sys
from collections import Counter
from pathlib import Path

import pytest

from kgfast import _budgets
from kgfast.errors import InputError
from kgfast.io import LABELLED, PAIRS, TRIPLES, read_rows
from kgfast.io import text as text_rows
from kgfast.io.dialect import Dialect

NAMES = ["a", "ab", "b", "007", "é", "東京", "かな", "🙂", "#1"]
NOISE = [*'\t,;| "\0\x1f\x85\xa0\u1680\u2003\u205f\u3000\ufeff', "", "", '""', '"a"', "a b", "\r", "\n"]


def generate_noisy_file(rng):
    schema = rng.choice([TRIPLES, LABELLED, PAIRS])
    delimiter = rng.choice(["\t", ",", ", ", ";", "|", " | ", " "])
    header = [*schema, *["note"] * rng.randint(0, 1)]
    rng.shuffle(header)
    has_header = rng.random() < 0.5
    noise_rate = rng.choice([0, 0.01, 0.05])
    quote = rng.choice(["{}", "{}", '"{}"'])

    def generate_field():
        name = quote.format(rng.choice(NAMES))
        if rng.random() < noise_rate:
            return rng.choice(["{}", "{}{}", "{1}{0}"]).format(rng.choice(NOISE), name)
        return name

    def generate_line():
        fields = [generate_field() for _ in (header if has_header else schema)]
        irregular_lines = [[], [""] * 3, header * has_header, [*fields, ""], [*fields, rng.choice(NOISE)]]
        return delimiter.join(rng.choice(irregular_lines) if rng.random() < 0.1 else fields)

    lines = ["Title"] * rng.randint(0, 2) + [delimiter.join(header)] * has_header
    lines += [generate_line() for _ in range(rng.randint(0, 25))]
    end = rng.choice(["\n", "\r\n", "\r", "\n\ufeff"])
    return schema, (end.join(lines) + rng.choice(["", end])).encode() + b"\xff" * (rng.random() < 0.05)


def read_outcome(path, schema, caplog):
    caplog.clear()
    try:
        rows = read_rows(path, schema, "left")
    except InputError as error:
        return str(error), None, caplog.messages
    return list(rows.names), rows.numbers.tolist(), caplog.messages


def test_fast_path_equals_general_path_on_noisy_files(tmp_path, monkeypatch, caplog):
    rng = random.Random(0)
    path = tmp_path / "kg.txt"
    counts = Counter()
    parse_columns = Dialect.parse_columns
    monkeypatch.setattr(text_rows, "_DELIMITER_SAMPLE_LINES", 4)

    def count_fast_paths(*arguments):
        columns = parse_columns(*arguments)
        counts.update(fast_paths=columns is not None)
        return columns

    for _ in range(80):
        schema, content = generate_noisy_file(rng)
        path.write_bytes(content)
        monkeypatch.setattr(_budgets, "MAX_TILE_ELEMENTS", rng.choice([16, 60]))
        monkeypatch.setattr(Dialect, "parse_columns", lambda *_: None)
        expected = read_outcome(path, schema, caplog)
        monkeypatch.setattr(Dialect, "parse_columns", count_fast_paths)
        assert read_outcome(path, schema, caplog) == expected, content
        counts.update(errors=expected[1] is None)
    assert 8 < counts["errors"] < 60 and counts["fast_paths"] > 50


@pytest.mark.parametrize(
    "line_format", ["{}\t{}\t{}", "{},{},{},,", '"{}"; "{}";"{}"', "{} | {} | {}", " {}  {} {}\r", "{},{},{}\n"]
)
def test_plain_blocks_are_not_read_line_by_line(tmp_path, line_format, monkeypatch):
    rows = [(f"e{index}", "type", f"か{index * index % 997}") for index in range(1000)]
    parse_lines = Dialect.parse_lines
    first_line_numbers = []

    def record_call(self, text, first_line_number=0):
        first_line_numbers.append(first_line_number)
        return parse_lines(self, text, first_line_number)

    monkeypatch.setattr(_budgets, "MAX_TILE_ELEMENTS", 1600)
    monkeypatch.setattr(Dialect, "parse_lines", record_call)
    (tmp_path / "kg").write_bytes("\n".join(line_format.format(*row) for row in rows).encode())
    actual = read_rows(tmp_path / "kg", TRIPLES, "left")
    assert (
        actual.names == rows
        and max(first_line_numbers) == 1
        and actual.numbers[-1] == 1000 + 999 * line_format.count("\n")
    )


def test_later_blocks_are_parsed_like_the_first(tmp_path, monkeypatch):
    monkeypatch.setattr(_budgets, "MAX_TILE_ELEMENTS", 200)
    rows = [(f"n{index}", "type", f"n{index + 1}") for index in range(1200)]
    text = "head,relation,tail,label,note\n" + "".join(f"{h},{r},{t},1,x\n" for h, r, t in rows[:400])
    text += "a,r,b,0,x\n# one,two,three,four,five\n" + "".join(
        f'{h},{r},{t},1,"two\nlines"\n' for h, r, t in rows[400:800]
    )
    text += "Object ID,type,Subject ID,x,y\n" + "".join(f"{t},{r},{h},x,x\n" for h, r, t in rows[800:])
    (tmp_path / "kg").write_text(text)
    actual = read_rows(tmp_path / "kg", TRIPLES, "left")
    assert actual.names == rows and actual.numbers[-1] == text.count("\n")


def test_rows_of_any_whitespace_are_blank(tmp_path):
    spaces = [space for space in map(chr, range(0x3100)) if space.isspace() and space not in "\r\n"]
    (tmp_path / "kg").write_text("head\trelation\ttail\n" + "".join(f"{s}\t{s}\t{s}\n" for s in spaces), "utf-8")
    with pytest.raises(InputError, match="has no rows"):
        read_rows(tmp_path / "kg", TRIPLES, "left")


def test_name_may_be_longer_than_a_block(tmp_path):
    (tmp_path / "kg").write_text("a,r,b\n" * 20 + "a,r," + "b" * 2**21)
    assert read_rows(tmp_path / "kg", TRIPLES, "left").names[-1] == ("a", "r", "b" * 2**21)


@pytest.mark.parametrize("bad_line", [b"a\tb\n", b"a\t\tb\n", b"\xff\n"])
def test_truncated_gzip_is_reported_instead_of_a_bad_line(tmp_path, monkeypatch, bad_line):
    monkeypatch.setattr(_budgets, "MAX_TILE_ELEMENTS", 4000)
    rows = b"a\tr\tb\n" * 3000
    (tmp_path / "kg.gz").write_bytes(gzip.compress(rows + bad_line + rows)[:-4])
    with pytest.raises(InputError, match="not a whole gzip file"):
        read_rows(tmp_path / "kg.gz", TRIPLES, "left")


@pytest.mark.skipif(sys.platform == "win32", reason="needs /dev/fd")
def test_pipe_is_read():
    reader, writer = os.pipe()
    os.write(writer, b"head,relation,tail\na,r,b\n")
    os.close(writer)
    assert read_rows(Path(f"/dev/fd/{reader}"), TRIPLES, "left").names == [("a", "r", "b")]
    os.close(reader)
