"""Numbers from ``record_metric``: each rank appends them to a file of its own, which the gates read afterwards."""

import json
import os
from pathlib import Path
from typing import Any

from pytest_ortrocm.errors import InputError
from pytest_ortrocm.files import read_text
from pytest_ortrocm.gates.series import STEP_NAMES, Readings, Series, fold
from pytest_ortrocm.words import some

FOLDER = "metrics"


def _number(value: Any, what: str) -> float:
    try:
        plain = value.item() if hasattr(value, "item") else value
        if not isinstance(plain, str | bytes | bool):
            return float(plain)
    except (TypeError, ValueError, RuntimeError):
        pass
    raise TypeError(f"record_metric: {what} must be one number, not {value!r:.80}")


def record(name: str, value: float, step: int | None = None) -> None:
    if not isinstance(name, str) or fold(name) in ("", *STEP_NAMES):
        raise ValueError(f"record_metric: {name!r:.80} cannot be a metric's name")
    value = _number(value, f"the value of {name!r}")
    if step is not None:
        whole = _number(step, f"the step of {name!r}")
        if not whole.is_integer():
            raise ValueError(f"record_metric: the step of {name!r} must be a whole number, not {step!r}")
        step = int(whole)
    output_dir = os.environ.get("ORTROCM_OUTPUT_DIR")
    if output_dir:
        folder = Path(output_dir, FOLDER)
        folder.mkdir(parents=True, exist_ok=True)
        # One unbuffered append: it survives a crash, and does not mix with those of the rank's subprocesses.
        with (folder / f"rank-{os.environ.get('RANK', '0')}.jsonl").open("ab", buffering=0) as file:
            file.write(json.dumps([name, step, value]).encode() + b"\n")


def read_metrics(output_dir: Path) -> Readings:
    """What all ranks recorded. Ranks that record a metric must cover the same steps, or one could stop unseen."""
    readings = Readings("the recorded metrics")
    for path in sorted((output_dir / FOLDER).glob("rank-*.jsonl")):
        for number, line in enumerate(read_text(path).splitlines(), 1):
            try:
                _add_record(readings, int(path.stem.removeprefix("rank-")), line)
            except (ValueError, TypeError, AttributeError):
                raise InputError(f"{path}: line {number}: the record is damaged") from None
    for series in readings.series.values():
        for rank, own in sorted(series.by_rank.items()):
            missing = [step for step in series.steps if step not in own.points]
            if missing:
                series.spoil(f"rank {rank} lacks steps of {series.name} that another rank has: {some(missing)}")
    return readings


def _add_record(readings: Readings, rank: int, line: str) -> None:
    name, step, value = json.loads(line)
    if step is not None:
        step = int(step)
    series = readings.open(name)
    own = series.by_rank.setdefault(rank, Series(series.name))
    series.add(step, float(value), f"rank {rank}")
    own.add(step, float(value), f"rank {rank}")
