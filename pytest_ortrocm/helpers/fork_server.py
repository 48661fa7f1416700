"""The process that forks a keeper for each launch: a bare interpreter, or a warm one that has imported ``preload``.

Its only way in is one end of a socket pair that pytest made, so nobody else can reach it, and it ends with pytest.
"""

import ctypes  # noqa: F401 - imported once here rather than in every keeper
import fcntl
import os
import signal
import traceback
from typing import NoReturn

from pytest_ortrocm.helpers.keeper import Keeper
from pytest_ortrocm.protocol import channel


def main(descriptor: str) -> NoReturn:
    link = int(descriptor)
    os.set_inheritable(link, False)
    signal.signal(signal.SIGINT, signal.default_int_handler)
    recipe, _ = channel.receive(link)
    warmth = None
    if recipe:
        from pytest_ortrocm.helpers.preload import Warmth

        # While an import runs, nothing reads the link; so have the kernel end us (SIGIO) if pytest goes away.
        fcntl.fcntl(link, fcntl.F_SETOWN, -os.getpgid(0))
        fcntl.fcntl(link, fcntl.F_SETFL, os.O_ASYNC)
        try:
            warmth = Warmth(recipe)
            verdict = {"refusal": warmth.refusal(), "read": warmth.read}
        except BaseException as error:
            traceback.print_exc()
            verdict = {"refusal": f"the preload failed with {type(error).__name__}: {error}"}
        fcntl.fcntl(link, fcntl.F_SETFL, 0)
        channel.send(link, verdict)
    on_child = signal.signal(signal.SIGCHLD, signal.SIG_IGN)
    while True:
        try:
            orders, fds = channel.receive(link)
        except EOFError:
            os.killpg(0, signal.SIGKILL)  # ourselves, and whatever an import started; keepers have left this group
        if not os.fork():
            break
        for fd in fds:
            os.close(fd)
    os.setsid()
    os.close(link)
    signal.signal(signal.SIGCHLD, on_child or signal.SIG_DFL)
    for standard, fd in enumerate(fds[:3]):
        os.dup2(fd, standard)
        os.close(fd)
    channel.tell(fds[3], b"!")
    Keeper(orders, fds[3], fds[4:], warmth).run()
