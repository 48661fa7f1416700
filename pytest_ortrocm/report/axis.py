"""A chart's axis: from values to percentages, and round values to label."""

import math
from collections.abc import Iterable, Sequence
from dataclasses import dataclass

SMALLEST_RANGE = 1e-300


@dataclass
class Axis:
    low: float
    high: float

    @classmethod
    def around(cls, values: Iterable[float], margin: float = 0.0) -> "Axis":
        known = list(values) or [0.0]
        low = min(known)
        high = max(known)
        is_flat = high - low <= abs(high) * 1e-9 + SMALLEST_RANGE
        room = abs(high) / 10 + 0.1 if is_flat else (high - low) * margin
        return cls(low - room, high + room)

    def percent(self, value: float) -> float:
        return round((value - self.low) / (self.high - self.low) * 100, 3)

    def ticks(self, units: Sequence[float] = ()) -> list[float]:
        """At most seven round values, spaced by one of ``units`` if any is wide enough."""
        least = (self.high - self.low) / 6
        power = 10.0 ** math.floor(math.log10(least))
        step = next(unit for unit in (*units, power, 2 * power, 5 * power, 10 * power) if unit >= least)
        return [n * step for n in range(math.ceil(self.low / step), math.floor(self.high / step) + 1)]
