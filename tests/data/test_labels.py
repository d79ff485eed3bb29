import numpy as np
import pandas
import pytest
import torch

from kgfast import InputError
from kgfast.data.knowledge_graph import is_among
from kgfast.data.labels import add_negative_triples, has_labels, parse_labels
from kgfast.io import LABELLED, read_rows

TRIPLES = [("a", "r", "007"), ("NA", "r", "1")]


def read_labelled(source):
    rows = read_rows(source, LABELLED, "labelled")
    return [row[:3] for row in rows.names], parse_labels(rows).tolist()


def write_file(tmp_path, text):
    path = tmp_path / "labelled.txt"
    path.write_bytes(text.encode())
    return path


@pytest.mark.parametrize(
    "text",
    [
        "a\tr\t007\t1\nNA\tr\t1\t0",
        "a r 007 +1\nNA r 1 -1\n",
        "\ufeffChecked triples\r\n\r\na;r;007;TRUE\r\n;;;\r\nNA;r;1;False \r\n",
        "Label,Tail,Relation,Head,Note\n1.0,007,r,a,x\n0.0,1,r,NA\n",
        "source\ttarget\ttype\tlabel\na\t007\tr\ttrue\nNA\t1\tr\tfalse\n",
        "head|relation|tail|is_true\na|r|007|1\nNA|r|1|0\n",
    ],
)
def test_label_spellings_are_parsed(tmp_path, text):
    assert read_labelled(write_file(tmp_path, text)) == (TRIPLES, [True, False])


@pytest.mark.parametrize("labels", [[1, 0], [1, -1], [True, False], [1.0, 0.0], np.array([True, False]), ["true", "0"]])
def test_labels_of_any_type_in_rows_frames_and_parquet(tmp_path, labels):
    frame = pandas.DataFrame(TRIPLES, columns=["head", "relation", "tail"]).assign(label=labels)
    frame.to_parquet(tmp_path / "labelled.parquet")
    rows = [(*triple, label) for triple, label in zip(TRIPLES, labels, strict=True)]
    for source in (rows, iter(rows), frame, frame.set_axis(range(4), axis=1), tmp_path / "labelled.parquet"):
        assert read_labelled(source) == (TRIPLES, [True, False])


@pytest.mark.parametrize("header", ["", "head,label,tail\n", "head,relation,tail,score,rank\n"])
def test_labels_are_optional(tmp_path, header):
    rows = read_rows(write_file(tmp_path, header + "a,r,007\nNA,r,1\n"), LABELLED, "triples")
    assert rows.names == TRIPLES and not has_labels(rows)


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("a\tr\tb\n", "line 1: there is no label"),
        ("a\tr\tb\t1\na\tr\tc\tmaybe\n", "line 2: a label is 1/0, 1/-1 or true/false, not 'maybe'"),
        ("a\tr\tb\t1\na\tr\tc\n", "line 2: expected 4 fields"),
        ("a\tr\tb\t1\na\tr\tc\t0\na\tr\td\t-1\n", "line 3: the labels include 1, 0 and -1"),
    ],
)
def test_invalid_labels_are_rejected(tmp_path, text, message):
    with pytest.raises(InputError, match=message):
        read_labelled(write_file(tmp_path, text))


def test_negative_replaces_one_endpoint_from_the_same_relation():
    known = torch.stack([torch.arange(40), torch.arange(40) % 2, 40 + torch.arange(40)], 1)
    keep_head = torch.arange(40) < 20
    examples = add_negative_triples(known, keep_head, known, known)
    negatives = examples.triples[1::2]
    assert examples.labels.tolist() == [True, False] * 40 and torch.equal(examples.triples[::2], known)
    assert not is_among(negatives, known).any() and torch.equal(negatives[:, 0] == known[:, 0], keep_head)
    assert (negatives % 2 == negatives[:, 1:2]).all()


def test_positive_without_a_possible_negative_gets_none():
    known = torch.tensor([[0, 0, 1]])
    assert add_negative_triples(known, torch.tensor([True]), known, known).labels.tolist() == [True]
