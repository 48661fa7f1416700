"""The processes that hold a GPU's memory."""

import os
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

with suppress(ImportError):  # Windows lacks it, and finds no GPU to hold
    import pwd

_HOST_PID_NAMESPACE = "pid:[4026531836]"  # the kernel's PROC_PID_INIT_INO


@dataclass(frozen=True)
class Holder:
    """A process with memory on a GPU. It has a user and a command only if its pid is valid in our namespace."""

    pid: int
    bytes: int | None
    user: str | None = None
    command: str | None = None  # the program's name alone, because arguments may be secret

    def __str__(self) -> str:
        if self.command is None:
            return f"pid {self.pid} of the host"
        return f"{self.command} (user {self.user}, pid {self.pid})"


def identify(pid: int, size: int | None, proc: Path = Path("/proc")) -> Holder:
    """Drivers give the host's pids. In a container, the process with that number here may be a stranger."""
    folder = proc / str(pid)
    try:
        if os.readlink(proc / "self/ns/pid") != _HOST_PID_NAMESPACE and not _has_gpu_open(folder):
            return Holder(pid, size)
        name = (folder / "comm").read_text(errors="replace")
        return Holder(pid, size, user_name(folder.stat().st_uid), "".join(filter(str.isprintable, name)))
    except OSError:
        return Holder(pid, size)


def _has_gpu_open(process: Path) -> bool:
    for link in (process / "fd").iterdir():
        with suppress(FileNotFoundError):  # it was closed meanwhile
            if os.readlink(link).endswith(("/dev/kfd", "/dev/nvidiactl")):
                return True
    return False


def user_name(uid: int) -> str:
    try:
        return pwd.getpwuid(uid).pw_name
    except KeyError:
        return str(uid)
