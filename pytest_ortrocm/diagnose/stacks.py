"""Turning faulthandler's dumps into stacks that can be read and compared."""

import linecache
import os
import re
from pathlib import Path

_THREAD = re.compile(r"^(?:Current thread|Thread|Stack)\b.*most recent call first\):$", re.M)
_FRAME = re.compile(r'^  File "(.*)", line (\d+|\?\?\?) in (.*)$', re.M)
_ESCAPE = re.compile(r"\\(?:x([0-9a-f]{2})|u([0-9a-f]{4})|U([0-9a-f]{8}))")
_OURS = f"{Path(__file__).parents[1]}/"
_MACHINERY = re.compile(r"/(_pytest|pluggy|pytest)/|<frozen (runpy|importlib)|/runpy\.py$")
_STANDARD_LIBRARY = os.path.dirname(os.__file__)


def readable_stack(dump: str) -> str:
    """The main thread's stack, and those of other threads that are in the user's code.

    Thread ids are dropped, so ranks that are in the same place give the same text.
    """
    threads = [[_frame(*found) for found in _FRAME.findall(part)] for part in _THREAD.split(dump)[1:]]
    if not threads:
        return ""
    *others, main = threads  # the oldest thread comes last
    busy = {_show(frames) for frames in others if not all(_is_library(file) for file, _, _ in frames)}
    return "\n".join([_show(main), *(f"  another thread:\n{stack}" for stack in sorted(busy))])


def _frame(file: str, line: str, function: str) -> tuple[str, int, str]:
    file = _ESCAPE.sub(lambda found: chr(int(found[1] or found[2] or found[3], 16)), file)
    return file, int(line) if line.isdigit() else 0, function


def _is_library(file: str) -> bool:
    return file.startswith((_STANDARD_LIBRARY, "<")) or "-packages/" in file


def _show(frames: list[tuple[str, int, str]]) -> str:
    kept = [frame for frame in frames if not (frame[0].startswith(_OURS) or _MACHINERY.search(frame[0]))]
    lines = []
    for file, line, function in reversed(kept or frames[:3]):
        lines.append(f'  File "{file}", line {line}, in {function}')
        if source := linecache.getline(file, line).strip():
            lines.append(f"    {source[:200]}")
    return "\n".join(lines) or "  (no Python frame)"
