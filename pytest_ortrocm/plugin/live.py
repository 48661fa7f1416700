"""What is shown while launches run: a live view on a terminal, and plain lines in a log."""

import os
import shutil
import sys
import threading
import time
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager

from pytest_ortrocm.engine.engine import Engine, Running
from pytest_ortrocm.plugin.context import Context
from pytest_ortrocm.words import count, printable, some

DEFAULT_HEARTBEAT = 60
_TICK = 0.5
_WAIT_NOTICE_GAP = 10.0
_WORKER_WAIT = 5.0  # before an xdist worker speaks of waiting: mostly it waits for its siblings


def _clock(seconds: float) -> str:
    return f"{int(seconds) // 60}:{int(seconds) % 60:02}"


def _where(run: Running) -> str:
    if gpus := run.start.gpus:
        return f"GPU{'s' * (len(gpus) > 1)} {','.join(str(gpu.index) for gpu in gpus)}"
    return f"{count(run.job.placement.gpus)} from Slurm" if run.job.placement.gpus else "the CPU"


class Live:
    def __init__(self, context: Context) -> None:
        self.context = context
        config = context.config
        self.terminal = None if context.is_worker else config.pluginmanager.get_plugin("terminalreporter")
        self.quiet = config.getoption("verbose", 0) < 0
        self.streams = config.getoption("capture", None) in ("no", "tee-sys")
        coloured = self.terminal and config.get_terminal_writer().hasmarkup and os.environ.get("TERM") != "dumb"
        self.animated = bool(coloured and sys.stdout.isatty() and not (self.quiet or self.streams))
        self._lock = threading.Lock()
        self._heartbeat = context.option("heartbeat") or DEFAULT_HEARTBEAT
        self._next_beat = time.monotonic() + self._heartbeat
        self._waits: dict[object, tuple[str, float]] = {}  # the last notice of each wait, and when it was given
        self._blocked_since: float | None = None

    def _write(self, text: str) -> None:
        capture = self.context.config.pluginmanager.get_plugin("capturemanager")
        with self._lock, ExitStack() as stack:
            if capture and not self.streams:
                stack.enter_context(capture.global_and_fixture_disabled())
            if self.terminal:
                self.terminal.ensure_newline()
                if self.context.config.get_terminal_writer().width_of_current_line:
                    self.terminal.line("")
                self.terminal.line(text)
                self.terminal.flush()
            elif self.context.is_worker:
                print(f"\n{text}", file=sys.stderr, flush=True)

    def stream(self, label: str, text: str) -> None:
        """Called by the jobs' threads, which so cannot outrun the terminal."""
        lines = self.context.redact(text).removesuffix("\n").split("\n")
        self._write("\n".join(f"[{label}] {line}" for line in lines))

    def say(self, text: str, *, always: bool = False) -> None:
        if always or not self.quiet:
            self._write(f"ortrocm: {printable(self.context.redact(text))}")

    def began(self, run: Running) -> None:
        job = run.job
        if not self.animated and (job.batch is None or not self.context.is_worker):
            self.say(f"{job.label} started on {_where(run)} ({job.suite.launcher}, {count(job.ranks, 'rank')})")

    @contextmanager
    def showing(self, engine: Engine) -> Iterator[float]:
        """Show the state of the run while the caller waits, for at most the seconds that this gives."""
        running, waiting = engine.snapshot()
        now = time.monotonic()
        self._announce_waits(engine, running, now)
        rows = [(run.job.label, _where(run), _clock(now - run.since), run.job.state) for run in running]
        if not (self.animated and sys.stdout.isatty()):  # during a rerun, it is captured
            if now >= self._next_beat and rows:
                self._next_beat = now + self._heartbeat
                busy = [f"{name} on {where} for {clock}" for name, where, clock, _ in rows]
                self.say(f"still running: {some(busy, 8)}" + f"; {len(waiting)} waiting" * bool(waiting))
            yield _TICK
            return
        self._draw(rows, [job.label for job in waiting])
        try:
            yield _TICK
        finally:
            sys.stdout.write("\x1b[J")
            sys.stdout.flush()

    def _announce_waits(self, engine: Engine, running: list[Running], now: float) -> None:
        self._blocked_since = (self._blocked_since or now) if engine.blocked else None
        patient = self.context.is_worker and now - (self._blocked_since or now) < _WORKER_WAIT
        reasons: dict[object, str] = {
            run.job: f"{run.job.label} is waiting: {run.job.state}" for run in running if run.job.state
        }
        for key, reason in {**reasons, None: "" if patient else engine.blocked}.items():
            last, when = self._waits.get(key, ("", -_WAIT_NOTICE_GAP))
            if reason and now - when >= (_WAIT_NOTICE_GAP if reason != last else self._heartbeat):
                self._waits[key] = reason, now
                self.say(reason, always=True)

    def _draw(self, rows: list[tuple[str, str, str, str]], waiting: list[str]) -> None:
        """Write below the cursor and return it, so that pytest's own line goes on where it was."""
        columns, height = shutil.get_terminal_size()
        room = max(1, min(height - 3, 16))
        place = max((len(where) for _, where, *_ in rows), default=0)
        width = min(max((len(name) for name, *_ in rows), default=0), max(columns - 12 - place, 8))
        lines = [
            f"  {clock:>5}  {name[:width]:<{width}}  {state or where}" for name, where, clock, state in rows[:room]
        ]
        lines += [f"  and {len(rows) - room} more running"] * (len(rows) > room)
        lines += [f"  waiting: {some(waiting, 6)}"] * bool(waiting)
        if lines:
            column = self.context.config.get_terminal_writer().width_of_current_line
            # Wrapping is off meanwhile: wide characters could spill into another row.
            body = "".join(f"\n\x1b[2m{printable(line)[: columns - 1]}\x1b[0m" for line in lines)
            sys.stdout.write(f"\x1b[?7l{body}\x1b[?7h\x1b[{len(lines)}A\x1b[{column + 1}G")
            sys.stdout.flush()
