"""Reading a gate's ``actual`` file, without what an earlier suite or run left in it."""

import math
import os
import time
from collections.abc import Iterable
from contextlib import suppress
from dataclasses import dataclass, field
from pathlib import Path

from pytest_ortrocm.errors import InputError
from pytest_ortrocm.gates import formats
from pytest_ortrocm.gates.series import Readings
from pytest_ortrocm.spec.gate import Gate
from pytest_ortrocm.words import some

CLOCK_TICK = 0.02  # file times come from a coarser clock than time.time()
COARSEST_TICK = 2.0  # of file systems that keep only whole seconds


@dataclass(frozen=True)
class FileState:
    """What writing a file changes. Reading it, or changing its permissions, changes none of this."""

    inode: int
    modified: float
    text: str | None  # None if it cannot be read


@dataclass(frozen=True)
class Snapshot:
    """The gates' files just before a suite's first launch."""

    taken: float  # seconds since the epoch
    files: dict[str, FileState | None] = field(default_factory=dict)  # by real path; None if there was no file


def snapshot(gates: Iterable[Gate]) -> Snapshot:
    """Note the state of the gates' files. The caller holds the locks of ``shared_files`` until they are judged."""
    files = {path: _state(path) for path in _real_paths(gates)}
    for state in files.values():
        if state is not None:
            _wait_for_next_tick(state.modified)
    return Snapshot(time.time(), files)


def shared_files(gates: Iterable[Gate], output_dir: Path) -> list[str]:
    """The gates' files that another suite could write too: those outside this suite's output folder."""
    return [path for path in _real_paths(gates) if not _is_inside(path, output_dir)]


def read_actual(path: Path, output_dir: Path, before: Snapshot) -> Readings:
    """The numbers that were written to ``path`` since the snapshot."""
    try:
        modified = path.stat().st_mtime
    except OSError as error:
        raise InputError(f"{path}: the suite did not write this file: {error.strerror}") from None
    if not path.is_file():
        raise InputError(f"{path}: not a file")
    real_path = os.path.realpath(path)
    earlier = before.files.get(real_path)
    if real_path in before.files:
        is_stale = _state(real_path) == earlier
    else:
        # The suite made ``path`` a link, to a file of which only the time is known.
        began = math.floor(before.taken) if modified.is_integer() else before.taken - CLOCK_TICK
        is_stale = modified < began and not _is_inside(real_path, output_dir)
    if is_stale:
        age = max(0, before.taken - modified)
        raise InputError(f"{path}: stale: written {age:.1f} s before the suite began, and not since")
    text = formats.read_source(path)
    readings = formats.parse(text, str(path))
    if earlier and earlier.text and _was_appended_to(earlier.text, text):
        _remove_earlier_values(readings, formats.parse(earlier.text, str(path)))
    return readings


def _real_paths(gates: Iterable[Gate]) -> list[str]:
    return sorted({os.path.realpath(gate.actual) for gate in gates if gate.actual})


def _is_inside(real_path: str, folder: Path) -> bool:
    return Path(real_path).is_relative_to(os.path.realpath(folder))


def _state(path: str) -> FileState | None:
    try:
        status = os.stat(path)
    except OSError:
        return None
    text = None
    if os.path.isfile(path):
        with suppress(InputError):
            text = formats.read_source(Path(path))
    return FileState(status.st_ino, status.st_mtime, text)


def _wait_for_next_tick(modified: float) -> None:
    """Writing the same text again within one tick of the file system's clock would leave no trace."""
    tick = COARSEST_TICK if modified.is_integer() else CLOCK_TICK
    age = time.time() - modified
    if 0 <= age < tick:
        time.sleep(tick - age)


def _was_appended_to(earlier: str, text: str) -> bool:
    return earlier.endswith("\n") and text.startswith(earlier) and bool(text[len(earlier) :].strip())


def _remove_earlier_values(readings: Readings, earlier: Readings) -> None:
    for old in earlier.series.values():
        series = readings.get(old.name)
        if series is None:
            continue
        for step, values in series.points.items():
            del values[: len(old.points.get(step, []))]
        only_earlier = [step for step in series.steps if not series.points[step]]
        if only_earlier:
            where = "" if series.is_scalar else f" (steps {some(only_earlier)})"
            series.spoil(
                f"stale: it starts with all that it held before the suite began, and only that part has "
                f"{series.name}{where}. Delete the file, or write it in {{output_dir}}"
            )
        for step in only_earlier:
            del series.points[step]
