"""Being responsible for a tree of processes. Like ``channel``, this must be quick to import."""

from __future__ import annotations

import os
import time

from pytest_ortrocm.protocol import channel

TYPE_CHECKING = False
if TYPE_CHECKING:
    import signal
    from collections.abc import Callable
else:
    import _signal as signal

DUMP, STOP = b"d", b"s"  # the commands that go from pytest to a keeper, and on to its ranks' supervisors
DUMP_SIGNAL = 34 + 9  # a real-time signal, because training code has uses for SIGUSR1 and SIGUSR2
if os.name == "posix":  # elsewhere this is imported, but never used
    ENDING_SIGNALS = (signal.SIGTERM, signal.SIGINT, signal.SIGHUP)
    IGNORED_BY_PYTHON = (signal.SIGPIPE, signal.SIGXFSZ)
_PR_SET_CHILD_SUBREAPER = 36
_KILL_PATIENCE = 10.0  # freeing a GPU's memory can take seconds


def adopt_orphans() -> None:
    """Stay the ancestor of every descendant, even of one that calls setsid and outlives its parent."""
    import ctypes

    if ctypes.CDLL(None, use_errno=True).prctl(_PR_SET_CHILD_SUBREAPER, *map(ctypes.c_ulong, (1, 0, 0, 0))):
        raise OSError(ctypes.get_errno(), "cannot become a child subreaper")


def read_proc(pid: int | str, name: str) -> str:
    try:
        with open(f"/proc/{pid}/{name}", "rb") as file:
            return os.fsdecode(file.read())
    except OSError:
        return ""


def descendants() -> list[int]:
    children: dict[int, list[int]] = {}
    for name in filter(str.isdigit, os.listdir("/proc")):
        if status := read_proc(name, "stat"):
            children.setdefault(int(status.rpartition(")")[2].split()[1]), []).append(int(name))
    found = [os.getpid()]
    for pid in found:
        found += children.pop(pid, [])
    return found[1:]


def send_signal(pid: int, number: int) -> None:
    try:
        os.kill(pid, number)
    except (ProcessLookupError, PermissionError):
        return


def catches(pid: int, number: int) -> bool:
    caught = read_proc(pid, "status").partition("SigCgt:")[2].split()
    return bool(caught and int(caught[0], 16) >> (number - 1) & 1)


class Family:
    """This process's children: wakes on their exits, and on the signals that ask it to end."""

    def __init__(self) -> None:
        self.statuses: dict[int, int] = {}  # by process id; negative for a signal
        self.told_to_end = False
        self._wake, self._wake_end = os.pipe2(os.O_NONBLOCK | os.O_CLOEXEC)
        self._old_wake = signal.set_wakeup_fd(self._wake_end, warn_on_full_buffer=False)
        self._old = {number: signal.signal(number, self._note) for number in (signal.SIGCHLD, *ENDING_SIGNALS)}

    def _note(self, number: int, _frame: object) -> None:
        self.told_to_end |= number != signal.SIGCHLD

    def fork(self) -> int:
        """Fork. In the child, signals are handled as they were before this object was made."""
        mask = signal.pthread_sigmask(signal.SIG_BLOCK, self._old)
        if not (pid := os.fork()):
            for number, handler in self._old.items():
                signal.signal(number, signal.SIG_DFL if handler is None else handler)
            signal.set_wakeup_fd(self._old_wake)
            os.close(self._wake)
            os.close(self._wake_end)
        signal.pthread_sigmask(signal.SIG_SETMASK, mask)
        return pid

    def wait(self, fds: list[int], timeout: float | None = None) -> list[int]:
        """Wait for a signal, or for one of ``fds``, and return those that can be read."""
        ready = channel.readable([self._wake, *fds], timeout)
        if self._wake in ready:
            ready.remove(self._wake)
            channel.read_some(self._wake)
        self.reap()
        return ready

    def reap(self) -> bool:
        """Collect the children that have exited, and say whether any is left."""
        try:
            while (child := os.waitpid(-1, os.WNOHANG))[0]:
                self.statuses[child[0]] = os.waitstatus_to_exitcode(child[1])
        except ChildProcessError:
            return False
        return True

    def end(self, grace: float, stuck: Callable[[list[int]], object] | None = None) -> None:
        """Return only when every descendant is gone. ``stuck`` hears once of those that outlive SIGKILL."""
        if not self.reap():
            return
        for pid in descendants():
            send_signal(pid, signal.SIGTERM)
            send_signal(pid, signal.SIGCONT)
        deadline = time.monotonic() + grace
        while self.reap() and (left := deadline - time.monotonic()) > 0:
            self.wait([], left)
        while self.reap():
            survivors = descendants()
            for pid in survivors:
                send_signal(pid, signal.SIGKILL)
            if stuck and time.monotonic() > deadline + _KILL_PATIENCE:
                stuck(survivors)
                stuck = None
            self.wait([], 0.5)


def replace_environment(env: dict[str, str]) -> None:
    for name in set(os.environ) - set(env):
        del os.environ[name]
    os.environ.update(env)
