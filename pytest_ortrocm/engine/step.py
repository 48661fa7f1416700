"""Waiting for every rank to finish one thing, and explaining it when they do not."""

import math
import time
from collections.abc import Callable
from dataclasses import dataclass

from pytest_ortrocm.diagnose.ranks import (
    Finding,
    by_value,
    describe_status,
    explain_findings,
    name_ranks,
    ran_out_of_memory,
    show_disagreement,
)
from pytest_ortrocm.diagnose.stacks import readable_stack
from pytest_ortrocm.engine.output import TAIL_BYTES, with_output
from pytest_ortrocm.launch import logs
from pytest_ortrocm.launch.launch import Launch
from pytest_ortrocm.model.result import Problem

SETTLE = 3.0  # after one rank has failed, the seconds that the others get to finish or fail by themselves
DISSENT_PATIENCE = 10.0  # the same after one rank has left early without failing, as with a skip
_MAX_DUMP_BYTES = 2**20


@dataclass(frozen=True)
class Limit:
    """A time by which the step must be over, on the monotonic clock."""

    deadline: float
    message: str

    def sooner(self, other: "Limit") -> "Limit":
        return self if self.deadline <= other.deadline else other


NO_LIMIT = Limit(math.inf, "")


def wind_down_patience(launch: Launch) -> float:
    """The seconds that a rank gets to tear down after a failure, or to exit after its last case."""
    return max(10.0, 4 * launch.setup.grace)


class Step:
    def __init__(self, launch: Launch, doing: str) -> None:
        self.launch = launch
        self.doing = doing  # completes "died while ..."
        self.done: set[int] = set()
        self.findings: list[Finding] = []
        self.dissent: dict[int, str] = {}  # ranks that went another way than passing, and what they did
        self.halt = ""  # why we stopped waiting, if it was not that every rank had ended
        self._start = time.monotonic()
        self._noticed: dict[tuple[int, bool], float] = {}  # when each rank was first seen to fail, or to dissent
        self._dead: set[int] = set()
        self._waiting: list[int] = []
        self._statuses: list[int] = []

    def fail(self, finding: Finding) -> None:
        if finding not in self.findings:
            self.findings.append(finding)
        self._noticed.setdefault((finding.rank, True), time.monotonic())

    def differ(self, rank: int, what: str) -> None:
        self.dissent[rank] = what
        self._noticed.setdefault((rank, False), time.monotonic())

    def forget(self) -> None:
        """Drop what has been noted, because every rank has moved past it."""
        self.findings, self.dissent, self._noticed, self._start = [], {}, {}, time.monotonic()

    def wait(self, read: Callable[[], None], limit: Callable[[], Limit], poll: float = math.inf) -> bool:
        """Call ``read`` on any news, until it has put every rank into ``done``. If that fails, end the launch."""
        launch, timeout = self.launch, 0.0
        while True:
            launch.listen(timeout)
            read()
            self._note_deaths()
            self._waiting = [n for n in range(len(launch.ranks)) if n not in self.done and n not in self._dead]
            if len(self.done) == len(launch.ranks):
                return True
            if launch.over or not self._waiting:
                break
            nearest = self._fuse().sooner(limit())
            timeout = min(nearest.deadline - time.monotonic(), poll)
            if launch.cancelled.is_set() or timeout <= 0:
                self.halt = "interrupted" if launch.cancelled.is_set() else nearest.message
                launch.dump_stacks(self._waiting)
                break
        self._statuses = list(launch.statuses)  # what comes after this is our own doing
        launch.stop()
        return False

    def _note_deaths(self) -> None:
        for rank in self.launch.ranks:
            if rank.number in self.done:
                continue
            if failure := rank.failure:
                self.fail(
                    Finding(rank.number, failure["time"], failure["message"], failure["detail"], failure["where"])
                )
            if rank.exit:
                self._dead.add(rank.number)
                status = rank.exit["status"]
                if status < 0 or not failure:
                    message = " ".join(filter(None, [describe_status(status), self.doing and f"while {self.doing}"]))
                    self.fail(
                        Finding(rank.number, rank.exit["time"], message, self._last_words(rank.number), died=True)
                    )

    def _last_words(self, rank: int) -> str:
        if self.launch.ranks[rank].status == -9:
            return "If nobody killed it, the kernel probably did because the machine ran out of memory; see dmesg."
        return self._stack(rank)

    def _stack(self, rank: int) -> str:
        return readable_stack(
            logs.read_range(self.launch.stacks_file(rank), 0, _MAX_DUMP_BYTES).decode(errors="replace")
        )

    def _fuse(self) -> Limit:
        """When to stop waiting for ranks that are probably waiting for one that has given up."""
        failed = {rank: when for (rank, failure), when in self._noticed.items() if failure}
        if failed and (self._dead or not failed.keys() >= set(self._waiting)):
            return Limit(min(failed.values()) + SETTLE, "")
        if failed:
            patience = wind_down_patience(self.launch)
            return Limit(max(failed.values()) + patience, f"then hung in teardown or at exit for {patience:g} s")
        if self.dissent and not self.dissent.keys() >= set(self._waiting):
            first = min(self._noticed.values())
            states = {**dict.fromkeys(self._waiting, "kept running"), **self.dissent}
            message = f"the ranks disagree: {show_disagreement(states, len(self.launch.ranks))}"
            return Limit(first + DISSENT_PATIENCE + (first - self._start), message)
        return NO_LIMIT

    def explain(self) -> Problem:
        """What went wrong, once ``wait`` has returned False or ``findings`` has an entry."""
        launch, world = self.launch, len(self.launch.ranks)
        headline, paragraphs = explain_findings(self.findings, world) if self.findings else ("", [])
        outside = launch.explain() or next((fault.message for fault in launch.faults if not launch.held_on), "")
        cause = self.halt or outside or ("" if self.findings else self._blame_launcher())
        if outside and not self.halt:
            headline = ""  # the ranks' ends follow from it
        if cause:
            headline = f"{headline}; {cause}" if headline else cause
            paragraphs.append(cause)
        if self._waiting and (self.halt or self.findings) and not outside:
            paragraphs += self._show_waiting()
        if not self.findings and not self.halt and (said := logs.tail(launch.launcher_log, TAIL_BYTES).strip()):
            paragraphs.append(f"The launcher said:\n{said}")
        dead = [logs.tail(launch.log(rank, "stderr"), TAIL_BYTES) for rank in self._dead]
        if ran_out_of_memory([*(finding.message for finding in self.findings), *dead]):
            headline = f"out of memory: {headline}"
        return Problem(headline, "\n\n".join(paragraphs))

    def _blame_launcher(self) -> str:
        launch = self.launch
        status = max(self._statuses, key=abs, default=None)
        ended = "ended" if status is None else describe_status(status)
        verb = "finished" if any(launch.ranks[rank].started for rank in self._waiting) else "started"
        ranks = name_ranks(self._waiting, len(launch.ranks))
        return f"the launcher {launch.setup.launcher} {ended}, but {ranks} never {verb}"

    def _show_waiting(self) -> list[str]:
        world = len(self.launch.ranks)
        stacks = {
            rank: self._stack(rank) or ("  (no Python stack)" if self.launch.ranks[rank].started else "  (not started)")
            for rank in self._waiting
        }
        verb = "stopped here" if self.halt else "still waiting here, so the launch was ended"
        shown = [f"{name_ranks(ranks, world)} {verb}:\n{stack}" for stack, ranks in by_value(stacks).items()]
        if self.done and self.halt:
            shown.insert(0, f"{name_ranks(self.done, world)} had finished")
        return shown


def await_exit(launch: Launch, limit: Callable[[], Limit], doing: str = "") -> Problem | None:
    """Wait for every rank, and then the launcher, to exit with 0; end the launch; and say what was wrong."""
    step = Step(launch, doing)

    def read() -> None:
        for rank in launch.ranks:
            if rank.status == 0 and not rank.failure:
                step.done.add(rank.number)
                if launch.setup.program.python and not rank.finished:
                    step.differ(rank.number, "left through os._exit(0)")

    if not step.wait(read, limit):
        return with_output(launch, step.explain())
    if step.dissent and len(step.dissent) < len(launch.ranks):
        states = {rank.number: step.dissent.get(rank.number, "ran to the end") for rank in launch.ranks}
        launch.stop()
        return with_output(launch, Problem(f"the ranks disagree: {show_disagreement(states, len(states))}"))
    return await_launcher(launch)


def await_launcher(launch: Launch) -> Problem | None:
    """The ranks have all exited well. The launcher must now do the same."""
    patience = wind_down_patience(launch)
    deadline = time.monotonic() + patience
    while not launch.over and not launch.cancelled.is_set() and (left := deadline - time.monotonic()) > 0:
        launch.listen(left)
    status = max(launch.statuses, key=abs) if launch.over and launch.statuses else None
    hung = "was interrupted" if launch.cancelled.is_set() else f"hung for {patience:g} s"
    outside = launch.explain() if status is None else ""
    launch.stop()
    if status == 0:
        return None
    what = outside or f"the launcher {launch.setup.launcher} {hung if status is None else describe_status(status)}"
    message = f"{what}, after every rank had finished"
    said = logs.tail(launch.launcher_log, TAIL_BYTES).strip()
    return with_output(launch, Problem(message, f"{message}\n\nThe launcher said:\n{said}" if said else ""))
