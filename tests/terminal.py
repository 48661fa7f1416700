"""A real pseudo-terminal, and a user who reads it and types."""

import fcntl
import os
import pty
import re
import select
import struct
import termios
import time

PATIENCE = 180


class Terminal:
    def __init__(self, project):
        self._ours, self._theirs = pty.openpty()
        fcntl.ioctl(self._theirs, termios.TIOCSWINSZ, struct.pack("HHHH", 40, 160, 0, 0))
        project.setenv("TERM", "xterm")
        project.setenv("PY_COLORS", "")  # pytester turns them off
        self.raw = b""
        self._read_up_to = 0

    @property
    def options(self):
        """For ``project.start`` or ``project.spawn``: it becomes the controlling terminal of that process."""
        streams = dict.fromkeys(["stdin", "stdout", "stderr"], self._theirs)
        return {**streams, "start_new_session": True, "preexec_fn": lambda: fcntl.ioctl(0, termios.TIOCSCTTY, 0)}

    @property
    def text(self):
        return re.sub(r"\x1b\[[\d;?]*[A-Za-z]|\r", "", self.raw.decode(errors="replace"))

    @property
    def modes(self):
        return termios.tcgetattr(self._theirs)

    def read(self, seconds=0.05):
        """What appears, as bytes, until nothing has for that long."""
        before = len(self.raw)
        while select.select([self._ours], [], [], seconds)[0]:
            self.raw += os.read(self._ours, 2**16)
            seconds = min(seconds, 0.01)
        return self.raw[before:]

    def expect(self, pattern):
        """Wait for the pattern after the last one that was found."""
        deadline = time.monotonic() + PATIENCE
        while True:
            match = re.compile(pattern).search(self.text, self._read_up_to)
            if match:
                self._read_up_to = match.end()
                return match
            assert time.monotonic() < deadline, f"no {pattern!r} in:\n{self.text}"
            self.read()

    def type(self, keys):
        os.write(self._ours, keys.encode())

    def finish(self, started):
        deadline = time.monotonic() + PATIENCE
        while started.process.poll() is None:
            assert time.monotonic() < deadline, f"it did not end:\n{self.text}"
            self.read()
        self.read()
        print(self.text)
        run = started.finish()
        run.out = self.text
        return run

    def hang_up(self):
        os.close(self._ours)
        self._ours = None

    def close(self):
        os.close(self._theirs)
        if self._ours is not None:
            self.hang_up()
