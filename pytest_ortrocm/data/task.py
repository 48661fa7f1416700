"""What the stages of one fetch share: progress lines, cancellation and the size limit."""

import threading
import time
from collections.abc import Callable
from dataclasses import dataclass, field

from pytest_ortrocm.errors import InputError

PROGRESS_SECONDS = 5.0


@dataclass
class Task:
    """One fetch of one archive. Only ``cancelled`` may be touched by another thread."""

    progress: Callable[[str], None]
    cancelled: threading.Event
    max_gib: float
    last_said: float = field(default_factory=time.monotonic)

    def say(self, line: str) -> None:
        self.last_said = time.monotonic()
        self.progress(line)

    def tick(self, line: str) -> None:
        """Call this often: it stops a cancelled fetch, and now and then shows the line."""
        if self.cancelled.is_set():
            raise InputError("cancelled")
        if time.monotonic() - self.last_said >= PROGRESS_SECONDS:
            self.say(line)

    def pause(self, seconds: float) -> None:
        if self.cancelled.wait(seconds):
            raise InputError("cancelled")

    def check_size(self, size: int) -> None:
        if size > self.max_gib * 2**30:
            raise InputError(f"larger than the limit of {self.max_gib:g} GiB; the key max_unpacked_gib raises it")
