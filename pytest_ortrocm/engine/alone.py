"""Running one suite outside pytest."""

import queue
import signal
from collections.abc import Callable
from contextlib import suppress

from pytest_ortrocm.engine.engine import Engine
from pytest_ortrocm.engine.job import Job
from pytest_ortrocm.engine.settings import Settings, outer_launcher
from pytest_ortrocm.engine.software import check_software
from pytest_ortrocm.schedule.supply import Skip
from pytest_ortrocm.spec.suite import Suite

_TICK = 0.5


def run_alone(suite: Suite, settings: Settings, say: Callable[[str], None]) -> Job:
    """Run one suite under a lease, and return when its processes are gone. Raises ``Skip``."""
    if launcher := outer_launcher(settings.environ):
        raise Skip(f"this is already a rank of {launcher}, so it cannot launch", None)
    placement = settings.supply.place(suite)
    check_software(suite, settings.environ)
    finished: queue.SimpleQueue[Job] = queue.SimpleQueue()
    job = Job(suite, placement, suite.name, settings.folder, settings.folder / "output", finished.put)
    engine, said = Engine(settings, say, lambda _: None), ""
    before = signal.signal(signal.SIGTERM, signal.default_int_handler)
    try:
        engine.submit([job])
        while True:
            with suppress(queue.Empty):
                return finished.get(timeout=_TICK)
            if engine.blocked and engine.blocked != said:
                say(said := engine.blocked)
    finally:
        engine.close()
        signal.signal(signal.SIGTERM, before)
