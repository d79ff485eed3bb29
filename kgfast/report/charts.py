"""Lays out the training history as line charts, which the template draws as SVG."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property
from itertools import groupby
from typing import Any

_MAX_TICK_INTERVALS = 5


@dataclass(frozen=True)
class Chart:
    metric: str  # a key of the history's records
    stage: int | None
    points: dict[int, float]  # the metric by epoch
    first_epoch: int  # of the stage
    last_epoch: int

    # The size of the image, and the edges of the plot area within it, in SVG units.
    width = 400
    height = 220
    left = 52
    right = 386
    top = 20
    bottom = 182

    @cached_property
    def y_ticks(self) -> list[float]:
        low = min(self.points.values())
        high = max(self.points.values())
        return _choose_ticks(low, high, min_step=max(abs(high) / 1000, 0.001))

    @property
    def x_ticks(self) -> list[int]:
        ticks = _choose_ticks(self.first_epoch, self.last_epoch, min_step=1)
        return [round(tick) for tick in ticks if self.first_epoch <= tick <= self.last_epoch]

    def scale_x(self, epoch: float) -> float:
        epoch_range = self.last_epoch - self.first_epoch
        fraction = (epoch - self.first_epoch) / epoch_range if epoch_range > 0 else 0.5
        return round(self.left + (self.right - self.left) * fraction, 1)

    def scale_y(self, value: float) -> float:
        fraction = (value - self.y_ticks[0]) / (self.y_ticks[-1] - self.y_ticks[0])
        return round(self.bottom - (self.bottom - self.top) * fraction, 1)


def make_training_charts(history: Sequence[Mapping[str, Any]]) -> list[Chart]:
    """Returns a chart for each metric in each training stage, because the stages' losses are not comparable."""
    keys = dict.fromkeys(key for record in history for key in record)
    metrics = [key for key in keys if key in ("loss", "masked_accuracy") or key.startswith("valid_")]
    charts = []
    for stage, group in groupby(history, lambda record: record.get("stage")):
        records = list(group)
        for metric in metrics:
            points = {record["epoch"]: record[metric] for record in records if metric in record}
            if points:
                charts.append(Chart(metric, stage, points, records[0]["epoch"], records[-1]["epoch"]))
    return charts


def _choose_ticks(low: float, high: float, min_step: float) -> list[float]:
    """Returns two or more ticks that cover `[low, high]`, at a step of 1, 2 or 5 times a power of ten."""
    target_step = max((high - low) / _MAX_TICK_INTERVALS, min_step)
    power_of_ten = 10.0 ** math.floor(math.log10(target_step))
    step = next(power_of_ten * factor for factor in (1, 2, 5, 10) if power_of_ten * factor >= target_step)
    first_index = math.floor(low / step)
    last_index = max(math.ceil(high / step), first_index + 1)
    return [index * step for index in range(first_index, last_index + 1)]
