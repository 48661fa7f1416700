"""What a launch leaves in the temp folder and ``/dev/shm``, and removing it."""

import os
import shutil
from collections.abc import Iterable
from contextlib import suppress

from pytest_ortrocm.helpers.processes import descendants, read_proc

SHM = "/dev/shm"


class Litter:
    def __init__(self, folders: list[str], port: int) -> None:
        self._folders = folders
        self._older = _segments()
        self._mapped: set[str] = set()
        # DeepSpeed's CPU all-reduce never removes its buffers, and names them after the user, address and port.
        self._deepspeed = f"deepspeed_allreduce_buffer_{os.getuid()}_", f"_{port}_"

    def make_folders(self) -> None:
        for folder in self._folders:
            os.mkdir(folder, 0o700)

    def note_mappings(self) -> None:
        """Call this before ending processes: they will get no chance to remove the segments that they made."""
        if new := _segments() - self._older:
            self._mapped |= new & _mapped_by(descendants())

    def remove(self) -> None:
        for folder in self._folders:
            shutil.rmtree(folder, ignore_errors=True)
        present = _segments()
        if ours := self._mapped & present:
            ours -= _mapped_by(name for name in os.listdir("/proc") if name.isdigit())
        prefix, port = self._deepspeed
        for name in ours | {name for name in present if name.startswith(prefix) and port in name[len(prefix) :]}:
            with suppress(OSError):
                os.unlink(f"{SHM}/{name}")


def _segments() -> set[str]:
    return set(os.listdir(SHM)) if os.access(SHM, os.R_OK) else set()


def _mapped_by(pids: Iterable[int | str]) -> set[str]:
    lines = (line for pid in pids for line in read_proc(pid, "maps").splitlines() if SHM in line)
    return {line.partition(f"{SHM}/")[2] for line in lines}
