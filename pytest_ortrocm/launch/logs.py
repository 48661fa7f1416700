"""Reading ranks' logs, which can be of any size and hold any bytes."""

import os
from collections.abc import Iterator
from pathlib import Path

from pytest_ortrocm.words import printable

STREAMS = ("stdout", "stderr")
_CHUNK = 2**20


def size(path: Path) -> int:
    try:
        return os.path.getsize(path)
    except OSError:
        return 0


def read_range(path: Path, start: int, length: int) -> bytes:
    try:
        with path.open("rb") as file:
            file.seek(start)
            return file.read(length)
    except OSError:
        return b""


def tail(path: Path, limit: int, start: int = 0, end: int | None = None) -> str:
    """At most the last ``limit`` bytes between ``start`` and ``end``."""
    end = size(path) if end is None else end
    first = max(start, end - limit)
    data = read_range(path, first, end - first) if end > first else b""
    if first > start:
        # Start at a whole line, or else at a whole word: half a secret would not be recognised and hidden.
        data = data.partition(b"\n")[2] or data.partition(b" ")[2]
        data = b"[%d earlier bytes are in the log]\n%s" % (end - start - len(data), data)
    return printable(data.decode(errors="replace"))


class Follower:
    """Gives a growing log in pieces that end at line ends."""

    def __init__(self, path: Path) -> None:
        self.path = path
        self.offset = 0

    def pieces(self, *, final: bool = False) -> Iterator[tuple[int, bytes]]:
        """Each new piece with its offset, up to the size that the log has now. ``final`` includes a last half line."""
        end = size(self.path)
        while self.offset < end:
            data = read_range(self.path, self.offset, min(_CHUNK, end - self.offset))
            piece = data[: data.rfind(b"\n") + 1]
            if not piece and (final or len(data) == _CHUNK):
                piece = data
            if not piece:
                return
            self.offset += len(piece)
            yield self.offset - len(piece), piece
