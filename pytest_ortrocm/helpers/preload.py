"""Importing ``preload`` in the warm parent, and making each fork of it behave like a fresh interpreter."""

from __future__ import annotations

import atexit
import fcntl
import importlib
import os
import random
import sys
import tempfile
import threading
import weakref
from collections import deque
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from importlib.machinery import PathFinder
from typing import TYPE_CHECKING, Any

from pytest_ortrocm.helpers import (
    frozen,
    program,
)
from pytest_ortrocm.helpers import supervisor as stub  # noqa: F401 - every fork needs them
from pytest_ortrocm.helpers.processes import descendants

if TYPE_CHECKING:
    from pytest_ortrocm.protocol.channel import Message


class Warmth:
    def __init__(self, recipe: Message) -> None:
        self.read: dict[str, str] = {}  # the watched variables that an import read, and the module that did
        self._random_state: Any = None
        before, path, modules, descriptors = dict(os.environ), list(sys.path), set(sys.modules), _open_files()
        atexit.register(frozen.unfreeze_if_needed)
        program.enter_path(recipe["path"])
        coverage = program.start_coverage(recipe["coverage"])
        with self._watching(recipe["watch"]):
            for name in recipe["modules"]:
                importlib.import_module(name)
        if coverage:
            coverage.stop()
            coverage.save()
        self._searched = set(sys.path)
        imported = sorted(name for name in sys.modules.keys() - modules if "." not in name)
        self._origins = {name: origin for name in imported if (origin := _origin(name))}
        self._files = _open_files() - descriptors
        if recipe["path"] in sys.path and recipe["path"] not in path:
            sys.path.remove(recipe["path"])
        self._changes = {name: value for name, value in os.environ.items() if before.get(name) != value}
        self._removed = set(before) - set(os.environ)
        # A temp folder made at import is shared by all the forks, so the first to exit must not remove it.
        for finalizer in list(weakref.finalize._registry):  # type: ignore[attr-defined]
            if (alive := finalizer.peek()) and isinstance(alive[0], tempfile.TemporaryDirectory):
                finalizer.detach()
        sys.stdout.flush()
        sys.stderr.flush()
        frozen.freeze()

    def refusal(self) -> str | None:
        """Why forks of this process would not behave like cold ranks, if that can be seen from here."""
        if threads := [thread.name for thread in threading.enumerate() if thread is not threading.main_thread()]:
            return f"an import started a thread ({threads[0]}), which a fork would lack"
        if descendants():
            return "an import started a process, which the ranks would share"
        if (mpi := sys.modules.get("mpi4py.MPI")) and mpi.Is_initialized():
            return "importing mpi4py.MPI starts MPI, which each rank must do itself"
        if (torch := sys.modules.get("torch")) and torch.cuda.is_initialized():
            return "an import started the GPU runtime, which does not survive a fork"
        return None

    def shadowed(self) -> str | None:
        """In a rank: the preloaded module that folders since put on ``sys.path`` would have supplied instead."""
        added = [folder for folder in sys.path if folder not in self._searched]
        for name, origin in self._origins.items() if added else ():
            spec = PathFinder.find_spec(name, added) and PathFinder.find_spec(name)
            if spec and spec.origin and os.path.realpath(spec.origin) != os.path.realpath(origin):
                return f"the preload took {name} from {origin}, but its tests would take it from {spec.origin}"
        return None

    def thaw(self) -> None:
        """Call this in a fork, once it has the environment that its cold twin would have started with."""
        os.environ.update(self._changes)
        for name in self._removed:
            os.environ.pop(name, None)
        tempfile.tempdir = None
        for fd in self._files:
            _reopen(fd)
        # Generators get new seeds, unless an import gave them one on purpose.
        if self._random_state:
            random.setstate(self._random_state)
        if (numpy := sys.modules.get("numpy.random")) and numpy.mtrand._rand._bit_generator._seed_seq is not None:
            numpy.seed()
        torch = sys.modules.get("torch")
        if not torch or torch.initial_seed() >= 2**32:
            seed = torch.default_generator.seed() if torch else random.SystemRandom().getrandbits(53)
            if set_seed := getattr(sys.modules.get("onnxruntime"), "set_seed", None):
                set_seed(seed % sys.maxsize)

    @contextmanager
    def _watching(self, names: list[str]) -> Iterator[None]:
        """Note which of ``names`` are read from the environment, and whether ``random`` is seeded."""
        plain: Any = type(os.environ)
        listed: deque[str] = deque()  # copying the environment reads every name in turn, and means nothing
        read, seeds, seed = self.read, [], random.seed

        class Watched(plain):  # type: ignore[misc]
            def __iter__(self) -> Iterator[str]:
                listed.clear()
                listed.extend(super().__iter__())
                return iter(list(listed))

            def __getitem__(self, name: str) -> Any:
                if listed and listed[0] == name:
                    listed.popleft()
                elif name in names:
                    read.setdefault(name, _importing())
                return super().__getitem__(name)

        def noted_seed(a: Any = None, version: int = 2) -> None:
            seeds.append(a)
            seed(a, version)

        os.environ.__class__, random.seed = Watched, noted_seed
        try:
            yield
        finally:
            os.environ.__class__, random.seed = plain, seed
        if seeds and seeds[-1] is not None:
            self._random_state = random.getstate()


def _origin(name: str) -> str | None:
    with suppress(AttributeError):  # read past a lazy module's own look-up, which would load it
        spec = object.__getattribute__(sys.modules[name], "__spec__")
        return spec.origin if spec.has_location else None
    return None


def _open_files() -> set[int]:
    return {int(fd) for fd in os.listdir("/proc/self/fd") if os.path.isfile(f"/proc/self/fd/{fd}")}


def _reopen(fd: int) -> None:
    """Give this fork a position of its own in a file that an import opened."""
    with suppress(OSError):
        own = os.open(f"/proc/self/fd/{fd}", fcntl.fcntl(fd, fcntl.F_GETFL) & ~(os.O_NOFOLLOW | os.O_TMPFILE))
        os.lseek(own, os.lseek(fd, 0, os.SEEK_CUR), os.SEEK_SET)
        os.dup2(own, fd, os.get_inheritable(fd))
        os.close(own)


def _importing() -> str:
    frame = sys._getframe()
    while frame.f_back and frame.f_code.co_name != "<module>":
        frame = frame.f_back
    return str(frame.f_globals.get("__name__"))
