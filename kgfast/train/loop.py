"""The training loop that all models use. Model-specific behaviour is in each model's `Task`."""

import math
import time
from collections import deque
from collections.abc import Callable, Iterable, Iterator
from contextlib import nullcontext
from itertools import islice

import torch
from rich.console import Console
from rich.progress import BarColumn, Progress, TextColumn, TimeElapsedColumn, TimeRemainingColumn
from torch import Tensor

from kgfast._torch_state import use_seed
from kgfast.train.checkpoints import (
    EpochProgress,
    Snapshot,
    get_random_state,
    restore_random_state,
    restore_snapshot,
    take_snapshot,
)
from kgfast.train.tables import SparseTables
from kgfast.train.task import EpochRecord, Task, find_best_epoch, get_validation_metric
from kgfast.train.workers import SINGLE_WORKER, Workers

# The maximum fraction of the running time that is spent writing checkpoints.
_MAX_CHECKPOINT_TIME_FRACTION = 0.05
# The minimum time from the previous checkpoint to one in the middle of an epoch.
_SECONDS_BETWEEN_CHECKPOINTS = 120


def train_task(
    task: Task,
    progress: bool | None,
    start: Snapshot | None = None,
    save: Callable[[Snapshot], None] | None = None,
    workers: Workers = SINGLE_WORKER,
    title: str = "Epoch",
) -> list[EpochRecord]:
    """Trains until `task.epochs` epochs are complete or training stops early, and returns a record of each epoch.

    Args:
        task: The model, its optimizer and its batches.
        progress: What to write to standard error. `True` shows a progress bar on a terminal or in a notebook, and
            otherwise prints one line per epoch. `None` shows only the progress bar, and `False` shows nothing.
        start: The checkpoint to resume from. Its tensors are released once they have been loaded.
        save: Writes a checkpoint. With several workers, only rank 0 passes it.
        workers: The processes that train together.
        title: The word before the epoch number in progress messages.
    """
    console = Console(stderr=True, highlight=False)
    is_interactive = console.is_interactive or console.is_jupyter
    task.workers = workers
    history: list[EpochRecord] = []
    resume_from = None
    if start is not None:
        restore_snapshot(task, start)
        start.tensors.clear()  # the caller still references `start`, which is as large as the model
        history = list(start.history)
        resume_from = start.epoch_progress
        if progress is not False:
            step_suffix = "" if resume_from is None else f" and step {resume_from.completed_steps:,}"
            console.print(f"Resuming from epoch {len(history)}{step_suffix}")

    checkpointer = _Checkpointer(task, history, save)
    columns = (TextColumn("{task.description}"), BarColumn(), TimeElapsedColumn(), TimeRemainingColumn())
    progress_bar = Progress(*columns, console=console, refresh_per_second=2)
    # In rich 13, entering even a disabled progress bar prints a line.
    with progress_bar if is_interactive and progress is not False else nullcontext():
        bar_id = progress_bar.add_task("Training", total=task.epochs, completed=len(history))
        while not _is_finished(task, history):
            epoch = len(history) + 1
            epoch_progress = resume_from
            for loss, epoch_progress in _run_epoch(task, epoch, resume_from, checkpointer):
                completed_epochs = epoch - 1 + epoch_progress.completed_steps / task.steps_per_epoch
                description = _format_progress(title, task, epoch, loss, history)
                progress_bar.update(bar_id, completed=completed_epochs, description=description)
            resume_from = None
            assert epoch_progress is not None
            mean_loss = epoch_progress.loss_sum / epoch_progress.completed_steps
            history.append(EpochRecord(epoch=epoch, loss=mean_loss, seconds=epoch_progress.seconds))
            _validate_epoch(task, history)
            if checkpointer.is_due(within_epoch=False):
                checkpointer.save_checkpoint(None)
            if progress and not is_interactive:
                console.print(_format_progress(title, task, epoch, mean_loss, history[-1:]))
    return history


class _Checkpointer:
    """Schedules and writes checkpoints. All workers follow the clock of rank 0."""

    def __init__(self, task: Task, history: list[EpochRecord], save: Callable[[Snapshot], None] | None) -> None:
        self._task = task
        self._history = history
        self._save = save
        self._last_save_time = time.perf_counter()
        self._earliest_save_time = -math.inf

    def is_due(self, within_epoch: bool) -> bool:
        """Returns whether to write a checkpoint now. All workers must call it together."""
        min_interval = _SECONDS_BETWEEN_CHECKPOINTS if within_epoch else 0
        due_time = max(self._earliest_save_time, self._last_save_time + min_interval)
        is_due = self._save is not None and time.perf_counter() >= due_time
        if self._task.workers.size == 1:
            return is_due
        flag = torch.tensor([int(is_due)])
        self._task.workers.exchange_tensors(sent=[(flag, 0)])
        return bool(flag)

    def save_checkpoint(self, epoch_progress: EpochProgress | None) -> None:
        """Writes a checkpoint, and delays the next in proportion to the time that this one took."""
        self._last_save_time = time.perf_counter()
        snapshot = take_snapshot(self._task, self._history, epoch_progress)
        if self._save is not None:
            self._save(snapshot)
        save_seconds = time.perf_counter() - self._last_save_time
        self._earliest_save_time = self._last_save_time + save_seconds / _MAX_CHECKPOINT_TIME_FRACTION


def _run_step(task: Task, step: int, batch: Tensor) -> Tensor:
    """Runs the forward pass, backward pass and optimizer update for `batch`, and returns its loss."""
    with torch.enable_grad():
        loss = (
            task.backward(batch)
            if task.sparse_tables is None
            else accumulate_gradients(task, task.sparse_tables, batch)
        )
    task.update_weights(step)
    task.optimizer.zero_grad()
    return loss


def _read_losses(losses: Iterable[Tensor]) -> Iterator[float]:
    """Converts each step's loss to a float.

    A CUDA loss is copied asynchronously and read one step later, so that the host can enqueue the next step
    without waiting for the current one.
    """
    pending_copies: deque[tuple[Tensor, torch.cuda.Event]] = deque()

    def read_oldest_copy() -> float:
        host_loss, copy_event = pending_copies.popleft()
        copy_event.synchronize()
        return host_loss.item()

    for loss in losses:
        if not loss.is_cuda:
            yield loss.item()
            continue
        host_loss = loss.to("cpu", non_blocking=True)
        copy_event = torch.cuda.current_stream(loss.device).record_event()
        pending_copies.append((host_loss, copy_event))
        if len(pending_copies) > 1:
            yield read_oldest_copy()
    if pending_copies:
        yield read_oldest_copy()


def _run_epoch(
    task: Task, epoch: int, resume_from: EpochProgress | None, checkpointer: _Checkpointer
) -> Iterator[tuple[float, EpochProgress]]:
    """Runs one epoch, or its steps after `resume_from`. Yields each step's loss and the progress after that step."""
    start_time = time.perf_counter() - (resume_from.seconds if resume_from else 0)
    checkpoint_random_state = get_random_state(task)
    task.is_epoch_resumed = resume_from is not None
    task.begin_epoch(epoch)

    # The batches are sampled from the random state at the start of the epoch, so a resumed epoch gets the same ones.
    epoch_progress = resume_from or EpochProgress(0, 0.0, 0.0, get_random_state(task))
    restore_random_state(task, epoch_progress.random_state)
    steps_and_batches = enumerate(task.sample_batches(), (epoch - 1) * task.steps_per_epoch)
    if resume_from is not None:
        # Skip the batches before the checkpoint, then continue from the checkpoint's random state.
        next(islice(steps_and_batches, epoch_progress.completed_steps - 1, None))
        restore_random_state(task, checkpoint_random_state)
    # Fetching one batch ahead shows whether a step is the last, after which no mid-epoch checkpoint is needed.
    next_step = next(steps_and_batches, None)

    def run_steps_until_checkpoint() -> Iterator[Tensor]:
        nonlocal next_step
        while next_step is not None:
            yield _run_step(task, *next_step)
            next_step = next(steps_and_batches, None)
            if next_step is not None and checkpointer.is_due(within_epoch=True):
                return

    # Losses are read with a delay, so the steps pause at each checkpoint until all pending losses have been checked.
    while next_step is not None:
        for loss in _read_losses(run_steps_until_checkpoint()):
            if not abs(loss) < task.max_loss:  # also true for NaN
                raise FloatingPointError(f"the loss became {loss:.3g} in epoch {epoch}; lower learning_rate")
            seconds = time.perf_counter() - start_time
            epoch_progress = EpochProgress(
                epoch_progress.completed_steps + 1, epoch_progress.loss_sum + loss, seconds, epoch_progress.random_state
            )
            yield loss, epoch_progress
        _require_finite_weights(task, epoch)
        if next_step is not None:
            checkpointer.save_checkpoint(epoch_progress)


def _require_finite_weights(task: Task, epoch: int) -> None:
    """Raises on all workers if any has a NaN or infinite weight. No loss reflects the most recent update."""
    extrema = torch.stack([extremum for weight in task.module.parameters() for extremum in weight.aminmax()])
    non_finite_count = (~extrema.isfinite()).sum()[None]
    task.workers.exchange_tensors(summed=[non_finite_count])
    if non_finite_count:
        raise FloatingPointError(f"the weights became NaN or infinite in epoch {epoch}; lower learning_rate")


@torch.no_grad()
def _validate_epoch(task: Task, history: list[EpochRecord]) -> None:
    """Adds validation metrics to the last record of `history`, and has the task store its weights if they are best."""
    record = history[-1]
    if task.stage is not None:
        record["stage"] = task.stage
    # Machines may round differently, so all workers use the metrics of rank 0 and stop after the same epoch.
    record.update(task.workers.broadcast_json(task.compute_validation_metrics()))
    best_record = find_best_epoch(history)
    if best_record is None or best_record is record:
        task.store_best_weights()


def _is_finished(task: Task, history: list[EpochRecord]) -> bool:
    """Returns whether all epochs are complete, or the early stopping condition holds."""
    if len(history) >= task.epochs:
        return True
    best_record = find_best_epoch(history)
    if best_record is None or task.max_epochs_without_improvement is None:
        return False
    epochs_without_improvement = len(history) - best_record["epoch"]
    return epochs_without_improvement >= task.max_epochs_without_improvement


def _format_progress(title: str, task: Task, epoch: int, loss: float, history: list[EpochRecord]) -> str:
    """Returns a progress message with `loss` and the most recent validation metric in `history`."""
    stage_suffix = "" if task.stage is None else f" (stage {task.stage})"
    message = f"{title} {epoch}/{task.epochs}{stage_suffix}, loss {loss:.3f}"
    for record in reversed(history):
        metric = get_validation_metric(record)
        if metric is not None:
            name, value = metric
            return f"{message}, valid {name} {value:.3f}"
    return message


def accumulate_gradients(task: Task, tables: SparseTables, batch: Tensor) -> Tensor:
    """Computes the gradients of `batch` in micro-batches across all workers, and returns the loss of `batch`.

    Afterwards each worker has the full batch's gradients for the weights and table rows that it stores.

    Micro-batches are assigned to workers round-robin, and each has its own seed. Negative samples and dropout masks
    therefore do not depend on the number of workers, and a single process gets the same result as several.
    """
    workers = task.workers
    seeds = torch.randint(2**62, (task.num_micro_batches,)).tolist()
    micro_batches = batch.tensor_split(task.num_micro_batches)
    losses = torch.zeros(task.num_micro_batches, device=tables.device)
    for round_start in range(0, task.num_micro_batches, workers.size):
        index = round_start + workers.rank
        if index < task.num_micro_batches and len(micro_batches[index]):
            micro_batch = micro_batches[index]
            loss_scale = len(micro_batch) / len(batch)
            with use_seed(seeds[index], tables.device):
                losses[index] = task.backward(micro_batch, loss_scale)
        tables.finish_micro_batch()
    if workers.size > 1:
        tables.exchange_gradients(workers)
        _all_reduce_gradients_and_losses(task, losses)
    return losses.sum()


def _all_reduce_gradients_and_losses(task: Task, losses: Tensor) -> None:
    """Sums the gradients of the optimizer's weights, and `losses`, over all workers, in place."""
    weights = [weight for group in task.optimizer.param_groups for weight in group["params"]]
    # A weight that has no gradient on any worker keeps `grad=None`, so the optimizer skips it as in a single process.
    gradient_counts = torch.tensor([int(weight.grad is not None) for weight in weights])
    task.workers.exchange_tensors(summed=[gradient_counts])
    used_weights = [weight for weight, count in zip(weights, gradient_counts.tolist(), strict=True) if count]

    # Concatenate the gradients, so that one all-reduce sums them all.
    gradients = (torch.zeros_like(weight) if weight.grad is None else weight.grad for weight in used_weights)
    flat_gradients = torch.cat([gradient.flatten() for gradient in gradients])
    task.workers.exchange_tensors(summed=[flat_gradients, losses])
    summed_gradients = flat_gradients.split([weight.numel() for weight in used_weights])
    for weight, gradient in zip(used_weights, summed_gradients, strict=True):
        weight.grad = gradient.view_as(weight)
