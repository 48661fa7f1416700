"""Running one suite outside pytest."""

import signal
import tempfile
from collections.abc import Callable
from pathlib import Path

from pytest_ortrocm.engine import events
from pytest_ortrocm.engine.admission import admit
from pytest_ortrocm.engine.engine import Engine
from pytest_ortrocm.engine.job import Job
from pytest_ortrocm.engine.settings import Settings
from pytest_ortrocm.launch.environment import outer_launcher
from pytest_ortrocm.model.result import Result
from pytest_ortrocm.schedule.supply import Skip
from pytest_ortrocm.spec.suite import Suite


def run_alone(suite: Suite, settings: Settings, say: Callable[[str], None]) -> Result:
    """Run a suite without cases under a lease, and return when its processes are gone. Raises ``Skip``."""
    launcher = outer_launcher(settings.environ)
    if launcher:
        raise Skip(f"this is already a rank of {launcher}, so it cannot launch", None)
    ending = [number for number in (signal.SIGTERM, signal.SIGHUP) if signal.getsignal(number) != signal.SIG_IGN]
    with tempfile.TemporaryDirectory(prefix="ortrocm-alone-") as name:
        folder = Path(name)
        job = Job(admit(suite, settings, folder), suite.name, folder)
        engine = Engine(settings, folder)
        handlers = {number: signal.signal(number, signal.default_int_handler) for number in ending}
        try:
            engine.submit([job])
            return _await_result(engine, say)
        finally:
            engine.close()
            for number, handler in handlers.items():
                signal.signal(number, handler)


def _await_result(engine: Engine, say: Callable[[str], None]) -> Result:
    while True:
        event = engine.events.get()
        if isinstance(event, events.Blocked) and event.reason:
            say(event.reason)
        elif isinstance(event, events.Notice):
            say(event.text)
        elif isinstance(event, events.GpuSetAside):
            say(f"GPU {event.gpu.index} needs attention: {event.reason}")
        elif isinstance(event, events.JobFinished):
            if isinstance(event.result, Skip):
                raise event.result
            return event.result
