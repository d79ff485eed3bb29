"""Overrides the minimum number of steps per epoch, which sets the batch size on a small graph."""

import dataclasses

from kgfast.prediction.models import dan, translation

# The owner, attribute name and default value of each schedule with such a minimum.
_SCHEDULES = (
    (dan.DANRecipe, "schedule", dan.DANRecipe.schedule),
    (translation, "_ANNEALED_SCHEDULE", translation._ANNEALED_SCHEDULE),
)


def set_min_steps_per_epoch(monkeypatch, step_count):
    """Sets the minimum for every model. `step_count=None` restores the defaults."""
    for owner, name, default in _SCHEDULES:
        schedule = default if step_count is None else dataclasses.replace(default, min_steps_per_epoch=step_count)
        monkeypatch.setattr(owner, name, schedule)
