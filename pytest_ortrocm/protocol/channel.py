"""Messages between pytest, keepers and ranks: in append-only files with a doorbell, and over sockets.

Every rank's stub imports this, and ``json``, ``socket`` and ``typing`` together take longer to import than Python
takes to start. Hence marshal, which is safe here: both ends are one user's processes on one interpreter.
"""

from __future__ import annotations

import _socket
import marshal
import os
import select
import sys
import time
from io import FileIO

TYPE_CHECKING = False
if TYPE_CHECKING:
    from collections.abc import Sequence
    from typing import Any

    Message = dict[str, Any]

# Ranks report while tests run, and a test may have replaced any of these.
_open, _read, _write, _close, _now = os.open, os.read, os.write, os.close, time.time

_HEADER = 8
_MAX_FDS = 253


def _frame(message: Message) -> bytes:
    body = marshal.dumps(message)
    return len(body).to_bytes(_HEADER, "big") + body


def append(path: str, message: Message) -> None:
    # Opened anew each time: user code may close descriptors, and NFS publishes on close.
    data, fd = _frame(message), _open(path, os.O_WRONLY | os.O_APPEND)
    try:
        while data:
            data = data[_write(fd, data) :]
    finally:
        _close(fd)


class Reader:
    """Gives each whole message of a file once."""

    def __init__(self, path: str) -> None:
        self.path = path
        self._offset = 0

    def read(self) -> list[Message]:
        with FileIO(self.path) as file:
            file.seek(self._offset)
            data = file.read()
        messages, start = [], 0
        while start + _HEADER <= len(data):
            end = start + _HEADER + int.from_bytes(data[start : start + _HEADER], "big")
            if end > len(data) or end == start + _HEADER:
                break
            messages.append(marshal.loads(data[start + _HEADER : end]))
            start = end
        self._offset += start
        return messages


def open_bell(path: str) -> int:
    return _open(path, os.O_RDWR | os.O_NONBLOCK)


def ring(path: str) -> None:
    """Wake whoever waits on this FIFO. It reaches no other machine, so readers there poll as well."""
    try:
        bell = open_bell(path)
        try:
            _write(bell, b"!")
        finally:
            _close(bell)
    except (BlockingIOError, FileNotFoundError):
        pass  # it has been rung enough, or the launch is over


def report(control: str, source: str, event: str, **facts: object) -> None:
    """Tell pytest something, as a rank (``rank-0``) or a keeper (``keeper-0``)."""
    append(f"{control}/{source}", {"event": event, "time": _now(), **facts})
    ring(f"{control}/bell")


def readable(fds: Sequence[int], timeout: float | None) -> list[int]:
    poller = select.poll()
    for fd in fds:
        poller.register(fd, select.POLLIN)
    return [fd for fd, _ in poller.poll(None if timeout is None else min(max(timeout, 0), 3600) * 1000)]


def read_some(fd: int) -> bytes:
    """What is there to read; nothing if the other end is gone."""
    try:
        return _read(fd, 4096)
    except OSError:
        return b""


def tell(fd: int, command: bytes) -> None:
    """Write a short command, unless the other end is gone."""
    try:
        os.write(fd, command)
    except OSError:
        return


def connect(path: str, patience: float) -> int:
    link, deadline = _socket.socket(_socket.AF_UNIX), time.monotonic() + patience
    while error := link.connect_ex(path):
        if time.monotonic() >= deadline:
            raise OSError(error, os.strerror(error), path)
        time.sleep(0.05)
    return link.detach()


def send(fd: int, message: Message, fds: Sequence[int] = ()) -> None:
    data, link = _frame(message), _socket.socket(fileno=fd)
    rights = b"".join(number.to_bytes(4, sys.byteorder) for number in fds)
    try:
        link.setblocking(True)
        link.sendmsg([data[:_HEADER]], [(_socket.SOL_SOCKET, _socket.SCM_RIGHTS, rights)] if fds else [])
        link.sendall(data[_HEADER:])
    finally:
        link.detach()


def receive(fd: int) -> tuple[Message, list[int]]:
    """The next message and the descriptors sent with it. Raises ``EOFError`` if the other end is gone."""
    link = _socket.socket(fileno=fd)
    try:
        link.setblocking(True)
        header, extras, _, _ = link.recvmsg(_HEADER, _socket.CMSG_SPACE(4 * _MAX_FDS), _socket.MSG_CMSG_CLOEXEC)
        body, size = b"", int.from_bytes(header, "big")
        while len(body) < size and (more := link.recv(size - len(body))):
            body += more
    except ConnectionError:
        raise EOFError from None
    finally:
        link.detach()
    return marshal.loads(body), [number for _, _, rights in extras for number in memoryview(rights).cast("i")]
