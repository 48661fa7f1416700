"""Choosing between the formats of a run's numbers and of a baseline."""

from pathlib import Path

from pytest_ortrocm.errors import InputError
from pytest_ortrocm.files import read_text
from pytest_ortrocm.gates import csv_format, json_format, notation
from pytest_ortrocm.gates.series import Readings
from pytest_ortrocm.spec.fields import at


def read(path: Path) -> Readings:
    return parse(read_source(path), str(path))


def read_source(path: Path) -> str:
    if path.suffix.lower() in (".xls", ".xlsx", ".ods"):
        raise InputError(f"{path}: a workbook cannot be read; save it as CSV")
    return read_text(path, fallback="cp1252")


def parse(text: str, source: str) -> Readings:
    """The content decides the format. A file that is only a number holds the scalar ``value``."""
    content = text.strip()
    with at(source):
        if len(content) < 100 and notation.is_number(content):
            readings = Readings(source)
            readings.open("value").add(None, notation.read_value(content), "line 1")
            return readings
        is_json = content.startswith(("{", "[")) or (bool(content) and source.lower().endswith(".json"))
        return json_format.parse(text, source) if is_json else csv_format.parse(text, source)


def dump(readings: Readings, path: Path) -> str:
    return json_format.dump(readings) if path.suffix.lower() == ".json" else csv_format.dump(readings)
