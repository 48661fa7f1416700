"""pytest's side of a parent process (see ``parent``)."""

from __future__ import annotations

import socket
import subprocess
import sys
import threading
import time
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import TYPE_CHECKING

from pytest_ortrocm.protocol import channel

if TYPE_CHECKING:
    from pytest_ortrocm.protocol.channel import Message

_FORK_PATIENCE = 60.0
_BOOT = str(Path(__file__).parents[1] / "helpers" / "boot.py")


class ParentGone(Exception):
    """The parent cannot fork keepers. The message says why."""


def boot_command(module: str, *args: str, bare: bool) -> list[str]:
    """The command that runs one of our modules. A ``bare`` interpreter starts sooner, but has only the stdlib."""
    return [
        sys.executable,
        *(["-I", "-S"] if bare else []),
        _BOOT,
        module,
        *args,
    ]


class Parent:
    def __init__(self, env: Mapping[str, str], log: Path, cwd: str = "/", recipe: Message | None = None) -> None:
        self.warm = recipe is not None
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
        self._send(recipe or {}, [])

    @property
    def alive(self) -> bool:
        return self._process.poll() is None

    def await_preload(self, limit: float, cancelled: threading.Event) -> dict[str, str]:
        """Wait for the imports; return the watched variables that they read, each with the module that did."""
        deadline = time.monotonic() + limit
        while not channel.readable([self._link.fileno()], 0.2):
            if cancelled.is_set() or time.monotonic() > deadline:
                raise ParentGone(f"the preload did not finish within {limit:g} s")
        try:
            verdict, _ = channel.receive(self._link.fileno())
        except EOFError:
            raise ParentGone("the parent died during the preload") from None
        if verdict["refusal"]:
            raise ParentGone(verdict["refusal"])
        return dict(verdict["read"])

    def fork_keeper(self, orders: Message, stdio: Sequence[int], holds: Sequence[int]) -> int:
        """Start a keeper, and return our end of its link."""
        ours, theirs = socket.socketpair()
        with ours:
            with theirs:
                self._send(orders, [*stdio, theirs.fileno(), *holds])
            if not (channel.readable([ours.fileno()], _FORK_PATIENCE) and channel.read_some(ours.fileno())):
                self.close()
                raise ParentGone("the parent died")
            return ours.detach()

    def _send(self, message: Message, fds: Sequence[int]) -> None:
        with self._lock:
            try:
                channel.send(self._link.fileno(), message, fds)
            except (OSError, ValueError):
                raise ParentGone("the parent died") from None

    def close(self) -> None:
        """End the parent. The keepers that it forked go on."""
        with self._lock:
            self._link.close()
        try:
            self._process.wait(2)
        except subprocess.TimeoutExpired:
            self._process.kill()
            self._process.wait()
