"""pytest's terminal: lending it to a rank's debugger, and doing without it once it has been closed."""

import os
import select
import stat
from collections.abc import Iterator
from contextlib import contextmanager, suppress


@contextmanager
def lent(device: str) -> Iterator[None]:
    """Afterwards the terminal's modes are as before, also if the debugger was killed while it edited a line.

    Meanwhile Ctrl-Z is off: it would stop only pytest, and the debugger would then read what is typed for the shell.
    A pytest in the background is stopped here until ``fg``, as is any program that sets those modes.
    """
    import termios

    terminal = os.open(device, os.O_RDWR | os.O_NOCTTY)
    try:
        termios.tcdrain(terminal)  # this is what waits for ``fg``; until then the modes are the shell's
        before = termios.tcgetattr(terminal)
        modes = termios.tcgetattr(terminal)
        special_keys = modes[-1]
        special_keys[termios.VSUSP] = os.fpathconf(terminal, "PC_VDISABLE")
        termios.tcsetattr(terminal, termios.TCSANOW, modes)
        try:
            yield
        finally:
            with suppress(termios.error):  # the terminal has been closed
                termios.tcsetattr(terminal, termios.TCSANOW, before)
    finally:
        os.close(terminal)


def discard_lost_output() -> None:
    """After a hang-up, let writes to the closed terminal, or to a ``tee`` that died with it, go nowhere.

    They would raise before any report is written. pytest keeps copies of its output's descriptors, so all are tried.
    """
    poller = select.poll()
    for name in os.listdir("/dev/fd"):
        poller.register(int(name), select.POLLERR)
    lost = [fd for fd, state in poller.poll(0) if state & select.POLLERR and not stat.S_ISSOCK(os.fstat(fd).st_mode)]
    with open(os.devnull, "r+b") as nothing:
        for fd in lost:
            os.dup2(nothing.fileno(), fd, os.get_inheritable(fd))
