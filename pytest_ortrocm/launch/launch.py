"""One start of a launcher, as pytest sees it: its files, what its ranks have reported, and its end."""

from __future__ import annotations

import math
import os
import shutil
import threading
import time
import uuid
from collections import deque
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import TYPE_CHECKING

from pytest_ortrocm.devices.gpu import Gpu
from pytest_ortrocm.helpers.processes import DUMP, STOP
from pytest_ortrocm.launch import logs
from pytest_ortrocm.launch.fork_server import Parent
from pytest_ortrocm.launch.launchers import LAUNCHERS
from pytest_ortrocm.launch.launchers.base import Layout
from pytest_ortrocm.launch.site import Port, keeper_orders, temp_base
from pytest_ortrocm.model.result import LaunchRecord, Problem
from pytest_ortrocm.protocol import channel
from pytest_ortrocm.words import printable

if TYPE_CHECKING:
    from pytest_ortrocm.protocol.channel import Message

FOLLOW_INTERVAL = 0.05  # for what rings no bell: logs, stack dumps and other machines' files
_DUMP_PATIENCE = 3.0
_KEEPER_PATIENCE = 30.0


@dataclass(frozen=True)
class Program:
    """What each rank runs."""

    words: Sequence[str]
    python: bool  # the words are this interpreter's arguments, and the rank is a fork that runs them
    local_rank: bool = False  # add --local_rank=N after the first word
    rank_words: Callable[[Path, int], list[str]] = lambda _folder, _rank: []  # more, given the launch's folder


@dataclass(frozen=True)
class Setup:
    label: str
    program: Program
    folder: Path
    env: Mapping[str, str]
    cwd: str
    grace: float
    launcher: str = "direct"
    ranks: int = 1
    nodes: int = 1
    gpu_count: int = 0
    gpus: Sequence[Gpu] = ()  # the leased ones; on a cluster, none
    backend: str = "cpu"
    holds: Sequence[int] = ()
    output_dir: str = ""
    extras: Mapping[str, object] = field(default_factory=dict)  # more of the ranks' plan
    passthrough: bool = False  # the ranks use our standard streams, not logs
    stream: Callable[[str, str], None] | None = None  # gets a label and whole lines, as they are written


@dataclass
class RankState:
    number: int
    events: channel.Reader
    started: bool = False
    finished: bool = False  # its Python program came to its end
    failure: Message | None = None
    exit: Message | None = None
    inbox: deque[Message] = field(default_factory=deque)

    @property
    def status(self) -> int | None:
        return self.exit["status"] if self.exit else None


class Launch:
    """A launch on this machine. ``cluster.slurm_launch`` has the kind that runs elsewhere."""

    poll: float | None = None

    def __init__(self, setup: Setup, cancelled: threading.Event) -> None:
        self.setup = setup
        self.cancelled = cancelled
        self.control = setup.folder / "control"
        self.record = LaunchRecord(
            time.time(), time.time(), [gpu.index for gpu in setup.gpus], False, str(setup.folder)
        )
        self.began: float | None = None  # on the monotonic clock; None while it waits in a queue
        self.warm_up = 0.0  # the seconds that its lease spent on making a warm parent
        self.statuses: list[int] = []  # of the launcher, on each node where it has exited
        self.faults: list[Problem] = []  # of our own machinery
        self.held_on = False  # processes outlived the launch, and still hold its lease
        self.stuck = False  # and they cannot be killed
        self.slow_imports: dict[str, float] = {}
        self.control.mkdir(0o700, parents=True)
        self._tmp = f"{temp_base(setup.env)}/ortrocm-{uuid.uuid4().hex[:10]}"
        self._link = -1
        self._keeper_gone = self._clean = self._told_to_end = False
        self._litter: list[str] = []
        self._keepers = [self._reader(f"keeper-{node}") for node in range(setup.nodes)]
        self.ranks = [RankState(rank, self._reader(f"rank-{rank}")) for rank in range(setup.ranks)]
        self._followers: dict[logs.Follower, str] = {}
        for rank in range(setup.ranks):
            self.stacks_file(rank).touch()
            os.mkfifo(self.control / f"bell-{rank}")
            for stream in logs.STREAMS:
                self.log(rank, stream).touch()
                if setup.stream:
                    self._followers[logs.Follower(self.log(rank, stream))] = f"{setup.label} rank {rank}"
        self._reader("orders")
        os.mkfifo(self.control / "bell")
        self._bell = channel.open_bell(f"{self.control}/bell")

    def _reader(self, name: str) -> channel.Reader:
        (self.control / name).touch()
        return channel.Reader(str(self.control / name))

    def log(self, rank: int, stream: str) -> Path:
        return self.setup.folder / f"rank-{rank}.{stream}.log"

    def stacks_file(self, rank: int) -> Path:
        return self.control / f"stacks-{rank}"

    @property
    def launcher_log(self) -> Path:
        return self.setup.folder / "launcher.log"

    @property
    def over(self) -> bool:
        """Whether no more can be expected of the ranks."""
        return self._keeper_gone or bool(self.faults) or any(self.statuses) or len(self.statuses) >= self.setup.nodes

    @property
    def state(self) -> str:
        """Why it has not begun, if it has not."""
        return ""

    def start(self, parent: Parent) -> None:
        """Raises ``ParentGone`` if nothing was started; then another parent may be tried."""
        setup = self.setup
        port = Port.reserve()
        with port.hold:
            plan = self._write_plan(warm=parent.warm)
            orders = keeper_orders(plan, Layout(setup.ranks, port.number), setup.backend, setup.gpus, setup.env)
            self._fork_keeper(parent, orders, [port.hold.fileno(), *setup.holds])
        self.record.start, self.record.warm, self.began = time.time() - self.warm_up, parent.warm, time.monotonic()

    def _write_plan(self, *, warm: bool) -> Message:
        setup, program = self.setup, self.setup.program
        plan = {
            **{key: getattr(setup, key) for key in ("launcher", "ranks", "nodes", "cwd", "grace", "output_dir")},
            "gpus": setup.gpu_count,
            "control": str(self.control),
            "logs": None if setup.passthrough else str(setup.folder),
            "tmp": self._tmp,
            "warm": warm,
            "poll": self.poll,
            "rank_variables": LAUNCHERS[setup.launcher].rank_variables,
            "program": {
                "words": list(program.words),
                "python": program.python,
                "local_rank": program.local_rank,
                "rank_words": [program.rank_words(setup.folder, rank) for rank in range(setup.ranks)],
            },
            "coverage": None,
            "time_imports": False,
            **setup.extras,
        }
        (self.control / "plan").write_bytes(b"")
        channel.append(f"{self.control}/plan", plan)
        return plan

    def _fork_keeper(self, parent: Parent, orders: Message, holds: Sequence[int], stdin: int | None = None) -> None:
        self._litter = orders["folders"]
        with open(os.devnull, "rb") as nothing, self.launcher_log.open("ab") as log:
            ours = [nothing.fileno() if stdin is None else stdin, log.fileno(), log.fileno()]
            self._link = parent.fork_keeper(orders, [0, 1, 2] if self.setup.passthrough else ours, holds)

    def wake(self) -> None:
        """Any thread may call this."""
        channel.ring(f"{self.control}/bell")

    def order(self, **order: object) -> None:
        channel.append(f"{self.control}/orders", order)
        for rank in self.ranks:
            channel.ring(f"{self.control}/bell-{rank.number}")

    def listen(self, timeout: float = math.inf) -> None:
        """Wait at most ``timeout`` for news, and take in what there is."""
        timeout = min(timeout, self.poll or math.inf, FOLLOW_INTERVAL if self._followers else math.inf)
        for fd in channel.readable([self._bell, *([] if self._keeper_gone else [self._link])], timeout):
            if not channel.read_some(fd) and fd == self._link:
                self._keeper_gone = True
        for keeper in self._keepers:
            for event in keeper.read():
                self._hear_keeper(event)
        for rank in self.ranks:
            for event in rank.events.read():
                self._hear_rank(rank, event)
        self._stream(final=False)
        self.record.end = time.time()

    def _hear_keeper(self, event: Message) -> None:
        if event["event"] == "exited":
            self.statuses.append(event["status"])
        elif event["event"] == "broken":
            self.faults.append(Problem(f"the launch failed: {event['detail'].splitlines()[-1]}", event["detail"]))
        elif event["event"] == "stuck":
            self.held_on = self.stuck = True
            survivors = ", ".join(event["processes"])
            message = f"process {survivors} cannot be killed; this launch's GPUs stay out of use until it is gone"
            self.faults.append(Problem(message))
        elif event["event"] == "told to end":
            self._told_to_end = True
        elif event["event"] == "clean":
            self._clean = True

    def _hear_rank(self, rank: RankState, event: Message) -> None:
        if event["event"] == "started":
            if rank.started:
                self.faults.append(Problem(f"the launcher started rank {rank.number} twice"))
            rank.started = True
        elif event["event"] == "finished":
            rank.finished = True
        elif event["event"] == "failed":
            rank.failure = rank.failure or event
        elif event["event"] == "exited":
            rank.exit = event
        elif event["event"] == "slow imports":
            self.slow_imports.update(event["modules"])
        else:
            rank.inbox.append(event)

    def _stream(self, *, final: bool) -> None:
        for follower, label in self._followers.items():
            for _, piece in follower.pieces(final=final):
                if self.setup.stream:
                    self.setup.stream(label, printable(piece.decode(errors="replace")))

    def dump_stacks(self, ranks: Sequence[int]) -> None:
        """Have the ranks write their stacks, and wait until these ones have."""
        if self.over or not self.setup.program.python or self.setup.passthrough:
            return
        self._command(DUMP)
        deadline, before = time.monotonic() + _DUMP_PATIENCE, None
        while time.monotonic() < deadline:
            sizes = [logs.size(self.stacks_file(rank)) for rank in ranks if self.ranks[rank].started]
            if all(sizes) and sizes == before:
                return
            before = sizes
            time.sleep(FOLLOW_INTERVAL)

    def _command(self, command: bytes) -> None:
        channel.tell(self._link, command)

    def explain(self) -> str:
        """Why the launch as a whole ended, where the place in which it ran knows better than its ranks."""
        killed = self._told_to_end or (self._keeper_gone and not self._clean)
        return "its keeper process was killed" if killed else ""

    def stop(self) -> None:
        """End every process of the launch, and return when they are gone or known to be stuck."""
        if self._link < 0:
            return
        self._command(STOP)
        deadline = time.monotonic() + 2 * self.setup.grace + _KEEPER_PATIENCE
        while not (self._keeper_gone or self.held_on) and (left := deadline - time.monotonic()) > 0:
            self.listen(left)
        self._stream(final=True)
        if not (self._clean or self.held_on):
            self.held_on = True
            self.faults.append(Problem(self.explain() or "its keeper process does not answer"))
            for folder in self._litter:
                shutil.rmtree(folder, ignore_errors=True)
        os.close(self._link)
        self._link = -1

    def close(self) -> None:
        self.stop()
        os.close(self._bell)
        if not self.held_on:
            shutil.rmtree(self.control, ignore_errors=True)
