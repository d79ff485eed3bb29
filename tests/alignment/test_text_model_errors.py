"""A text model that cannot be loaded raises `InputError`, whatever exception its library raises."""

import sys
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import pytest

import kgfast
from kgfast import InputError
from support.alignment import write_rows

VALUES = [("a", "word", "horse"), ("b", "word", "water")]


def align_values(text_model):
    return kgfast.align(left_values=VALUES, right_values=VALUES, text_model=text_model)


def mock_sentence_transformers(monkeypatch, constructor):
    package = SimpleNamespace(SentenceTransformer=constructor, __spec__=True)
    monkeypatch.setitem(sys.modules, "sentence_transformers", package)


def make_failing_function(error):
    def raise_error(*_, **__):
        raise error

    return raise_error


@pytest.mark.parametrize("error_type", [ValueError, OSError, RuntimeError, KeyError, ImportError, Exception])
def test_constructor_error_becomes_input_error(monkeypatch, tmp_path, error_type):
    mock_sentence_transformers(monkeypatch, make_failing_function(error_type("no config.json")))
    with pytest.raises(InputError, match=rf"cannot load the text model .*{tmp_path.name}.*no config\.json"):
        align_values(tmp_path)


def test_model_that_loads_but_cannot_encode_raises_input_error(monkeypatch):
    encoder = SimpleNamespace(encode=make_failing_function(AttributeError("no tokenizer")))
    mock_sentence_transformers(monkeypatch, lambda *_, **__: encoder)
    with pytest.raises(InputError, match=r"cannot load the text model 'some-model'.*no tokenizer"):
        align_values("some-model")


def test_command_prints_one_line_for_directory_without_model(command, monkeypatch):
    error = ValueError("Unrecognized model in empty.\nKnown model types: " + "bert, " * 1000)
    mock_sentence_transformers(monkeypatch, make_failing_function(error))
    Path("empty").mkdir()
    write_rows(Path("values.tsv"), VALUES)
    message = command("align --left-values values.tsv --right-values values.tsv --text-model empty --out run").status
    assert message.startswith("Error: cannot load the text model 'empty'")
    assert "\n" not in message
    assert len(message) < 400
    assert not Path("run").exists()


def write_corrupt_archive(path):
    np.savez_compressed(path, sides=["left"] * 500, names=["a"] * 500, vectors=np.ones((500, 2)))
    content = bytearray(path.read_bytes())
    content[59:70] = b"\xff" * 11  # the start of the first array's compressed stream
    path.write_bytes(content)


INVALID_ARCHIVE_WRITERS = {
    "missing": lambda path: None,
    "directory": Path.mkdir,
    "empty": Path.touch,
    "text": lambda path: path.write_text("names,sides,vectors"),
    "corrupt": write_corrupt_archive,
    "2-d names": lambda path: np.savez(path, names=[["a"], ["b"]], sides=["left", "right"], vectors=np.eye(2)),
}


@pytest.mark.parametrize("case", INVALID_ARCHIVE_WRITERS)
def test_unreadable_embedding_file_raises_input_error(tmp_path, case):
    path = tmp_path / "embeddings.npz"
    INVALID_ARCHIVE_WRITERS[case](path)
    with pytest.raises(InputError, match=r"embeddings\.npz"):
        align_values(path)
