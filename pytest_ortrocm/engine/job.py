"""A job: the launches of one suite, shard or batch of marked tests, under one lease."""

from __future__ import annotations

import math
import queue
import threading
import time
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field
from pathlib import Path

from pytest_ortrocm.devices.gpu import Gpu
from pytest_ortrocm.engine.settings import Settings, read_grace
from pytest_ortrocm.engine.step import NO_LIMIT, Limit
from pytest_ortrocm.engine.warm import Parents
from pytest_ortrocm.errors import InputError
from pytest_ortrocm.launch.fork_server import ParentGone
from pytest_ortrocm.launch.launch import Launch, Program, Setup
from pytest_ortrocm.model.result import Case, Problem, Result
from pytest_ortrocm.schedule.supply import Placement, Skip
from pytest_ortrocm.spec.archive import Archive
from pytest_ortrocm.spec.suite import Suite

_PRELOAD_LIMITS = 30.0, 180.0  # the suite's time-out applies, within these


@dataclass(frozen=True)
class Turn:
    """A case to run, and the one after it in the same launch, whose fixtures are to be kept."""

    name: str
    following: str | None
    timeout: float | None = None


# Takes a test's case, and what went wrong at the end of its launch if other tests may be to blame for that.
Deliver = Callable[["Job", Case, Problem | None], None]


@dataclass
class Batch:
    """Marked tests, whose turns come from pytest and whose results go back one by one."""

    args: Sequence[str]  # pytest's own command line
    imports_from_cwd: bool  # as under ``python -m pytest``, and not under ``pytest``
    warning_options: Sequence[str]  # the interpreter's -W
    deliver: Deliver
    turns: queue.SimpleQueue[Turn | None] = field(default_factory=queue.SimpleQueue)


@dataclass(eq=False)
class Job:
    suite: Suite  # with its vars filled in
    placement: Placement
    label: str
    folder: Path
    output_dir: Path
    finish: Callable[[Job], None]  # called once, from any thread, before the lease is given up
    seconds: float | None = None  # how long it took before
    urgent: bool = False  # pytest is waiting for it, so it starts even while new starts are paused
    data: Sequence[tuple[Archive, Path]] = ()  # to fetch first, each with its manifest's folder
    select: Callable[[Sequence[str]], dict[str, str | None]] = dict.fromkeys  # the cases to run, or why not
    check: Callable[[], None] = lambda: None  # raises InputError, once the data is there, if it cannot start
    batch: Batch | None = None
    result: Result = field(default_factory=Result)
    listing: Sequence[str] = ()  # every case that the ranks found
    cancelled: threading.Event = field(default_factory=threading.Event)
    status: int | None = None  # the exit status of the first rank that failed
    held_on: bool = False  # see Launch
    stuck: bool = False
    cold: bool = False  # its preload turned out not to suit it
    halted: bool = False  # no further launch may start
    skip: Skip | None = None  # what a cluster gave it turned out not to suit it
    current: Launch | None = None

    @property
    def ranks(self) -> int:
        return self.suite.ranks_on(self.placement.gpus)

    @property
    def state(self) -> str:
        """Why its launch has not begun, if it has not."""
        return launch.state if (launch := self.current) else ""

    @property
    def slow_imports(self) -> dict[str, float]:
        return {**self.result.slow_imports, **(self.current.slow_imports if self.current else {})}

    def feed(self, turn: Turn | None) -> None:
        """Give a batch its next test; None ends it."""
        if self.batch:
            self.batch.turns.put(turn)

    def starve(self) -> None:
        """End a batch before its next test. Only the job's own thread may call this."""
        while self.batch and not self.batch.turns.empty():
            self.batch.turns.get()
        self.feed(None)
        self.halted = True

    def cancel(self) -> None:
        self.cancelled.set()
        self.feed(None)
        if launch := self.current:
            launch.wake()

    def note_cold(self, reason: object) -> None:
        if (note := f"ran cold, because {reason}") not in self.result.notes and not self.cancelled.is_set():
            self.result.notes.append(note)

    def fail(self, problem: Problem | None) -> None:
        if problem and problem not in self.result.problems:
            self.result.problems.append(problem)


@dataclass
class Lease:
    """A job's right to launch, and the time that it has left."""

    job: Job
    gpus: Sequence[Gpu]
    holds: Sequence[int]
    settings: Settings
    parents: Parents

    @property
    def spent(self) -> bool:
        """Whether no further launch may start."""
        job = self.job
        return job.cancelled.is_set() or job.halted or job.result.duration >= (job.suite.timeout or math.inf)

    def limit(self) -> Limit:
        """The suite's ``timeout``. Only time in its launches counts."""
        job, timeout = self.job, self.job.suite.timeout
        if not (timeout and job.current and job.current.began):
            return NO_LIMIT
        return Limit(job.current.began + timeout - job.result.duration, f"timed out after {timeout:g} s (timeout)")

    @contextmanager
    def launch(self, program: Program, extras: Mapping[str, object] | None = None) -> Iterator[Launch]:
        job, settings = self.job, self.settings
        setup = self._setup(program, extras or {})
        if settings.slurm:
            from pytest_ortrocm.backends.slurm.launch import SlurmLaunch

            launch: Launch = SlurmLaunch(setup, job.cancelled, settings.slurm, job.suite)
        else:
            launch = Launch(setup, job.cancelled)
        job.current = launch
        try:
            self._start(launch)
            job.result.launches.append(launch.record)
            yield launch
        finally:
            launch.close()
            job.current = None
            job.result.duration += time.monotonic() - (launch.began or time.monotonic())
            job.result.slow_imports.update(launch.slow_imports)
            job.held_on, job.stuck = launch.held_on, launch.stuck
        for fault in launch.faults:
            job.halted = True
            if not any(fault.message in problem.message for problem in job.result.problems):
                job.fail(fault)

    def _setup(self, program: Program, extras: Mapping[str, object]) -> Setup:
        job, suite, settings = self.job, self.job.suite, self.settings
        backend = settings.supply.inventory.backend if job.placement.gpus else "cpu"
        job.output_dir.mkdir(parents=True, exist_ok=True)
        return Setup(
            label=job.label,
            program=program,
            folder=job.folder / f"launch-{len(job.result.launches) + 1}",
            env=settings.environment(dict(suite.env), on_cpu=backend == "cpu", one_node=suite.nodes == 1),
            cwd=suite.cwd,
            grace=read_grace(settings.environ),
            launcher=suite.launcher,
            ranks=job.ranks,
            nodes=suite.nodes,
            gpu_count=job.placement.gpus,
            gpus=self.gpus,
            backend=backend,
            holds=self.holds,
            output_dir=str(job.output_dir),
            extras={"coverage": settings.coverage, "time_imports": settings.time_imports, **extras},
            passthrough=settings.passthrough,
            stream=settings.stream,
        )

    def _start(self, launch: Launch) -> None:
        job, settings = self.job, self.settings
        if job.suite.preload and launch.setup.program.python and not (job.cold or settings.cold or settings.slurm):
            least, most = _PRELOAD_LIMITS
            try:
                return self.parents.start_warm(
                    launch, job.suite.preload, min(max(job.suite.timeout or most, least), most)
                )
            except ParentGone as reason:
                job.note_cold(reason)
        if job.cancelled.is_set() or launch.faults:
            raise InputError(launch.faults[0].message if launch.faults else "interrupted")
        return self.parents.start_cold(launch)
