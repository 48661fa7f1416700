"""JSON in which a number is a scalar, and a list of objects that have a ``step`` holds curves."""

import json
from collections.abc import Iterator
from typing import Any

from pytest_ortrocm.errors import InputError
from pytest_ortrocm.gates import notation
from pytest_ortrocm.gates.series import STEP_NAMES, Readings, Series, Step, fold
from pytest_ortrocm.spec.fields import at


def _unique(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
    table: dict[str, Any] = {}
    for key, value in pairs:
        if key in table:
            raise InputError(f"the key {key!r:.80} appears twice in one object")
        table[key] = value
    return table


def _leaves(value: object, name: str = "") -> Iterator[tuple[str, object]]:
    """Whatever is not an object, under the dotted path of its key."""
    if isinstance(value, dict):
        for key, item in value.items():
            yield from _leaves(item, f"{name}.{key}" if name else key)
    else:
        yield name, value


def _holds_a_number(value: object) -> bool:
    if isinstance(value, list | dict):
        return any(map(_holds_a_number, value.values() if isinstance(value, dict) else value))
    return isinstance(value, float)


def _step_key(row: object) -> str | None:
    keys = {fold(key): key for key in row} if isinstance(row, dict) else {}
    return next((keys[name] for name in STEP_NAMES if name in keys), None)


def _add(series: Series, step: Step, value: object, place: str) -> None:
    try:
        series.add(step, value if isinstance(value, float) else notation.read_value(_spelling(value)), place)
    except InputError as error:
        series.spoil(f"{place}: {error}")
        series.has_words |= step is None or (value is not None and notation.is_words(_spelling(value)))


def _spelling(value: object) -> str:
    return value if isinstance(value, str) else json.dumps(value)


def _add_curves(readings: Readings, rows: list[Any], list_name: str) -> None:
    for index, row in enumerate(rows):
        place = f"{list_name}[{index}]"
        with at(place):
            key = _step_key(row)
            if key is None:
                raise InputError("expected an object with the key 'step'")
            step = notation.read_step(_spelling(row.pop(key)))
        for name, value in _leaves(row):
            _add(readings.open(name), step, value, f"{place}.{name}")


def parse(text: str, source: str) -> Readings:
    readings = Readings(source, is_json=True)
    try:
        leaves = list(_leaves(json.loads(text, object_pairs_hook=_unique, parse_int=float)))
        for name, value in leaves:
            if isinstance(value, list) and any(map(_step_key, value)):
                _add_curves(readings, value, name)
            elif fold(name) == "steps" and isinstance(value, list):
                if value:
                    raise InputError(f"{name}[0]: expected an object with the key 'step'")
                readings.open(name)  # an empty curve, so that the scalars beside it do not pass for a whole run
            elif name and not isinstance(value, list):
                _add(readings.open(name), None, value, f"key {name!r}")
            elif name and _holds_a_number(value):
                advice = "write each point as an object with a 'step', or name the keys to check"
                readings.open(name).spoil(f"key {name!r}: a list without steps is no curve; {advice}")
    except json.JSONDecodeError as error:
        raise InputError(f"line {error.lineno}, column {error.colno}: not JSON: {error.msg}") from None
    except RecursionError:
        raise InputError("nested too deeply") from None
    return readings


def dump(readings: Readings) -> str:
    rows: dict[int, dict[str, float]] = {}
    document: dict[str, object] = {}
    for series in readings.series.values():
        for step, (value, *_) in series.points.items():
            if step is None:
                document[series.name] = value
            else:
                rows.setdefault(step, {"step": step})[series.name] = value
    curves = {"steps": [rows[step] for step in sorted(rows)]} if rows else {}
    return json.dumps(curves | document, indent=4) + "\n"
