"""Holding a run's numbers against a baseline, and saying where they differ."""

import math
from collections.abc import Iterable
from dataclasses import dataclass, field

from pytest_ortrocm.errors import InputError, suggest
from pytest_ortrocm.gates.rules import Rule, choose_rules
from pytest_ortrocm.gates.series import Readings, Series, Step
from pytest_ortrocm.model.curve import Curve
from pytest_ortrocm.model.result import Case
from pytest_ortrocm.spec.gate import Gate
from pytest_ortrocm.words import some

MAX_LISTED = 200


def _at_steps(steps: list[Step]) -> str:
    return "" if steps == [None] else f" at step{'s' * (len(steps) > 1)} {some(steps)}"


def _not_finite(series: Series) -> list[Step]:
    return [step for step in series.steps if not all(map(math.isfinite, series.points[step]))]


def flaw(readings: Readings, name: str) -> str:
    """Why these numbers could pass against no baseline, or "" if they are sound. Unreadable ones are bad input."""
    series = readings.get(name)
    if series is not None and series.fault:
        raise InputError(f"{readings.source}: {series.fault}")
    if series is None:
        return f"no {name} in {readings.source}{suggest(name, readings.names) or ': the run is empty'}"
    if not series.points:
        return f"no values of {name} in {readings.source}"
    if steps := _not_finite(series):
        return f"{name} is NaN or infinite{_at_steps(steps)} in {readings.source}"
    return ""


def _reference(baseline: Readings, name: str) -> Series:
    if problem := flaw(baseline, name):
        raise InputError(f"unusable baseline: {problem}")
    series = baseline.open(name)
    if steps := [step for step in series.steps if len(set(series.points[step])) > 1]:
        raise InputError(f"{baseline.source}: {name} has several values{_at_steps(steps)}; keep one")
    return series


def curve(name: str, actual: Series | None, baseline: Series | None, failed: Iterable[Step] = ()) -> list[Curve]:
    """What the report draws: one curve, or nothing for a scalar."""

    def points(series: Series | None) -> list[tuple[float, float | None]]:
        if series is None:
            return []
        pairs = ((step, value) for step in series.steps if step is not None for value in series.points[step])
        return [(step, value if math.isfinite(value) else None) for step, value in pairs]

    drawn = Curve(name, points(actual), points(baseline), sorted({step for step in failed if step is not None}))
    return [drawn] if drawn.actual or drawn.baseline else []


@dataclass
class Tally:
    compared: int = 0
    differences: list[str] = field(default_factory=list)  # a line for each value that fails
    failed_steps: set[int] = field(default_factory=set)
    problems: list[str] = field(default_factory=list)  # failures other than a value beyond its limit
    scalars: list[str] = field(default_factory=list)
    curves: list[Curve] = field(default_factory=list)

    def add(self, name: str, rule: Rule, actual: Readings, reference: Series) -> None:
        if problem := flaw(actual, name):
            self.problems.append(problem)
        series = actual.get(name) or Series(name)
        failed = _not_finite(series)
        if series.points and series.is_scalar != reference.is_scalar:
            run, base = ("a scalar", "a curve") if series.is_scalar else ("a curve", "a scalar")
            self.problems.append(f"{name} is {run} in the run, but {base} in the baseline")
        elif series.points:
            failed += self._match_steps(series, reference) + self._match_values(rule, series, reference)
        self.curves += curve(name, series, reference, failed)

    def _match_steps(self, series: Series, reference: Series) -> list[Step]:
        if missing := [step for step in reference.steps if step not in series.points]:
            self.problems.append(f"{series.name} is missing{_at_steps(missing)}")
        if extra := [step for step in series.steps if step not in reference.points]:
            self.problems.append(f"{series.name} has no baseline{_at_steps(extra)}")
        return missing + extra

    def _match_values(self, rule: Rule, series: Series, reference: Series) -> list[Step]:
        failed = []
        for step in reference.steps[-(rule.last or 0) :]:
            expected = reference.points[step][0]
            for value in series.points.get(step, []):
                self.compared += 1
                allowed = rule.allows(value, expected)
                if step is None or not allowed:
                    gap = f"{value / expected:.1%}" if step is None and expected > 0 else f"{value - expected:+.4g}"
                    line = f"{series.name}{_at_steps([step])} is {value:.10g}, baseline {expected:.10g} ({gap})"
                    if step is None and allowed:
                        self.scalars.append(line)
                    elif not allowed:
                        self.differences.append(line)
                        failed.append(step)
        self.failed_steps.update(step for step in failed if step is not None)
        return failed

    def message(self) -> str:
        if not self.problems and not self.differences:
            return "; ".join([f"{self.compared} of {self.compared} values pass", *self.scalars[:3]])
        parts = self.problems[:3]
        if self.differences:
            where = _at_steps([*sorted(self.failed_steps)]) if self.failed_steps else f": {self.differences[0]}"
            parts.append(f"{len(self.differences)} of {self.compared} values fail{where}")
        return "; ".join(parts)


def compare(gate: Gate, actual: Readings, baseline: Readings) -> Case:
    """The gate's verdict. Raises ``InputError`` for an unusable baseline, and for numbers that cannot be read."""
    rules = choose_rules(gate, baseline)
    tally = Tally()
    for name, rule in rules.items():
        tally.add(name, rule, actual, _reference(baseline, name))
    listed = [*tally.problems[3:], *tally.differences]
    lines = [tally.message(), *(f"  {line}" for line in listed[:MAX_LISTED])]
    if len(listed) > MAX_LISTED:
        lines.append(f"  and {len(listed) - MAX_LISTED} more")
    for rule in dict.fromkeys(rules.values()):
        lines.append(f"rule for {some(name for name in rules if rules[name] == rule)}: {rule}")
    if not (gate.metric or gate.columns) and (others := [name for name in baseline.names if name not in rules]):
        lines.append(f"not checked: {some(others)}")
    lines += [f"actual: {actual.source}", f"baseline: {baseline.source}"]
    return Case(
        gate.name, "failed" if listed or tally.problems else "passed", lines[0], "\n".join(lines), curves=tally.curves
    )
