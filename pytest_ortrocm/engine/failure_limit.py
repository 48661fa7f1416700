"""``--maxfail``, as the engine's threads must see it."""

import threading


class FailureLimit:
    """Counts failures when they happen, which is before pytest has reported them.

    So nothing new starts between a run's last failure and pytest's decision to stop. If a failure turns out not to
    count, as after a rerun, pytest's thread takes it back with a negative number.
    """

    def __init__(self, most: int) -> None:
        self._most = most
        self._failures = 0
        self._lock = threading.Lock()

    def add(self, failures: int) -> None:
        with self._lock:
            self._failures += failures

    @property
    def reached(self) -> bool:
        return 0 < self._most <= self._failures
