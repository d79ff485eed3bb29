"""Concurrent writers and readers of one run, and cleanup after a killed writer."""

import functools
import os
import signal
import sys
import threading
import time
from concurrent.futures import ThreadPoolExecutor

import pytest
import safetensors.torch
import torch
import typer

import kgfast
from kgfast import InputError, Predictor
from kgfast.cli import app
from support.alignment import get_trained_aligner, read_directory_files, write_rows
from support.prediction import ECONOMY, fit_economy

CITY = ECONOMY.train[0][2]


@functools.cache
def get_predictor():
    return fit_economy(epochs=1)


def make_triples(name):
    return [(name, "based_in", CITY)]


def run_concurrently(*jobs):
    """Each thread locks through a descriptor of its own, as a process does."""
    with ThreadPoolExecutor(len(jobs)) as executor:
        return [future.result() for future in [executor.submit(job) for job in jobs]]


def test_a_reader_always_gets_a_complete_run_while_two_writers_save(tmp_path):
    models = [get_predictor().extend(make_triples(name)) for name in "ab"]
    for name, model in zip("ab", models, strict=True):
        model.save(tmp_path / name)
    run_directory = tmp_path / "run"
    get_predictor().save(run_directory)
    finished_writers = []
    seen = set()

    def save_repeatedly(name):
        try:
            for _ in range(10):
                kgfast.load(tmp_path / name).save(run_directory, overwrite=True)
        finally:
            finished_writers.append(name)

    def load_repeatedly():
        while len(finished_writers) < 2:
            seen.add(kgfast.load(run_directory).entities[-1])

    run_concurrently(lambda: save_repeatedly("a"), lambda: save_repeatedly("b"), load_repeatedly)
    assert seen & {"a", "b"}
    assert sorted(read_directory_files(run_directory)) == ["model.json", "names-21.json", "tensors-21.safetensors"]


def test_a_reader_retries_if_a_save_replaces_its_generation(tmp_path, monkeypatch):
    get_predictor().save(tmp_path)
    load_file = safetensors.torch.load_file

    def save_then_load(path):
        monkeypatch.undo()
        get_predictor().extend(make_triples("a")).save(tmp_path, overwrite=True)
        return load_file(path)

    monkeypatch.setattr(safetensors.torch, "load_file", save_then_load)
    assert kgfast.load(tmp_path).entities[-1] == "a"


def test_two_commands_that_extend_in_place_keep_each_others_triples(tmp_path, monkeypatch):
    run_directory = tmp_path / "run"
    get_predictor().save(run_directory)
    extend = Predictor.extend
    cli = typer.main.get_command(app)

    def extend_slowly(*args, **kwargs):
        time.sleep(0.2)
        return extend(*args, **kwargs)

    monkeypatch.setattr(Predictor, "extend", extend_slowly)

    def make_command(name):
        line = [
            "extend",
            run_directory,
            write_rows(tmp_path / name, make_triples(name)),
            "--out",
            run_directory,
            "--overwrite",
        ]
        return lambda: cli.main(list(map(str, line)), standalone_mode=False)

    run_concurrently(make_command("a"), make_command("b"))
    assert sorted(kgfast.load(run_directory).entities[-2:]) == ["a", "b"]


@pytest.mark.parametrize("was_loaded", [True, False])
def test_a_model_does_not_undo_what_another_added_to_its_run(tmp_path, was_loaded):
    get_predictor().save(tmp_path)
    model = kgfast.load(tmp_path) if was_loaded else get_predictor()
    kgfast.load(tmp_path).extend(make_triples("theirs")).save(tmp_path, overwrite=True)
    with pytest.raises(InputError, match="has changed since this model was"):
        model.extend(make_triples("mine")).save(tmp_path, overwrite=True)
    assert kgfast.load(tmp_path).entities[-1] == "theirs"


def test_a_model_does_not_undo_a_new_training_of_the_run_that_it_was_loaded_from(tmp_path):
    get_predictor().save(tmp_path)
    model = kgfast.load(tmp_path)
    get_trained_aligner().save(tmp_path, overwrite=True)
    with pytest.raises(InputError, match="has changed since"):
        model.save(tmp_path, overwrite=True)


def test_one_program_may_save_derived_earlier_and_unrelated_models(tmp_path):
    get_predictor().save(tmp_path / "a")
    first = kgfast.load(tmp_path / "a")
    second = first.extend(make_triples("a"))
    for directory, models in {
        "a": [second, second.extend(make_triples("b")), first],
        "b": [first, get_trained_aligner()] * 2,
    }.items():
        for model in models:
            model.save(tmp_path / directory, overwrite=True)
            assert kgfast.load(tmp_path / directory).entities == model.entities


@pytest.mark.usefixtures("few_steps")
def test_a_second_training_waits_for_the_first_and_then_finds_its_run(tmp_path, monkeypatch):
    barrier = threading.Barrier(2, timeout=60)
    build_graph = kgfast.data.KnowledgeGraph.from_rows

    def build_graph_and_wait(rows):
        graph = build_graph(rows)
        barrier.wait()
        return graph

    monkeypatch.setattr(kgfast.data.KnowledgeGraph, "from_rows", build_graph_and_wait)

    def train_or_fail(seed):
        try:
            return fit_economy(out=tmp_path, seed=seed, epochs=1).seed
        except InputError as error:
            assert "already holds a run" in str(error)

    seeds = set(run_concurrently(lambda: train_or_fail(1), lambda: train_or_fail(2)))
    assert seeds == {None, kgfast.load(tmp_path).seed}


def run_until_killed(step, job):
    """Runs `job` in a child process that is killed at file rename or deletion number `step`. Returns whether it was."""
    child = os.fork()
    if child:
        status = os.waitstatus_to_exitcode(os.waitpid(child, 0)[1])
        assert status in (0, -signal.SIGKILL)
        return status != 0
    steps = iter(range(step - 1, -1, -1))

    def kill_at_step(event, arguments):
        if event in ("os.rename", "os.link", "os.remove") and arguments[-1] == -1 and next(steps, 1) == 0:
            os.kill(os.getpid(), signal.SIGKILL)

    try:
        torch.set_num_threads(1)  # OpenMP's threads do not survive a fork
        sys.addaudithook(kill_at_step)
        job()
    except BaseException:
        os._exit(1)
    os._exit(0)


@pytest.mark.filterwarnings("ignore:.*fork")
@pytest.mark.parametrize("is_first", [True, False])
def test_a_save_removes_the_files_of_a_killed_save(tmp_path, is_first):
    old = get_predictor()
    new = old.extend(make_triples("a"))
    step = 1
    while True:
        run_directory = tmp_path / str(step)
        if not is_first:
            old.save(run_directory)
        if not run_until_killed(step, lambda run_directory=run_directory: new.save(run_directory, overwrite=True)):
            break
        assert is_first or kgfast.load(run_directory).entities in (old.entities, new.entities)
        get_trained_aligner().save(run_directory, overwrite=True)
        assert len(read_directory_files(run_directory)) == 3
        step += 1
    assert step > 4


@pytest.mark.filterwarnings("ignore:.*fork")
def test_a_table_save_removes_the_files_of_a_killed_one(tmp_path):
    table = get_trained_aligner().match()
    assert run_until_killed(1, lambda: table.save(tmp_path / "a.tsv")) and list(tmp_path.iterdir())
    table.save(tmp_path / "b.tsv")
    assert list(tmp_path.iterdir()) == [tmp_path / "b.tsv"]


def test_a_users_files_with_generation_file_names_are_kept(tmp_path):
    user_files = dict.fromkeys(("names-1.json", "tensors-3.safetensors", "report.html"), b"user data")
    for name, content in user_files.items():
        (tmp_path / name).write_bytes(content)
    for model in (get_predictor(), get_trained_aligner()):
        model.save(tmp_path, overwrite=True)
        assert (
            kgfast.load(tmp_path).entities == model.entities
            and user_files.items() < read_directory_files(tmp_path).items()
        )


def test_a_first_save_deletes_no_report(tmp_path):
    get_trained_aligner().report(tmp_path / "report.html")
    get_predictor().save(tmp_path)
    assert (tmp_path / "report.html").exists()


def test_replacing_a_model_deletes_its_report(tmp_path):
    get_trained_aligner().save(tmp_path)
    get_trained_aligner().report(tmp_path / "report.html")
    get_predictor().save(tmp_path, overwrite=True)
    assert not (tmp_path / "report.html").exists()
