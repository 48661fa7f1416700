"""A suite's gates, judged after it ran: one case for each."""

import math
import os
from collections.abc import Collection, Sequence
from functools import cache
from pathlib import Path

from pytest_ortrocm.errors import InputError
from pytest_ortrocm.gates import baselines, formats, notation
from pytest_ortrocm.gates.comparison import compare, curve, flaw
from pytest_ortrocm.gates.metrics import read_metrics
from pytest_ortrocm.gates.rules import choose_rules
from pytest_ortrocm.gates.series import Readings
from pytest_ortrocm.model.result import Case, Outcome
from pytest_ortrocm.spec.fields import at
from pytest_ortrocm.spec.gate import Gate
from pytest_ortrocm.words import some

NO_BASELINE = "no baseline at"
CLOCK_TICK = 0.02  # file times come from a coarser clock than time.time()


def judge(
    gates: Sequence[Gate],
    output_dir: Path,
    *,
    started: float,
    otherwise_passed: bool,
    update: bool,
    strict: bool,
    protect_existing: Collection[str] = (),
) -> list[Case]:
    """Judge every gate, or with ``update`` record its baseline. Bad files fail the gates that use them.

    ``started`` is when the suite began, in seconds since the epoch. The gates named in ``protect_existing`` belong
    to an emulated run, and may only write a baseline that does not exist yet.
    """
    metrics = cache(lambda: read_metrics(output_dir))
    cases: dict[str, Case] = {}
    to_record: dict[Path, list[baselines.Run]] = {}
    for gate in gates:
        try:
            actual = metrics() if gate.actual is None else _read_actual(Path(gate.actual), output_dir, started)
            if gate.expected is not None:
                cases[gate.name] = compare(gate, actual, _constant(gate, gate.expected, actual))
            elif update:
                cases[gate.name] = _alone(gate, actual, "passed", f"recorded {gate.baseline}")
                to_record.setdefault(Path(os.path.realpath(gate.baseline)), []).append((gate, actual))
            elif os.path.exists(gate.baseline):
                cases[gate.name] = compare(gate, actual, formats.read(Path(gate.baseline)))
            else:
                advice = f"{NO_BASELINE} {gate.baseline}; record one with --rocm-update-baselines"
                cases[gate.name] = _alone(gate, actual, "failed" if strict else "skipped", advice)
        except InputError as error:
            cases[gate.name] = Case(gate.name, "failed", str(error), str(error))
    if to_record:
        _record(to_record, cases, otherwise_passed, protect_existing)
    return [cases[gate.name] for gate in gates]


def _read_actual(path: Path, output_dir: Path, started: float) -> Readings:
    try:
        modified = path.stat().st_mtime
    except OSError as error:
        raise InputError(f"{path}: the suite did not write this file: {error.strerror}") from None
    if not path.is_file():
        raise InputError(f"{path}: not a file")
    earliest = math.floor(started) if modified.is_integer() else started - CLOCK_TICK
    if modified < earliest and not path.resolve().is_relative_to(output_dir.resolve()):
        raise InputError(f"{path}: stale: written {started - modified:.1f} s before the suite began")
    return formats.read(path)


def _constant(gate: Gate, expected: str, actual: Readings) -> Readings:
    """A baseline that is the same number at each of the run's steps."""
    with at("key 'expected'"):
        value = notation.read_value(expected)
    names = list(choose_rules(gate, actual))
    if len(names) > 1:
        raise InputError(f"{actual.source}: holds {some(names)}; say with 'key' which one is expected to be {expected}")
    baseline = Readings(f"expected = {expected}")
    series = actual.get(names[0])
    baseline.open(names[0]).points = {step: [value] for step in (series.points if series else None) or [None]}
    return baseline


def _alone(gate: Gate, actual: Readings, outcome: Outcome, message: str) -> Case:
    """The case of a gate that has nothing to compare with. Numbers that could never pass still fail it."""
    case = Case(gate.name, outcome, message, message)
    names = choose_rules(gate, actual)
    case.curves = [drawn for name in names for drawn in curve(name, actual.get(name), None)]
    if flaws := [problem for name in names if (problem := flaw(actual, name))]:
        case.outcome, case.message, case.detail = "failed", flaws[0], "\n".join(flaws)
    return case


def _record(
    files: dict[Path, list[baselines.Run]], cases: dict[str, Case], suite_passed: bool, protected: Collection[str]
) -> None:
    """Write the files only if the suite and all its gates are sound, so that baselines come from one good run."""

    def overrule(runs: list[baselines.Run], outcome: Outcome, message: str) -> None:
        for case in (cases[gate.name] for gate, _ in runs):
            if case.outcome == "passed":
                case.outcome, case.message, case.detail = outcome, message, message

    def failed_gates() -> list[str]:
        return [name for name, case in cases.items() if case.outcome == "failed"]

    if suite_passed and not failed_gates():
        for path, runs in files.items():
            try:
                if os.path.exists(path) and any(gate.name in protected for gate, _ in runs):
                    raise InputError(
                        f"{path} was not overwritten: this run is emulated, and the file may be a real GPU's "
                        "baseline. Put {sku} in its path, or delete the file"
                    )
                baselines.draft(path, runs)
            except InputError as error:
                overrule(runs, "failed", str(error))
    culprit = "the suite" if not suite_passed else some(f"gate {name!r}" for name in failed_gates())
    for path, runs in files.items():
        if culprit:
            overrule(runs, "skipped", f"{path} was not written, because {culprit} did not pass")
            continue
        try:
            baselines.write(path, runs)
        except InputError as error:
            overrule(runs, "failed", str(error))
