import errno
import fcntl
import itertools
import os
import signal
import sys
from pathlib import Path

import pytest

from kgfast import InputError
from kgfast.io.atomic import create_staging_file, remove_abandoned_staging_directories, write_atomically


def write_text(path, text, **options):
    with write_atomically(path, **options) as staged_path:
        staged_path.write_text(text)


def test_the_old_file_stays_until_the_new_one_is_complete_and_its_mode_is_kept(tmp_path):
    path = tmp_path / ("long" * 63)
    path.write_text("old")
    path.chmod(0o640)
    with write_atomically(path) as staged_path:
        staged_path.write_text("new")
        assert path.read_text() == "old"
    assert (path.read_text(), path.stat().st_mode & 0o777) == ("new", 0o640)


@pytest.mark.parametrize("overwrite", [False, True])
def test_a_symlink_is_followed(tmp_path, overwrite):
    (tmp_path / "link").symlink_to("real")
    write_text(tmp_path / "link", "new", overwrite=overwrite)
    assert (tmp_path / "link").is_symlink()
    assert (tmp_path / "real").read_text() == "new"


@pytest.mark.parametrize("overwrite", [False, True])
def test_a_pipe_is_not_replaced(tmp_path, overwrite):
    os.mkfifo(tmp_path / "pipe")
    with write_atomically(tmp_path / "pipe", overwrite=overwrite) as staged_path:
        assert staged_path == tmp_path / "pipe"
    assert (tmp_path / "pipe").is_fifo()


def test_a_full_disk_is_reported_under_the_name_that_the_user_gave(tmp_path):
    with pytest.raises(OSError) as caught, write_atomically(tmp_path / "m.tsv"):
        raise OSError(errno.ENOSPC, "No space left on device")
    assert caught.value.filename == str(tmp_path / "m.tsv")
    assert not list(tmp_path.iterdir())


@pytest.mark.parametrize("has_hard_links", [True, False])
def test_without_overwrite_the_first_of_two_concurrent_writers_wins(tmp_path, monkeypatch, has_hard_links):
    def reject_hard_link(*_):
        raise PermissionError(errno.EPERM, "Operation not permitted")

    if not has_hard_links:
        monkeypatch.setattr(Path, "hardlink_to", reject_hard_link)
    path = tmp_path / "m.tsv"
    with pytest.raises(InputError, match=r"m\.tsv exists"), write_atomically(path, overwrite=False) as staged_path:
        staged_path.write_text("second")
        write_text(path, "first", overwrite=False)
    assert path.read_text() == "first"
    assert list(tmp_path.iterdir()) == [path]


def run_and_kill(job, step):
    """Runs `job` in a child process that is killed before its `step`-th file operation. Returns whether it was."""
    if child_pid := os.fork():
        exit_code = os.waitstatus_to_exitcode(os.waitpid(child_pid, 0)[1])
        assert exit_code in (0, -signal.SIGKILL)
        return exit_code != 0
    steps = itertools.count(1)

    def count_event(event, _):
        if event.startswith(("open", "os.", "fcntl.")) and next(steps) == step:
            os.kill(os.getpid(), signal.SIGKILL)

    try:
        sys.addaudithook(count_event)
        job()
    except BaseException:
        os._exit(1)
    os._exit(0)


@pytest.mark.filterwarnings("ignore:.*fork")
@pytest.mark.parametrize("is_during_cleanup", [False, True])
def test_after_a_kill_at_any_step_the_next_write_removes_the_staging_directory(tmp_path, is_during_cleanup):
    path = tmp_path / "m.tsv"
    for step in itertools.count(1):
        if is_during_cleanup:
            abandoned = tmp_path / f".kgfast-{'0' * 32}.tmp"
            abandoned.mkdir()
            for name in ("in-use", "lock", "new"):
                (abandoned / name).touch()
        was_killed = run_and_kill(
            lambda: remove_abandoned_staging_directories(tmp_path) if is_during_cleanup else write_text(path, "a"), step
        )
        write_text(path, "b")
        assert list(tmp_path.iterdir()) == [path], step
        if not was_killed:
            break
    assert step > 5


def test_cleanup_keeps_a_live_writers_directory_and_the_users_own(tmp_path):
    user_files = [tmp_path / ".kgfast-notes.tmp" / "notes", tmp_path / "data" / "notes"]
    for path in user_files:
        path.parent.mkdir()
        path.touch()
    (tmp_path / f".kgfast-{'0' * 32}.tmp").symlink_to("data")
    with create_staging_file(tmp_path) as staged_path:
        remove_abandoned_staging_directories(tmp_path)
        assert staged_path.exists()
    assert all(list(path.parent.iterdir()) == [path] for path in user_files)


@pytest.mark.parametrize(("module", "function_name"), [(os, "open"), (fcntl, "flock")])
def test_a_writer_survives_a_cleanup_before_it_holds_its_lock(tmp_path, monkeypatch, module, function_name):
    def clean_up_first(*arguments):
        monkeypatch.undo()
        remove_abandoned_staging_directories(tmp_path)
        assert not list(tmp_path.iterdir())
        return getattr(module, function_name)(*arguments)

    monkeypatch.setattr(module, function_name, clean_up_first)
    with create_staging_file(tmp_path) as staged_path:
        remove_abandoned_staging_directories(tmp_path)
        assert staged_path.exists() and staged_path.parent.stat().st_mode & 0o777 == 0o700
    assert not list(tmp_path.iterdir())
