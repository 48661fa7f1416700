"""Copying a launch's logs into the report's folder, and clearing out those of the report before."""

import contextlib
import os
import re
from collections.abc import Callable, Iterable
from pathlib import Path
from typing import Any

from pytest_ortrocm.files import write_text

HEAD_BYTES = 2**20
TAIL_BYTES = 3 * 2**20
# A secret that a cut splits is no longer recognised, so this much beside each cut is dropped after cleaning.
MARGIN = 2**14

_OURS = re.compile(r"logs/\d{3,}-[\w-]*/[^/\0]+\.log")


def folder_name(number: int, item_name: str) -> str:
    """Where the logs of a run's ``number``-th launch go, relative to the report."""
    return f"logs/{number:03}-{re.sub(r'[^A-Za-z0-9_]+', '-', item_name)[:48].strip('-')}"


def copy_logs(source: Path, target: Path, clean: Callable[[str], str]) -> list[dict[str, Any]]:
    """Copy the plain ``*.log`` files directly in ``source`` as UTF-8, and describe each copy."""
    copies = []
    for path in sorted(source.glob("*.log"), key=_by_rank):
        try:
            if path.is_symlink() or not path.is_file():
                continue
            text, size = _read(path, clean)
        except OSError:
            continue  # a report without one log is better than no report
        write_text(target / path.name, text)
        copies.append({"name": path.name, "bytes": size, "truncated": size > HEAD_BYTES + TAIL_BYTES})
    return copies


def remove_logs(folder: Path, paths: Iterable[str]) -> None:
    """Remove copies that an earlier report lists, and their folders once they are empty."""
    for name in filter(_OURS.fullmatch, paths):
        path = folder / name
        with contextlib.suppress(OSError):
            if not path.parent.is_symlink():
                path.unlink()
                path.parent.rmdir()


def _by_rank(path: Path) -> str:
    return re.sub(r"\d+", lambda digits: digits[0].zfill(8), path.name)


def _read(path: Path, clean: Callable[[str], str]) -> tuple[str, int]:
    with path.open("rb") as file:
        size = os.fstat(file.fileno()).st_size
        if size <= HEAD_BYTES + TAIL_BYTES:
            return clean(file.read(size).decode(errors="replace")), size
        head = clean(file.read(HEAD_BYTES).decode(errors="replace"))[:-MARGIN]
        file.seek(size - TAIL_BYTES)
        tail = clean(file.read(TAIL_BYTES).decode(errors="replace"))[MARGIN:]
    return f"{head}\n[... the middle of this log of {size:,} bytes is left out ...]\n{tail}", size
