"""The lock folder, through which every run on the machine shares its GPUs.

Layout, version 1 (see docs/guarantees.md):

``KEY.lock``
    An empty file. Whoever holds its exclusive ``flock`` holds the GPU or named lock. This alone decides.
``claim-ID.json``
    Says who holds, or waits for, which keys. It counts while its writer's ``flock`` on it lasts.

Anyone may put anything into the folder, so nothing there is followed, written to or trusted.
"""

import hashlib
import json
import os
import re
import stat
import time
import uuid
from collections.abc import Iterable, Mapping
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

from pytest_ortrocm.errors import InputError

with suppress(ImportError):  # Windows lacks them, and finds no GPU to lock
    import fcntl
    import pwd

DEFAULT_FOLDER = "/tmp/ortrocm-locks"
VERSION = 1
# A waiter renews its claim every second. One that stopped doing so (Ctrl-Z) must not keep GPUs idle.
WAITER_SILENCE = 10.0
_MAX_CLAIM_BYTES = 2**20


def named_key(name: str) -> str:
    digest = hashlib.sha256(name.encode(errors="backslashreplace")).hexdigest()[:12]
    return f"name-{re.sub(r'[^A-Za-z0-9]', '_', name)[:40]}-{digest}"


@dataclass(frozen=True)
class Claim:
    file: str
    waiting: bool
    keys: frozenset[str]
    since: float
    owner: str  # for people: the suite, user and process


@dataclass
class Hold:
    """Open files whose locks last until every process that has them has closed them."""

    fds: list[int]  # the claim comes last, so that whoever it wakes finds the locks free
    claim: Path

    def renew(self) -> None:
        os.utime(self.fds[-1])

    def release(self, *, passed_on: bool = False) -> None:
        """Close our copies. With ``passed_on`` another process still has them, so the claim stays."""
        while self.fds:
            if len(self.fds) == 1 and not passed_on:
                self.claim.unlink(missing_ok=True)
            os.close(self.fds.pop(0))


class LockFolder:
    def __init__(self, environ: Mapping[str, str]) -> None:
        self.path = Path(environ.get("ORTROCM_LOCK_DIR") or DEFAULT_FOLDER).absolute()

    def take(self, keys: Iterable[str], label: str) -> Hold | str:
        """Lock all the keys, or none: then the answer is the key that was busy."""
        keys = list(keys)
        fds: list[int] = []
        try:
            self._make()
            for key in keys:
                fds.append(self._open_lock(key))
                try:
                    fcntl.flock(fds[-1], fcntl.LOCK_EX | fcntl.LOCK_NB)
                except BlockingIOError:
                    return key
            hold = self.announce(keys, label, time.time(), waiting=False)
            hold.fds[:0], fds = fds, []
            return hold
        except OSError as error:
            raise InputError(
                f"cannot lock {error.filename or self.path}: {error.strerror}. Every user needs to write in that "
                "folder (mode 1777); ORTROCM_LOCK_DIR names another"
            ) from None
        finally:
            for fd in fds:
                os.close(fd)

    def announce(self, keys: Iterable[str], label: str, since: float, *, waiting: bool) -> Hold:
        self._make()
        claim = {"version": VERSION, "waiting": waiting, "keys": sorted(keys), "since": since}
        path = self.path / f"claim-{uuid.uuid4().hex}.json"
        return Hold([self._publish(path, json.dumps({**claim, "label": label, "pid": os.getpid()}), lock=True)], path)

    def claims(self, besides: Iterable[str] = ()) -> list[Claim]:
        """The claims in force. Our user's dead ones are removed on the way."""
        try:
            names = {name for name in os.listdir(self.path) if name.startswith("claim-")} - set(besides)
        except OSError:
            return []
        return [claim for claim in map(self._read, sorted(names)) if claim]

    def outlast(self, claim: Claim) -> None:
        """Block until the claim has ended."""
        with suppress(OSError), open(self._open(self.path / claim.file), "rb") as file:
            fcntl.flock(file, fcntl.LOCK_SH)

    def _make(self) -> None:
        if not self.path.is_dir():
            # Made under another name first, so that nobody meets it before it is open to all.
            draft = self.path.with_name(f".{self.path.name}-{uuid.uuid4().hex}")
            draft.mkdir(parents=True)
            draft.chmod(0o1777)
            try:
                if not self.path.is_dir():
                    draft.rename(self.path)
            except OSError:
                if not self.path.is_dir():
                    raise
            finally:
                with suppress(FileNotFoundError):
                    draft.rmdir()

    def _open(self, path: Path) -> int:
        fd = os.open(path, os.O_RDONLY | os.O_NOFOLLOW | os.O_NONBLOCK)
        if not stat.S_ISREG(os.fstat(fd).st_mode):
            os.close(fd)
            raise OSError(0, "Not a plain file", str(path))
        return fd

    def _open_lock(self, key: str) -> int:
        path = self.path / f"{key}.lock"
        if not os.path.lexists(path):
            with suppress(FileExistsError):
                os.close(self._publish(path, "", lock=False))
        fd = self._open(path)
        with suppress(OSError):
            os.utime(fd)  # keeps cleaners of /tmp away
        return fd

    def _publish(self, path: Path, text: str, *, lock: bool) -> int:
        """Make a file that is whole, readable by all and locked from the moment that it has its name."""
        draft = self.path / f".draft-{uuid.uuid4().hex}"
        fd = os.open(draft, os.O_WRONLY | os.O_CREAT | os.O_EXCL)
        try:
            os.fchmod(fd, 0o644 if lock else 0o666)
            os.write(fd, text.encode())
            if lock:
                fcntl.flock(fd, fcntl.LOCK_EX)
            os.link(draft, path)
        except OSError:
            os.close(fd)
            raise
        finally:
            draft.unlink()
        return fd

    def _read(self, name: str) -> Claim | None:
        try:
            with open(self._open(self.path / name), "rb") as file:
                with suppress(BlockingIOError):
                    fcntl.flock(file, fcntl.LOCK_SH | fcntl.LOCK_NB)
                    (self.path / name).unlink()
                    return None
                facts, status = json.loads(file.read(_MAX_CLAIM_BYTES)), os.fstat(file.fileno())
            if facts["waiting"] and time.time() - status.st_mtime > WAITER_SILENCE:
                return None
            label = "".join(filter(str.isprintable, str(facts["label"])[:200]))
            owner = f"{label} (user {_user(status.st_uid)}, pid {int(facts['pid'])})"
            return Claim(name, bool(facts["waiting"]), frozenset(map(str, facts["keys"])), float(facts["since"]), owner)
        except (OSError, ValueError, TypeError, KeyError, OverflowError, RecursionError):
            return None


def _user(uid: int) -> str:
    try:
        return pwd.getpwuid(uid).pw_name
    except KeyError:
        return str(uid)
