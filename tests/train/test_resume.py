"""Checkpoints and `resume=True`."""

import contextlib
import errno
import itertools

import pytest
import torch

import kgfast
from kgfast import InputError
from kgfast.prediction.models.dan import DANTask
from kgfast.storage.manifest import CHECKPOINT_DIRECTORY
from kgfast.storage.saved_run import read_run, write_run
from kgfast.train import loop
from kgfast.train.checkpoints import RunDirectory
from support.alignment import SYNTHETIC_GRAPH_PAIR, align_synthetic_graphs, get_trained_aligner
from support.prediction import ECONOMY, fit_economy, is_same_model
from support.resuming import interrupt_job, read_checksums

JOBS = {
    "default": lambda **options: fit_economy(epochs=4, **options),
    "early stop": lambda **options: fit_economy(epochs=None, max_epochs=200, patience=2, learning_rate=0.5, **options),
    "paper": lambda **options: fit_economy(recipe="paper", epochs=4, **options),
    "lstm": lambda **options: fit_economy(model="lstm", epochs=4, **options),
    "classification": lambda **options: fit_economy(task="classification", epochs=4, **options),
    "mini-batch": lambda **options: fit_economy(epochs=4, mini_batch=True, **options),
    "mini-batch alignment": lambda **options: align_synthetic_graphs(
        recipe="paper", epochs=4, mini_batch=True, **options
    ),
    "alignment": lambda **options: align_synthetic_graphs(epochs=4, **options),
    "bootstrap": lambda **options: align_synthetic_graphs(epochs=5, bootstrap=True, held_out=0.6, **options),
    "paper alignment": lambda **options: align_synthetic_graphs(recipe="paper", epochs=4, held_out=0.6, **options),
}
fit = JOBS["default"]
pytestmark = pytest.mark.usefixtures("few_steps")


@pytest.fixture(autouse=True)
def save_checkpoint_every_epoch(monkeypatch):
    monkeypatch.setattr(loop, "_MAX_CHECKPOINT_TIME_FRACTION", float("inf"))


def read_files(directory):
    return {path.relative_to(directory): path.read_bytes() for path in directory.rglob("*") if path.is_file()}


def get_untimed_history(model):
    return [epoch | {"seconds": 0} for epoch in model.history]


@pytest.mark.parametrize("job", JOBS.values(), ids=JOBS)
def test_a_resumed_run_ends_with_the_same_bits(job, tmp_path, capsys):
    uninterrupted = job(out=tmp_path / "a")
    interrupt_job(job, tmp_path / "b", after=1, resume=True)
    interrupt_job(job, tmp_path / "b", after=2, resume=True)
    resumed = job(out=tmp_path / "b", resume=True)
    assert capsys.readouterr().err == "Resuming from epoch 1\nResuming from epoch 2\n"
    assert read_checksums(tmp_path / "b") == read_checksums(tmp_path / "a")
    assert get_untimed_history(resumed) == get_untimed_history(uninterrupted)
    assert read_files(tmp_path / "b").keys() == read_files(tmp_path / "a").keys()


def interrupt_within_each_epoch(job, out, monkeypatch):
    """Resumes `job` until it ends. Returns its result, and the number of completed epochs at each interruption."""
    save = RunDirectory.save_checkpoint
    stops = []

    def save_and_stop(run_directory, snapshot):
        if snapshot.epoch_progress is not None and snapshot.epoch_progress.completed_steps == 1:
            save(run_directory, snapshot)
            stops.append(len(snapshot.history))
            raise KeyboardInterrupt

    monkeypatch.setattr(loop, "_SECONDS_BETWEEN_CHECKPOINTS", 0)
    monkeypatch.setattr(RunDirectory, "save_checkpoint", save_and_stop)
    while True:
        with contextlib.suppress(KeyboardInterrupt):
            return job(out=out, resume=True), stops


MULTI_STEP_JOBS = {
    "full batch": lambda **options: fit_economy(epochs=2, batch_size=900, **options),
    "mini-batch": lambda **options: fit_economy(epochs=2, batch_size=900, mini_batch=True, **options),
    "paper": lambda **options: fit_economy(recipe="paper", log_uniform=True, epochs=2, batch_size=900, **options),
    "paths": lambda **options: kgfast.fit(ECONOMY.train, "paths", epochs=2, held_out=16, batch_size=16, **options),
    "neighbor-t": lambda **options: fit_economy(
        model="neighbor-t", epochs=3, batch_size=900, mini_batch=True, **options
    ),
    "bootstrap": lambda **options: align_synthetic_graphs(epochs=3, bootstrap=True, batch_size=32, **options),
}


@pytest.mark.parametrize("job", MULTI_STEP_JOBS.values(), ids=MULTI_STEP_JOBS)
def test_a_run_that_is_resumed_within_its_epochs_ends_with_the_same_bits(job, tmp_path, monkeypatch, capsys):
    uninterrupted = job(out=tmp_path / "a")
    resumed, stops = interrupt_within_each_epoch(job, tmp_path / "b", monkeypatch)
    assert (
        stops == [*range(len(uninterrupted.history))]
        and "Resuming from epoch 1 and step 1\n" in capsys.readouterr().err
    )
    assert read_checksums(tmp_path / "b") == read_checksums(tmp_path / "a")
    assert get_untimed_history(resumed) == get_untimed_history(uninterrupted)


@pytest.mark.slow
def test_neighbor_t_resumes_within_and_between_its_stages(tmp_path):
    def run_job(**options):
        stages = {"max_epochs": 2, "masked_epochs": 2, "joint_epochs": 2, "epochs": None}
        return fit_economy(model="neighbor-t", task="classification", **stages, **options)

    run_job(out=tmp_path / "a")
    for after in range(1, 7):
        interrupt_job(run_job, tmp_path / "b", after=after, resume=True)
    assert [epoch["stage"] for epoch in run_job(out=tmp_path / "b", resume=True).history] == [1, 1, 2, 2, 3, 3]
    assert read_checksums(tmp_path / "b") == read_checksums(tmp_path / "a")


CHANGED_JOBS = [
    (lambda **options: fit(dim=10, **options), "dim was 8 and is now 10"),
    (
        lambda **options: fit(seed=1, decoder="transe", **options),
        "decoder was complex and is now transe; seed was 0 and is now 1",
    ),
    (
        lambda **options: kgfast.fit(ECONOMY.train[1:], "dan", dim=8, epochs=4, **options),
        "the training data has changed",
    ),
    (
        lambda **options: fit(valid=[(ECONOMY.train[0][0], "founded", ECONOMY.train[0][0])], **options),
        "the validation data has",
    ),
    (JOBS["paper"], "another model or recipe"),
    (JOBS["lstm"], "another model or recipe"),
    (JOBS["classification"], "task was prediction and is now classification"),
    (JOBS["alignment"], "another kind of run"),
]


def test_changed_data_or_settings_are_rejected(tmp_path):
    interrupt_job(fit, tmp_path / "unfinished")
    fit(out=tmp_path / "finished")
    before = read_files(tmp_path)
    destinations = {"out": tmp_path / "unfinished", "overwrite": True}, {"out": tmp_path / "finished"}
    for (job, message), options in itertools.product(CHANGED_JOBS, destinations):
        with pytest.raises(InputError, match=f"cannot resume .*{message}"):
            job(resume=True, **options)
    assert read_files(tmp_path) == before


def test_another_number_of_parts_resumes_with_a_warning(tmp_path, caplog):
    interrupt_job(fit, tmp_path, parts=4)
    assert len(fit(out=tmp_path, resume=True, mini_batch=True).history) == 4
    assert "began with 4 parts and resumes with 2" in caplog.text


def test_changed_pairs_are_rejected(tmp_path):
    interrupt_job(JOBS["alignment"], tmp_path)
    with pytest.raises(InputError, match="the pairs data has changed"):
        kgfast.align(
            SYNTHETIC_GRAPH_PAIR.left,
            SYNTHETIC_GRAPH_PAIR.right,
            SYNTHETIC_GRAPH_PAIR.known[1:],
            dim=8,
            epochs=4,
            out=tmp_path,
            resume=True,
        )


def test_the_same_data_in_another_order_resumes(tmp_path):
    interrupt_job(fit, tmp_path)
    assert is_same_model(kgfast.fit(ECONOMY.train[::-1], "dan", dim=8, epochs=4, out=tmp_path, resume=True), fit())


def test_resuming_a_finished_run_returns_it_untouched_but_an_extended_one_is_rejected(tmp_path):
    model = fit(out=tmp_path)
    before = read_files(tmp_path)
    assert is_same_model(fit(out=tmp_path, resume=True), model) and read_files(tmp_path) == before
    model.extend(ECONOMY.new_triples).save(tmp_path, overwrite=True)
    with pytest.raises(InputError, match="one that was extended"):
        fit(out=tmp_path, resume=True)


def test_an_unfinished_run_is_neither_opened_nor_replaced_without_overwrite(tmp_path):
    interrupt_job(fit, tmp_path)
    before = read_files(tmp_path)
    for attempt in (
        lambda: fit(out=tmp_path),
        lambda: get_trained_aligner().save(tmp_path),
        lambda: kgfast.load(tmp_path),
    ):
        with pytest.raises(InputError, match="--resume"):
            attempt()
    with pytest.raises(InputError, match="has no rows"):
        kgfast.fit([], out=tmp_path, overwrite=True)
    assert read_files(tmp_path) == before
    assert is_same_model(fit(out=tmp_path, overwrite=True, seed=3), fit(seed=3))


def test_a_run_that_is_being_replaced_still_opens(tmp_path):
    old = fit(out=tmp_path, seed=1)
    interrupt_job(fit, tmp_path, overwrite=True)
    assert is_same_model(kgfast.load(tmp_path), old)
    fit(out=tmp_path, resume=True)
    assert is_same_model(kgfast.load(tmp_path), fit())


def test_the_error_names_a_damaged_checkpoint_file(tmp_path):
    interrupt_job(fit, tmp_path)
    (tensors,) = tmp_path.rglob("*.safetensors")
    tensors.write_bytes(tensors.read_bytes()[:-9])
    with pytest.raises(InputError, match=f"{tensors.name} is damaged"):
        fit(out=tmp_path, resume=True)


def test_a_checkpoint_of_another_shape_is_rejected_and_kept(tmp_path):
    interrupt_job(fit, tmp_path)
    checkpoint = read_run(tmp_path / CHECKPOINT_DIRECTORY)
    checkpoint.tensors["module.retired"] = torch.zeros(1)
    write_run(checkpoint, tmp_path / CHECKPOINT_DIRECTORY, overwrite=True)
    before = read_files(tmp_path)
    with pytest.raises(InputError, match="another version of kgfast"):
        fit(out=tmp_path, resume=True)
    assert read_files(tmp_path) == before


def test_a_full_disk_keeps_the_last_checkpoint(tmp_path, monkeypatch):
    def raise_disk_full(descriptor):
        raise OSError(errno.ENOSPC, "No space left on device")

    interrupt_job(fit, tmp_path)
    before = read_files(tmp_path)
    with monkeypatch.context() as patch, pytest.raises(OSError, match=r"No space left on device.*safetensors"):
        patch.setattr("os.fsync", raise_disk_full)
        fit(out=tmp_path, resume=True)
    assert read_files(tmp_path) == before
    assert is_same_model(fit(out=tmp_path, resume=True), fit())


def test_a_diverging_loss_keeps_the_last_checkpoint(tmp_path, monkeypatch):
    interrupt_job(fit, tmp_path)
    before = read_files(tmp_path)
    loss = DANTask.loss
    monkeypatch.setattr(DANTask, "loss", lambda task, batch: loss(task, batch) * torch.nan)
    with pytest.raises(FloatingPointError, match="the loss became nan in epoch 3; lower learning_rate"):
        fit(out=tmp_path, resume=True)
    assert read_files(tmp_path) == before


@pytest.mark.parametrize("recipe", ["default", "paper"])
def test_a_learning_rate_that_is_far_too_high_is_an_error_and_saves_no_model(recipe, tmp_path):
    with pytest.raises(FloatingPointError, match="lower learning_rate"):
        fit_economy(recipe=recipe, learning_rate=1e5, out=tmp_path)
    assert not (tmp_path / "model.json").exists()
