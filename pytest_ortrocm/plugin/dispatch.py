"""Handing items to the engine, and their results back to pytest's thread."""

import queue
import time
from collections import deque
from collections.abc import Callable, Sequence
from contextlib import suppress
from dataclasses import replace
from functools import cached_property, partial

import pytest

from pytest_ortrocm.engine.engine import Engine
from pytest_ortrocm.engine.job import Job
from pytest_ortrocm.engine.suites import SuiteRun
from pytest_ortrocm.model.result import Case, Problem, Result
from pytest_ortrocm.plugin import planning
from pytest_ortrocm.plugin.context import Context, Entry
from pytest_ortrocm.plugin.live import Live
from pytest_ortrocm.plugin.marker import batch_key
from pytest_ortrocm.schedule.supply import Placement, Skip

Plan = SuiteRun | Placement


class Dispatch:
    """Jobs' threads only put calls into the inbox. ``pump`` makes them, in pytest's thread."""

    def __init__(self, context: Context, session: pytest.Session) -> None:
        self.context = context
        self.session = session
        self.live = Live(context)
        self.ready: deque[Entry] = deque()  # whose results have arrived
        self.inbox: queue.SimpleQueue[Callable[[], object]] = queue.SimpleQueue()
        self.closed = False
        self.active: set[Job] = set()
        self.unclaimed: list[Problem] = []  # of batches that ended after their last result had gone out
        self._failing: set[Entry] = set()  # failed, and not yet counted by pytest

    @cached_property
    def engine(self) -> Engine:
        self.context.first_submitted = time.time()
        settings = replace(self.context.settings, stream=self.live.stream if self.live.streams else None)
        return Engine(
            settings,
            say=lambda text: self.inbox.put(partial(self.live.say, text)),
            began=lambda run: self.inbox.put(partial(self.live.began, run)),
        )

    def submit(self, plans: Sequence[tuple[Entry, Plan]], *, urgent: bool = False) -> None:
        jobs: list[Job] = []
        batches: dict[object, tuple[list[Entry], Placement]] = {}
        for entry, plan in plans:
            if isinstance(plan, SuiteRun):
                shards = plan.jobs(self.context.settings, partial(self._deliver, entry))
                for job in shards:
                    job.seconds = planning.expected_seconds(self.context, [entry])
                jobs += shards
            else:
                batches.setdefault(batch_key(entry), ([], plan))[0].append(entry)
        for entries, placement in batches.values():
            for part in planning.divide(self.context, entries, placement):
                jobs.append(job := self.batch(part, placement, owed=list(part)))
                for entry, following in zip(part, [*part[1:], None], strict=True):
                    job.feed(planning.turn(entry, following))
        self.start(jobs, urgent=urgent)

    def start(self, jobs: list[Job], *, urgent: bool) -> None:
        for job in jobs:
            job.urgent = urgent
        if jobs:
            self.engine.submit(jobs)

    def batch(self, entries: Sequence[Entry], placement: Placement, owed: list[Entry]) -> Job:
        """A job for marked tests. ``owed`` holds, in order, those whose turns have been fed to it."""

        def deliver(job: Job, case: Case, shared: Problem | None) -> None:
            case.name = owed[0].item.name
            launch = replace(job.result.launches[-1])
            problems = [shared] if shared else []
            result = Result([case], problems, [launch], case.duration, list(job.result.notes), job.slow_imports)
            result.interrupted = job.cancelled.is_set()
            if self._deliver(owed.pop(0), result):
                job.starve()

        def finish(job: Job) -> None:
            self.inbox.put(partial(self._settle, job, owed))

        job = planning.batch_job(self.context, entries, placement, deliver, finish)
        self.active.add(job)
        return job

    def _settle(self, job: Job, owed: list[Entry]) -> None:
        """Deal with the tests that a finished batch did not get to."""
        self.active.discard(job)
        if not (owed or job.halted):
            self.unclaimed += job.result.problems
        if self.closed or not owed:
            return
        if not (job.result.problems or job.skip):
            self.submit([(entry, job.placement) for entry in owed], urgent=job.urgent)
            return
        for entry in owed:
            problems = [replace(problem) for problem in job.result.problems]
            self._deliver(entry, job.skip or Result([], problems, job.result.launches[-1:]))

    def _deliver(self, entry: Entry, result: Result | Skip) -> bool:
        """Returns whether this may be the failure that ends the run; then nothing new starts until that is known."""
        if failed := isinstance(result, Result) and result.failed:
            self._failing.add(entry)
        if last := failed and self._at_maxfail():
            self.engine.pause()
        self.inbox.put(partial(self._arrive, entry, result))
        return last

    def _at_maxfail(self) -> bool:
        most = self.context.config.getoption("maxfail")
        return bool(most) and self.session.testsfailed + len(self._failing) >= most

    def _arrive(self, entry: Entry, result: Result | Skip) -> None:
        entry.fresh = result
        self.ready.append(entry)

    def reported(self, entry: Entry) -> None:
        if entry in self._failing:
            self._failing.discard(entry)
            if not self._at_maxfail():
                self.engine.resume()

    def pump(self) -> None:
        """Wait for one thing to happen, or for the display's next tick."""
        with suppress(queue.Empty):
            self.inbox.get_nowait()()
            return
        with self.live.showing(self.engine) as tick:
            try:
                call = self.inbox.get(timeout=tick)
            except queue.Empty:
                return
        call()

    def close(self) -> None:
        """End every launch, and take in what they had to say."""
        if self.closed:
            return
        self.closed = True
        if "engine" in vars(self):
            self.engine.close()
        while not self.inbox.empty():
            self.inbox.get()()
