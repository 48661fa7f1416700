"""pytest's handle on a fork server. The process itself is ``helpers.fork_server``."""

from __future__ import annotations

import socket
import subprocess
import sys
import threading
from collections.abc import Mapping, Sequence
from pathlib import Path

from pytest_ortrocm.clock import CLOCK, TICK
from pytest_ortrocm.protocol import channel, events
from pytest_ortrocm.protocol.message import Message
from pytest_ortrocm.protocol.orders import KeeperOrders, Preload

_BOOT = str(Path(__file__).parents[1] / "helpers" / "boot.py")
_FORK_PATIENCE = 60.0


class ForkServerUnfit(Exception):
    """The fork server cannot be used. The message says why."""


def boot_command(module: str, *args: str, bare: bool) -> list[str]:
    """The command that runs one of our modules. A ``bare`` interpreter starts sooner, but has only the stdlib."""
    flags = ["-I", "-S"] if bare else []
    return [sys.executable, *flags, _BOOT, module, *args]


class ForkServer:
    """A running fork server: a warm one if ``preload`` is given, and otherwise a bare one. Any thread may use it."""

    def __init__(self, env: Mapping[str, str], log: Path, cwd: str = "/", preload: Preload | None = None) -> None:
        self.warm = preload is not None
        self._lock = threading.Lock()
        self._link, theirs = socket.socketpair()
        with theirs, log.open("ab") as output:
            self._process = subprocess.Popen(
                boot_command("helpers.fork_server", str(theirs.fileno()), bare=not self.warm),
                env=env,
                cwd=cwd,
                stdin=subprocess.DEVNULL,
                stdout=output,
                stderr=output,
                pass_fds=[theirs.fileno()],
                start_new_session=True,
            )
        self._send(preload or Preload(modules=[]), [])

    @property
    def alive(self) -> bool:
        return self._link.fileno() >= 0 and self._process.poll() is None

    def await_preload(self, limit: float, cancelled: threading.Event) -> dict[str, str]:
        """Wait for the imports; return the watched variables that they read, each with the module that did."""
        deadline = CLOCK.now() + limit
        while not channel.readable([self._link.fileno()], TICK / 4):
            if cancelled.is_set() or CLOCK.now() > deadline:
                raise ForkServerUnfit(f"the preload did not finish within {limit:g} s")
        try:
            answer, _ = channel.receive(self._link.fileno(), events.Preloaded)
        except EOFError:
            raise ForkServerUnfit("the parent died during the preload") from None
        if answer.refusal:
            raise ForkServerUnfit(answer.refusal)
        return answer.read

    def fork_keeper(self, orders: KeeperOrders, streams: Sequence[int], holds: Sequence[int]) -> int:
        """Start a keeper, and return our end of its link."""
        ours, theirs = socket.socketpair()
        with ours:
            with theirs:
                self._send(orders, [*streams, theirs.fileno(), *holds])
            answered = channel.readable([ours.fileno()], _FORK_PATIENCE)
            if not (answered and channel.read_some(ours.fileno())):
                self.close(patience=0)
                raise ForkServerUnfit("the parent died")
            return ours.detach()

    def _send(self, message: Message, fds: Sequence[int]) -> None:
        with self._lock:
            if self._link.fileno() < 0:
                raise ForkServerUnfit("the parent died")
            try:
                channel.send(self._link.fileno(), message, fds)
            except ConnectionError:
                raise ForkServerUnfit("the parent died") from None

    def close(self, patience: float) -> None:
        """Let the server exit, which it does once its keepers are gone, and wait that many seconds for it."""
        with self._lock:
            self._link.close()
        reaper = threading.Thread(target=self._process.wait, name="ortrocm-reaper", daemon=True)
        reaper.start()
        reaper.join(patience)
