"""Behaviour that needs a real process: terminals, pipes, locales, signals and exit statuses.

Each one spends seconds importing torch, so most of these tests are slow.
"""

import json
import os
import pty
import resource
import signal
import subprocess
import sys
from contextlib import suppress
from pathlib import Path

import pytest

import kgfast
from support.alignment import (
    FAST_SETTINGS,
    SYNTHETIC_GRAPH_PAIR,
    align_synthetic_graphs,
    get_trained_aligner,
    write_rows,
)
from support.prediction import ECONOMY, fit_economy

KGFAST = [sys.executable, "-P", "-m", "kgfast"]
ALIGN = [*KGFAST, "align", "left.tsv", "right.tsv", "--pairs", "known.tsv", "--out", "run", "--dim", "8"]
TRAIN = [*KGFAST, "train", "kg.tsv", "--out", "run", "--dim", "8", "--epochs", "6", "--resume"]


@pytest.fixture(autouse=True)
def working_directory_with_data(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.delenv("FORCE_COLOR", raising=False)
    for name in ("left", "right", "known"):
        write_rows(tmp_path / f"{name}.tsv", getattr(SYNTHETIC_GRAPH_PAIR, name))
    write_rows(tmp_path / "kg.tsv", ECONOMY.train)


@pytest.mark.slow
def test_align_draws_a_bar_on_a_terminal_and_is_reproducible_in_a_new_process():
    screen, terminal = pty.openpty()
    environment = os.environ | {"TERM": "xterm", "PYTHONUTF8": "1", "COLUMNS": "100"}
    with subprocess.Popen([*ALIGN, "--epochs", "2"], stdout=subprocess.PIPE, stderr=terminal, env=environment) as child:
        os.close(terminal)
        terminal_output = b""
        with os.fdopen(screen, "rb", 0) as file, suppress(OSError):  # on Linux, reading a closed terminal raises EIO
            while chunk := file.read(4096):
                terminal_output += chunk
        out = child.stdout.read()
    assert child.returncode == 0
    assert "━" in terminal_output.decode() and "Epoch 2/2" in terminal_output.decode()
    assert out.startswith(b"Saved ")
    assert kgfast.load("run").match() == align_synthetic_graphs().match()


@pytest.mark.slow
def test_a_command_enables_huge_pages_early_and_imports_only_what_it_needs(monkeypatch):
    monkeypatch.delenv("THP_MEM_ALLOC_ENABLE", raising=False)
    get_trained_aligner().save("run")
    script = (
        "import atexit, sys, torch, kgfast.cli;"
        "atexit.register(lambda: print(torch.empty(2**24).data_ptr() % 4096, *sys.modules)); kgfast.cli.main()"
    )
    line = [sys.executable, "-P", "-c", script, "evaluate", "run", "known.tsv"]
    offset, *modules = subprocess.run(line, capture_output=True, text=True, check=True).stdout.splitlines()[-1].split()
    assert "kgfast.cli.reproduce" in modules and not {"kgfast.experiments", "jinja2", "matplotlib"} & set(modules)
    if Path("/sys/kernel/mm/transparent_hugepage").exists():
        assert offset == "0"  # torch aligns to a page only if the variable was set before its first allocation


@pytest.mark.slow
def test_a_warning_and_an_error_are_one_line_each_with_control_characters_escaped():
    escapes = "\x1b]0;title\x07\x1b[2J\x9b1m\u202eabc"
    get_trained_aligner().save("run")
    write_rows(Path(f"{escapes}.tsv"), [])
    line = [*KGFAST, "extend", "run", "--left", f"{escapes}.tsv", "--right", escapes, "--out", "b"]
    result = subprocess.run(line, capture_output=True, text=True)
    assert (result.returncode, result.stdout) == (1, "")
    assert [text.split()[0] for text in result.stderr.splitlines()] == ["Warning:", "Error:"]
    assert all(text.isprintable() and "\\x1b[2J" in text for text in result.stderr.splitlines())


@pytest.mark.slow
def test_the_table_is_utf_8_in_any_locale_and_warnings_stay_out_of_it(tmp_path):
    kgfast.align([("a", "r", "東京")], [("b", "r", "Zürich")], [("a", "b")], out="run", **FAST_SETTINGS)
    write_rows(tmp_path / "names.txt", [("東京",), ("大阪",)])
    environment = os.environ | {"LC_ALL": "C", "PYTHONUTF8": "0", "PYTHONCOERCECLOCALE": "0"}
    result = subprocess.run(
        [*KGFAST, "match", "run", "--raw", "--left", "names.txt"], capture_output=True, env=environment
    )
    assert result.returncode == 0
    assert [line.split("\t")[:2] for line in result.stdout.decode().splitlines()] == [
        ["left", "right"],
        ["東京", "Zürich"],
    ]
    assert result.stderr.startswith(b"Warning: 1 of 2 rows")


@pytest.mark.slow
def test_a_closed_pipe_ends_match_quietly():
    get_trained_aligner().save("run")
    with subprocess.Popen([*KGFAST, "match", "run", "--raw"], stdout=subprocess.PIPE, stderr=subprocess.PIPE) as child:
        child.stdout.close()
        assert child.stderr.read() == b""


def signal_after_first_epoch(command, signal_number):
    # A child inherits an ignored SIGINT, as when the tests run in the background, but not a handled one.
    previous = signal.signal(signal.SIGINT, signal.default_int_handler)
    child = subprocess.Popen(command, stderr=subprocess.PIPE)
    signal.signal(signal.SIGINT, previous)
    with child:
        assert any(line.startswith(b"Epoch ") for line in child.stderr)
        child.send_signal(signal_number)
        assert b"Traceback" not in child.stderr.read()
    return child.returncode


@pytest.mark.slow
def test_ctrl_c_during_training_keeps_the_old_run(tmp_path):
    get_trained_aligner().save("run")
    assert signal_after_first_epoch([*ALIGN, "--overwrite", "--epochs", "2000"], signal.SIGINT) == 130
    assert kgfast.load("run").match() == get_trained_aligner().match()


@pytest.mark.slow
def test_after_a_kill_ctrl_c_and_a_failed_write_resuming_gives_a_bit_identical_run(tmp_path):
    assert signal_after_first_epoch(TRAIN, signal.SIGKILL) == -signal.SIGKILL
    assert signal_after_first_epoch(TRAIN, signal.SIGINT) == 130

    def limit_file_size():
        resource.setrlimit(resource.RLIMIT_FSIZE, (20_000, 20_000))

    failed = subprocess.run(TRAIN, capture_output=True, text=True, preexec_fn=limit_file_size)
    assert failed.returncode == 1 and "Traceback" not in failed.stderr
    assert failed.stderr.splitlines()[-1].startswith("Error: could not write run/")

    assert subprocess.run(TRAIN, capture_output=True, text=True, check=True).stderr.startswith("Resuming from epoch ")
    fit_economy(model="auto", epochs=6, out="uninterrupted")
    resumed, uninterrupted = (
        json.loads((tmp_path / run / "model.json").read_bytes()) for run in ("run", "uninterrupted")
    )
    assert resumed["sha256"] == uninterrupted["sha256"]
