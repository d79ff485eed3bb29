import pytest
import torch

from kgfast._torch_state import use_seed
from kgfast.train.checkpoints import Snapshot
from kgfast.train.loop import train_task
from kgfast.train.task import Task

CPU = torch.device("cpu")


class QuadraticTask(Task):
    """Each step halves the weight, and so quarters the loss."""

    epochs = 3
    steps_per_epoch = 2

    def __init__(self, learning_rate=0.25):
        self.weight = torch.nn.Parameter(torch.tensor(8.0))
        self.module = torch.nn.ParameterList([self.weight])
        self.optimizer = torch.optim.SGD([self.weight], learning_rate)

    def sample_batches(self):
        return range(self.steps_per_epoch)

    def loss(self, batch):
        return self.weight**2


def test_every_step_runs_and_each_epoch_records_its_mean_loss():
    task = QuadraticTask()
    with torch.no_grad():
        history = train_task(task, False)
    assert [(epoch["epoch"], epoch["loss"]) for epoch in history] == [(1, 40), (2, 2.5), (3, 2.5 / 16)]
    assert task.weight.item() == 8 / 2**6


def test_a_diverging_loss_stops_training():
    with pytest.raises(FloatingPointError, match="the loss became inf in epoch 2; lower learning_rate"):
        train_task(QuadraticTask(1e10), False)


def test_divergence_in_the_last_step_is_detected():
    task = QuadraticTask(1e38)
    task.epochs = task.steps_per_epoch = 1
    with pytest.raises(FloatingPointError, match="the weights became"):
        train_task(task, False)


@pytest.mark.parametrize(
    ("progress", "expected_stderr"),
    [(True, "Epoch 1/3, loss 40.000\nEpoch 2/3, loss 2.500\nEpoch 3/3, loss 0.156\n"), (None, ""), (False, "")],
)
def test_progress_output_without_a_terminal(capsys, monkeypatch, progress, expected_stderr):
    monkeypatch.delenv("FORCE_COLOR", raising=False)
    train_task(QuadraticTask(), progress)
    assert capsys.readouterr() == ("", expected_stderr)


class ValidatedTask(QuadraticTask):
    """Reports one of `scores` after each epoch, and records the weight after each new best score."""

    epochs = 9
    max_epochs_without_improvement = 2

    def __init__(self, scores):
        super().__init__()
        self.scores = iter(scores)
        self.best_weights = []

    def compute_validation_metrics(self):
        return {"valid_mrr": next(self.scores)}

    def store_best_weights(self):
        self.best_weights.append(self.weight.item())


def test_training_stops_early_and_stores_the_weights_of_each_new_best_epoch():
    task = ValidatedTask([0.1, 0.05, 0.3, 0.3, 0.2, 0.9])
    assert [epoch["valid_mrr"] for epoch in train_task(task, False)] == [0.1, 0.05, 0.3, 0.3, 0.2]
    assert task.best_weights == [2, 2 / 16]


class TimedTask(QuadraticTask):
    """Has a fake clock, which each step and each checkpoint advance by a fixed time."""

    def __init__(self, epochs, steps_per_epoch, step_seconds, save_seconds):
        super().__init__()
        self.epochs = epochs
        self.steps_per_epoch = steps_per_epoch
        self.step_seconds = step_seconds
        self.save_seconds = save_seconds
        self.elapsed_seconds = 0.0
        self.saved_epochs = []
        self.saved_steps = []

    def update_weights(self, step):
        self.elapsed_seconds += self.step_seconds

    def save_checkpoint(self, snapshot: Snapshot):
        self.elapsed_seconds += self.save_seconds
        self.saved_epochs.append(len(snapshot.history))
        if snapshot.epoch_progress is not None:
            self.saved_steps.append(snapshot.epoch_progress.completed_steps)


@pytest.mark.parametrize(("save_seconds", "expected_epochs"), [(0.01, list(range(1, 31))), (0.5, [1, 11, 21])])
def test_checkpoints_follow_each_epoch_but_take_at_most_5_percent_of_the_time(
    monkeypatch, save_seconds, expected_epochs
):
    task = TimedTask(epochs=30, steps_per_epoch=2, step_seconds=0.5, save_seconds=save_seconds)
    monkeypatch.setattr("time.perf_counter", lambda: task.elapsed_seconds)
    train_task(task, False, save=task.save_checkpoint)
    assert task.saved_epochs == expected_epochs


@pytest.mark.parametrize(("save_seconds", "expected_steps"), [(0, [12, 24, 36]), (10, [12, 31])])
def test_mid_epoch_checkpoints_are_two_minutes_apart_but_take_at_most_5_percent_of_the_time(
    monkeypatch, save_seconds, expected_steps
):
    task = TimedTask(epochs=1, steps_per_epoch=40, step_seconds=10, save_seconds=save_seconds)
    monkeypatch.setattr("time.perf_counter", lambda: task.elapsed_seconds)
    train_task(task, False, save=task.save_checkpoint)
    assert task.saved_steps == expected_steps


def test_the_same_seed_gives_the_same_random_numbers():
    samples = []
    for seed in (5, 5, 6):
        torch.rand(1)
        with use_seed(seed, CPU):
            samples.append(torch.rand(3).tolist())
    assert samples[0] == samples[1] != samples[2]


def test_the_random_state_is_restored_after_an_exception():
    initial_state = torch.get_rng_state()
    with pytest.raises(KeyboardInterrupt), use_seed(5, CPU):
        torch.rand(3)
        raise KeyboardInterrupt
    assert torch.equal(torch.get_rng_state(), initial_state)
