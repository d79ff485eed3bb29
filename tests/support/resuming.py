"""Helpers to interrupt a job after a checkpoint, and to compare saved runs."""

import json

import pytest

from kgfast.train.checkpoints import RunDirectory


def interrupt_job(job, output_directory, after=2, **options):
    """Runs `job` until it has written a checkpoint with `after` complete epochs, and then interrupts it."""
    save_checkpoint = RunDirectory.save_checkpoint

    def save_checkpoint_and_interrupt(run_directory, snapshot):
        save_checkpoint(run_directory, snapshot)
        if len(snapshot.history) == after:
            raise KeyboardInterrupt

    with pytest.MonkeyPatch.context() as patch, pytest.raises(KeyboardInterrupt):
        patch.setattr(RunDirectory, "save_checkpoint", save_checkpoint_and_interrupt)
        job(out=output_directory, **options)


def read_checksums(run_directory):
    """Returns the SHA-256 checksums that the saved run records for its files."""
    return json.loads((run_directory / "model.json").read_bytes())["sha256"]
