"""The clock of all time-outs. It stands still while pytest is stopped (Ctrl-Z), and while a debugger is open."""

import threading
import time
from collections.abc import Iterator
from contextlib import contextmanager

TICK = 0.2
_LONGEST_GAP = 0.75  # between two readings; a longer one means that this process was not running


class Clock:
    """Any thread may use it. It notices a stop only while something reads it every ``TICK``: see ``ticking``."""

    def __init__(self) -> None:
        self._lock = threading.Lock()
        self._seconds = 1.0
        self._last_reading = time.monotonic()
        self._tickers = 0
        self._pauses = 0

    def now(self) -> float:
        with self._lock:
            reading = time.monotonic()
            gap = reading - self._last_reading
            self._last_reading = reading
            if self._tickers and gap > _LONGEST_GAP:
                gap = TICK
            if not self._pauses:
                self._seconds += gap
            return self._seconds

    @property
    def is_paused(self) -> bool:
        return self._pauses > 0

    @contextmanager
    def paused(self) -> Iterator[None]:
        self._add_pauses(1)
        try:
            yield
        finally:
            self._add_pauses(-1)

    def _add_pauses(self, number: int) -> None:
        self.now()
        with self._lock:
            self._pauses += number

    @contextmanager
    def ticking(self) -> Iterator[None]:
        """The caller promises to read the clock every ``TICK`` seconds."""
        self.now()
        self._tickers += 1
        try:
            yield
        finally:
            self._tickers -= 1


CLOCK = Clock()
