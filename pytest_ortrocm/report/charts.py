"""The geometry of the page's timeline and curves. The template draws it."""

import math
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field
from itertools import groupby
from typing import Any

MAX_POINTS = 800  # of one line; a chart is not wider than that
LARGEST = 1e300  # a diverged loss must not overflow the arithmetic

Point = tuple[float, float]


@dataclass
class Bar:
    """One launch on the timeline."""

    label: str
    anchor: str
    failed: bool
    launch: dict[str, Any]


@dataclass
class Row:
    """A GPU, a cluster node or the CPU. Launches that overlap get a lane each."""

    name: str
    note: str = ""
    lanes: list[list[Bar]] = field(default_factory=list)

    def add(self, bar: Bar) -> None:
        for lane in self.lanes:
            if lane[-1].launch["end"] <= bar.launch["start"]:
                lane.append(bar)
                return
        self.lanes.append([bar])


@dataclass
class Axis:
    low: float
    high: float

    @classmethod
    def around(cls, values: Iterable[float], margin: float = 0.0) -> "Axis":
        known = list(values) or [0.0]
        low, high = min(known), max(known)
        room = (high - low) * margin if high - low > abs(high) * 1e-9 + 1 / LARGEST else abs(high) / 10 + 0.1
        return cls(low - room, high + room)

    def percent(self, value: float) -> float:
        return round((value - self.low) / (self.high - self.low) * 100, 3)

    def ticks(self, units: Sequence[float] = ()) -> list[float]:
        """At most seven round values, spaced by one of ``units`` if any is wide enough."""
        least = (self.high - self.low) / 6
        power = 10.0 ** math.floor(math.log10(least))
        step = next(unit for unit in (*units, power, 2 * power, 5 * power, 10 * power) if unit >= least)
        return [n * step for n in range(math.ceil(self.low / step), math.floor(self.high / step) + 1)]


@dataclass
class Timeline:
    origin: float
    axis: Axis  # seconds from the origin
    ticks: list[float]
    rows: list[Row]


@dataclass
class Plot:
    """A curve and its baseline, in percent of the plotting area from its top left."""

    x: Axis
    y: Axis
    actual: list[list[Point]]  # unbroken stretches
    baseline: list[list[Point]]
    failed: list[tuple[float, float | None]]  # no height where the run has no value


def timeline(gpus: list[dict[str, Any]], bars: list[Bar]) -> Timeline:
    rows = {f"GPU {gpu['index']}": Row(f"GPU {gpu['index']}", gpu["sku"] or gpu["arch"]) for gpu in gpus}
    for bar in sorted(bars, key=lambda bar: bar.launch["start"]):
        for name in bar.launch["nodes"] or [f"GPU {index}" for index in bar.launch["devices"]] or ["CPU"]:
            rows.setdefault(name, Row(name)).add(bar)
    origin = min(bar.launch["start"] for bar in bars)
    axis = Axis(0, max(0.1, *(bar.launch["end"] - origin for bar in bars)))
    clock = (15, 30, 60, 120, 300, 600, 900, 1800, 3600, 7200, 14400) if axis.high > 60 else ()
    return Timeline(origin, axis, axis.ticks(clock), list(rows.values()))


def plot(curve: dict[str, Any]) -> Plot:
    actual, baseline = _stretches(curve["actual"]), _stretches(curve["baseline"])
    x = Axis.around([step for step, _ in curve["actual"] + curve["baseline"]] + curve["failed_steps"])
    y = Axis.around((value for stretch in actual + baseline for _, value in stretch), margin=0.08)

    def place(stretches: list[list[Point]]) -> list[list[Point]]:
        return [[(x.percent(step), round(100 - y.percent(v), 3)) for step, v in _thin(part)] for part in stretches]

    heights = {step: round(100 - y.percent(value), 3) for stretch in actual for step, value in stretch}
    failed = curve["failed_steps"][:: len(curve["failed_steps"]) // MAX_POINTS + 1]
    return Plot(x, y, place(actual), place(baseline), [(x.percent(step), heights.get(step)) for step in failed])


def _stretches(points: list[tuple[float, float | None]]) -> list[list[Point]]:
    return [
        [(step, max(-LARGEST, min(LARGEST, value))) for step, value in stretch if value is not None]
        for missing, stretch in groupby(points, key=lambda point: point[1] is None)
        if not missing
    ]


def _thin(points: list[Point]) -> list[Point]:
    """Fewer points with the same outline: a spike must not be averaged away."""
    if len(points) <= MAX_POINTS:
        return points
    size = math.ceil(2 * len(points) / MAX_POINTS)
    buckets = (sorted(points[i : i + size], key=lambda point: point[1]) for i in range(0, len(points), size))
    return sorted({points[0], points[-1], *(point for bucket in buckets for point in (bucket[0], bucket[-1]))})
