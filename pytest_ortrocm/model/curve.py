"""What a gate compared, as lines for the report to draw."""

from dataclasses import dataclass


@dataclass
class Curve:
    """One column of a gate, as (step, value) points. A value that is not finite is None."""

    name: str
    actual: list[tuple[float, float | None]]
    baseline: list[tuple[float, float | None]]
    failed_steps: list[float]
    rank: int | None = None  # whose values these are, where several ranks recorded the column
