"""The keeper: one small process for each launch, which holds the lease until every descendant is gone.

It starts the launcher, and ends the whole tree when the launcher exits, when pytest says so, or when pytest's end
of the link closes. That one path serves time-outs, Ctrl-C, SIGKILL and ranks that call setsid.
"""

from __future__ import annotations

import os
import signal
import socket
import struct
import time
import traceback
from contextlib import suppress
from typing import TYPE_CHECKING, NoReturn

from pytest_ortrocm.helpers.leftovers import Litter
from pytest_ortrocm.helpers.processes import (
    DUMP,
    ENDING_SIGNALS,
    IGNORED_BY_PYTHON,
    STOP,
    Family,
    adopt_orphans,
    read_proc,
    replace_environment,
)
from pytest_ortrocm.protocol import channel

if TYPE_CHECKING:
    from pytest_ortrocm.helpers.preload import Warmth
    from pytest_ortrocm.protocol.channel import Message


class Keeper:
    """``orders`` come from ``launch.site``. ``holds`` are the lease's open locks. ``warmth`` is what we forked from."""

    def __init__(self, orders: Message, link: int, holds: list[int], warmth: Warmth | None = None) -> None:
        self.orders = orders
        self.link = link
        self.holds = holds
        self.warmth = warmth
        self.family = Family()
        self.litter = Litter(orders["folders"], orders["port"])
        self.door = socket.socket(socket.AF_UNIX)
        self.callers: list[int] = []  # stubs that have connected and not yet said who they are
        self.supervisors: list[int] = []

    def run(self) -> NoReturn:
        keeper = os.getpid()
        try:
            self._serve()
        except Exception:
            if os.getpid() != keeper:
                raise
            self._report("broken", detail=traceback.format_exc())
        for supervisor in self.supervisors:
            channel.tell(supervisor, STOP)
        self.door.close()
        if self.family.reap():
            self.litter.note_mappings()
        self.family.end(self.orders["grace"], self._report_stuck)
        self.litter.remove()
        for fd in self.holds:
            os.close(fd)
        self._report("clean")
        os._exit(0)

    def _report(self, event: str, **facts: object) -> None:
        with suppress(OSError):  # a full disk or a dead pytest must not stop the clean-up
            channel.report(self.orders["control"], self.orders["name"], event, **facts)

    def _report_stuck(self, pids: list[int]) -> None:
        self._report("stuck", processes=[f"{pid} ({read_proc(pid, 'comm').strip()})" for pid in pids])

    def _serve(self) -> None:
        adopt_orphans()
        self.litter.make_folders()
        self.door.bind(self.orders["socket"])
        self.door.listen(socket.SOMAXCONN)
        os.chdir(self.orders["cwd"])
        self._report("placed", **self.orders["placement"])
        launcher = self._start() if self.orders["argv"] else None
        if launcher is None:
            self._report("exited", status=0)  # this node's ranks are started from another node
        stopped = False
        while not (stopped or launcher in self.family.statuses or self.family.told_to_end):
            for fd in self.family.wait([self.link, self.door.fileno(), *self.callers]):
                if fd in self.callers:
                    self.callers.remove(fd)
                    self._admit(fd)
                elif fd != self.link:
                    self._accept()
                elif (commands := channel.read_some(fd)) and STOP not in commands:
                    for supervisor in self.supervisors:
                        channel.tell(supervisor, DUMP)
                else:
                    stopped = True
        if stopped:
            self._linger(launcher)
        if launcher in self.family.statuses:
            self._report("exited", status=self.family.statuses[launcher])
        if self.family.told_to_end:
            self._report("told to end")

    def _linger(self, launcher: int | None) -> None:
        """A cluster's keepers have had the same news. If one has started, give them time to clean up."""
        if (witness := self.orders.get("linger_if")) and os.path.getsize(witness):
            deadline = time.monotonic() + self.orders["grace"] + 5
            while launcher not in self.family.statuses and (left := deadline - time.monotonic()) > 0:
                self.family.wait([], left)

    def _start(self) -> int:
        argv, env = self.orders["argv"], self.orders["env"]
        for fd in self.holds:
            os.set_inheritable(fd, True)
        if not (self.warmth and self.orders["warm_launcher"]):
            defaults = (*IGNORED_BY_PYTHON, *ENDING_SIGNALS, signal.SIGCHLD)
            return os.posix_spawn(argv[0], argv, env, setpgroup=0, setsigdef=defaults, setsigmask=())
        if pid := self._fork():
            return pid
        from pytest_ortrocm.launch.launchers import LAUNCHERS

        replace_environment(env)
        self.warmth.thaw()
        return LAUNCHERS[self.orders["warm_launcher"]].run_warm(argv)

    def _fork(self) -> int:
        if not (pid := self.family.fork()):
            os.setpgid(0, 0)
            self.door.close()
            for fd in (self.link, *self.callers, *self.supervisors):
                os.close(fd)
        return pid

    def _accept(self) -> None:
        caller, _ = self.door.accept()
        _, uid, _ = struct.unpack("iII", caller.getsockopt(socket.SOL_SOCKET, socket.SO_PEERCRED, 12))
        if uid == os.geteuid():
            self.callers.append(caller.detach())
        caller.close()

    def _admit(self, stub: int) -> None:
        """Give a cold rank's stub its variables and the lease; or fork the warm rank in its place."""
        try:
            hello, fds = channel.receive(stub)
            if not self.warmth:
                channel.send(stub, self.orders["rank_env"], self.holds)
                self.supervisors.append(stub)
                return
        except (EOFError, ConnectionError):
            os.close(stub)
            return
        ours, theirs = (end.detach() for end in socket.socketpair())
        self.supervisors.append(ours)
        if not self._fork():
            from pytest_ortrocm.helpers.supervisor import stand_in

            stand_in(hello, fds, self.orders["rank_env"], stub, theirs, self.warmth)
        for fd in (stub, theirs, *fds):
            os.close(fd)
