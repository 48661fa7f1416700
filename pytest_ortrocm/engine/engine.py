"""Running jobs side by side: one thread hands out leases, and each job has a thread while it holds one."""

import math
import threading
import time
import traceback
from collections.abc import Callable, Iterable
from concurrent.futures import Future
from dataclasses import dataclass
from pathlib import Path

from pytest_ortrocm.devices.locks import Claim, Hold, LockFolder, named_key
from pytest_ortrocm.engine.job import Job, Lease
from pytest_ortrocm.engine.kinds import KINDS
from pytest_ortrocm.engine.settings import Settings
from pytest_ortrocm.engine.warm import Parents
from pytest_ortrocm.errors import InputError
from pytest_ortrocm.model.result import Problem
from pytest_ortrocm.schedule.policy import Request, Start, decide
from pytest_ortrocm.schedule.supply import Skip
from pytest_ortrocm.spec.archive import Archive
from pytest_ortrocm.words import count

_RENEWAL = 1.0  # how often a waiter renews its claim, and tries locks that are held without one


@dataclass(frozen=True)
class Running:
    job: Job
    start: Start
    hold: Hold | None
    since: float


class Engine:
    """``say`` gets lines about test data, and ``began`` each job that gets its lease; both from any thread."""

    def __init__(self, settings: Settings, say: Callable[[str], None], began: Callable[[Running], None]) -> None:
        self.settings = settings
        self.blocked = ""  # who holds what we are waiting for, if it is another run
        self._say, self._began = say, began
        self._parents = Parents(settings)
        self._locks = LockFolder(settings.environ)
        self._state = threading.Condition()
        self._wake = threading.Event()
        self._closed = threading.Event()
        self._paused = False
        self._queue: dict[Request, Job] = {}
        self._running: dict[Job, Running] = {}
        self._ticket: tuple[Start, Hold] | None = None
        self._watched: set[str] = set()
        self._abandoned: set[str] = set()  # our claims that stuck processes keep alive
        self._fetches: dict[str, Future[None]] = {}
        threading.Thread(target=self._schedule, name="ortrocm-scheduler", daemon=True).start()

    def submit(self, jobs: Iterable[Job]) -> None:
        with self._state:
            for job in jobs:
                self._after_fetching(job, list(job.data))

    def snapshot(self) -> tuple[list[Running], list[Job]]:
        with self._state:
            return list(self._running.values()), [self._queue[request] for request in self._in_order()]

    def pause(self) -> None:
        """Start nothing but urgent jobs until ``resume``."""
        self._paused = True

    def resume(self) -> None:
        self._paused = False
        self._wake.set()

    def close(self) -> None:
        """End the running jobs, drop the others, and return when every process is gone."""
        with self._state:
            self._closed.set()
            self._wake.set()
            self._queue.clear()
            self._reserve(None)
            for job in self._running:
                job.cancel()
            self._state.wait_for(lambda: not self._running)
        self._parents.close()

    def _after_fetching(self, job: Job, data: list[tuple[Archive, Path]]) -> None:
        if not data:
            with self._state:
                if not self._closed.is_set():
                    self._queue[self._request(job)] = job
            self._wake.set()
            return

        def fetched(fetch: Future[None]) -> None:
            if error := fetch.exception():
                self._refuse(job, str(error))
            else:
                self._after_fetching(job, data[1:])

        with self._state:
            fetch = self._fetch(*data[0])
        fetch.add_done_callback(fetched)

    def _fetch(self, archive: Archive, base: Path) -> Future[None]:
        from pytest_ortrocm.data.cache import fetch

        def work() -> None:
            try:
                fetch(archive, base, self._say, self._closed)
            except Exception as error:
                future.set_exception(error)
            else:
                future.set_result(None)

        if (key := f"{archive.sha256} {archive.url}") not in self._fetches:
            future = self._fetches[key] = Future()
            threading.Thread(target=work, name="ortrocm-fetch", daemon=True).start()
        return self._fetches[key]

    def _refuse(self, job: Job, reason: str) -> None:
        if not self._closed.is_set():
            job.fail(Problem(reason.partition("\n")[0], reason))
            job.finish(job)

    def _request(self, job: Job) -> Request:
        suite, local = job.suite, not self.settings.slurm
        keys = [named_key(name) for name in suite.locks]
        if suite.exclusive and local:
            keys += [gpu.key for gpu in self.settings.supply.inventory.gpus]
        request = Request(job.label, job.placement.gpus * local, job.placement.eligible, tuple(keys))
        request.seconds, request.alone = job.seconds or request.seconds, suite.exclusive and local
        return request

    def _in_order(self) -> list[Request]:
        return sorted(self._queue, key=lambda request: request.priority)

    def _schedule(self) -> None:
        while not self._closed.is_set():
            self._wake.wait(_RENEWAL if self._queue else None)
            self._wake.clear()
            with self._state:
                try:
                    self._dispatch()
                except Exception as error:  # nothing more can start, and whoever waits must hear of it
                    reason = str(error) if isinstance(error, InputError) else traceback.format_exc()
                    while self._queue:
                        self._refuse(self._queue.popitem()[1], reason)

    def _dispatch(self) -> None:
        ours = [run.hold for run in self._running.values() if run.hold] + ([self._ticket[1]] if self._ticket else [])
        needs_locks = any(request.gpus or request.keys for request in self._queue)
        claims = self._locks.claims(hold.claim.name for hold in ours) if needs_locks else []
        self._drop_hopeless({key for claim in claims if claim.file in self._abandoned for key in claim.keys})
        foreign: dict[str, float] = {}
        for claim in claims:
            for key in claim.keys:
                foreign[key] = min(foreign.get(key, math.inf), claim.since if claim.waiting else -math.inf)
        while True:
            now = time.monotonic()
            running = {run.start: run.since + run.start.request.seconds - now for run in self._running.values()}
            queue = [request for request in self._in_order() if not self._paused or self._queue[request].urgent]
            decision = decide(queue, running, foreign, self.settings.limits)
            if not (busy := next(filter(None, map(self._start, decision.starts)), None)):
                break
            foreign[busy] = -math.inf
        self._reserve(decision.reservation)
        self._watch(decision.reservation, claims, foreign)

    def _drop_hopeless(self, lost: set[str]) -> None:
        for request in list(self._queue) if lost else ():
            if sum(gpu.key not in lost for gpu in request.eligible) < request.gpus or lost & set(request.keys):
                reason = (
                    f"needs {count(request.gpus)}, but a process that cannot be killed holds {', '.join(sorted(lost))}"
                )
                self._refuse(self._queue.pop(request), reason)

    def _start(self, start: Start) -> str | None:
        """Start the job, or name the lock that was taken in the meantime."""
        hold = self._locks.take(start.keys, start.request.label) if start.keys else None
        if isinstance(hold, str):
            return hold
        run = Running(self._queue[start.request], start, hold, time.monotonic())
        try:
            threading.Thread(target=self._work, args=(run,), name=f"ortrocm-{run.job.label}", daemon=True).start()
        except RuntimeError:
            if hold:
                hold.release()
            raise
        self._running[self._queue.pop(start.request)] = run
        return None

    def _reserve(self, wanted: Start | None) -> None:
        """Tell the other runs what our first waiting job needs, so that they leave it free."""
        old = self._ticket
        if old and wanted and old[0].request is wanted.request and set(old[0].keys) == set(wanted.keys):
            old[1].renew()
            return
        self._ticket = None
        if wanted and wanted.keys:
            request = wanted.request
            request.since = min(request.since, time.time())
            self._ticket = wanted, self._locks.announce(wanted.keys, request.label, request.since, waiting=True)
        if old:
            old[1].release()

    def _watch(self, wanted: Start | None, claims: list[Claim], foreign: dict[str, float]) -> None:
        """Wake when any other run's claim ends, and note which of them are in our way."""
        self.blocked = ""
        if not wanted:
            return
        for claim in claims:
            if claim.file not in self._watched:
                self._watched.add(claim.file)
                threading.Thread(target=self._outlast, args=(claim,), name="ortrocm-watch", daemon=True).start()
        request = wanted.request
        names = {gpu.key: f"GPU {gpu.index}" for gpu in self.settings.supply.inventory.gpus}
        names |= {named_key(name): f"the lock {name!r}" for name in self._queue[request].suite.locks}
        keys = [*(gpu.key for gpu in request.eligible), *request.keys]
        keys = [key for key in dict.fromkeys(keys) if foreign.get(key, math.inf) < request.since]
        owners: dict[str, list[str]] = {}
        for key in keys:
            first = min((claim for claim in claims if key in claim.keys), key=lambda claim: claim.waiting, default=None)
            owner = (
                f"{'reserved' if first.waiting else 'held'} by {first.owner}" if first else "held by another process"
            )
            owners.setdefault(owner, []).append(names[key])
        if owners:
            holdings = "; ".join(f"{', '.join(things)} {owner}" for owner, things in owners.items())
            self.blocked = f"{request.label} is waiting: {holdings}"

    def _outlast(self, claim: Claim) -> None:
        self._locks.outlast(claim)
        self._wake.set()

    def _work(self, run: Running) -> None:
        job, hold = run.job, run.hold
        try:
            job.check()
            self._began(run)
            KINDS[job.suite.kind](Lease(job, run.start.gpus, hold.fds if hold else (), self.settings, self._parents))
        except Skip as skip:
            job.skip = skip
        except (InputError, OSError) as error:
            job.fail(Problem(str(error)))
        except Exception as error:
            job.fail(Problem.internal(error))
        try:
            job.result.interrupted = job.cancelled.is_set()
            job.finish(job)
        finally:
            with self._state:
                if hold:
                    hold.release(passed_on=job.held_on)
                    if job.stuck:
                        self._abandoned.add(hold.claim.name)
                del self._running[job]
                self._state.notify_all()
            self._wake.set()
