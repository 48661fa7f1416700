"""The parents of a run: a bare one, and a checked warm one for each ``preload`` and environment."""

import itertools
import threading
import time
from collections.abc import Hashable
from dataclasses import dataclass, field, replace

from pytest_ortrocm.engine.settings import Settings
from pytest_ortrocm.engine.step import Limit, await_exit
from pytest_ortrocm.helpers.program import search_folder
from pytest_ortrocm.launch.fork_server import Parent, ParentGone
from pytest_ortrocm.launch.launch import Launch, Program, Setup
from pytest_ortrocm.launch.site import confined

PROBE_LIMIT = 45.0
MAX_PARENTS = 8
# A module that reads one of these at import keeps the parent's value. That is right only for a rank that is alone,
_LONE_RANK = {"RANK": "0", "LOCAL_RANK": "0", "WORLD_SIZE": "1", "LOCAL_WORLD_SIZE": "1"}
# or only where no launcher sets it,
_FROM_LAUNCHERS = (
    *(f"OMPI_COMM_WORLD_{name}" for name in ("RANK", "SIZE", "LOCAL_RANK", "LOCAL_SIZE")),
    *("PMI_RANK", "PMI_SIZE", "LOCAL_SIZE", "GROUP_RANK", "TORCHELASTIC_RUN_ID"),
)
# or never.
_PER_LAUNCH = ("MASTER_ADDR", "MASTER_PORT", "ORTROCM_DEVICES", "ORTROCM_OUTPUT_DIR")


@dataclass
class _Slot:
    lock: threading.Lock = field(default_factory=threading.Lock)
    parent: Parent | None = None
    refusal: str = ""
    read: dict[str, str] = field(default_factory=dict)


class Parents:
    def __init__(self, settings: Settings) -> None:
        self.settings = settings
        self._lock = threading.Lock()
        self._bare: Parent | None = None
        self._slots: dict[Hashable, _Slot] = {}  # the most recently used comes last
        self._numbers = itertools.count(1)

    def start_cold(self, launch: Launch) -> None:
        for last_try in (False, True):
            with self._lock:
                if self._bare is None or not self._bare.alive:
                    self._bare = Parent(self.settings.environ, self.settings.folder / "parent.log")
                parent = self._bare
            try:
                return launch.start(parent)
            except ParentGone:
                parent.close()
                if last_try:
                    raise
        return None

    def start_warm(self, launch: Launch, preload: tuple[str, ...], limit: float) -> None:
        """Raises ``ParentGone``, with the reason, if the launch must start cold."""
        setup = launch.setup
        words = list(setup.program.words)
        modules = (*preload, "pytest") if ["-m", "pytest"] in (words[:2], words[1:3]) else preload
        path = search_folder(words, setup.cwd)
        # On real GPUs an import may remember how many there are.
        width = 0 if setup.backend == "cpu" else len(setup.gpus)
        key = (modules, path, setup.cwd, setup.backend, width, frozenset(setup.env.items()))
        with self._lock:
            slot = self._slots[key] = self._slots.pop(key, _Slot())
            spare = [old for old, other in self._slots.items() if other.parent and not other.lock.locked()]
            evicted = [self._slots.pop(old) for old in spare[:-MAX_PARENTS]]
        self._close(evicted)
        with slot.lock:
            if not (slot.parent or slot.refusal):
                since = time.monotonic()
                self._warm_up(slot, launch, modules, path, limit)
                launch.warm_up = time.monotonic() - since
            if not slot.parent or slot.refusal:
                raise ParentGone(slot.refusal)
            for name, module in slot.read.items():
                if name in _PER_LAUNCH or (setup.ranks > 1 if name in _LONE_RANK else setup.launcher != "direct"):
                    raise ParentGone(f"{module} reads {name} when it is imported, and each rank needs its own")
            launch.start(slot.parent)

    def _warm_up(self, slot: _Slot, launch: Launch, modules: tuple[str, ...], path: str | None, limit: float) -> None:
        """Runs under the lease of the launch that first needs the parent, which sees no other GPU."""
        setup = launch.setup
        folder = self.settings.folder / f"warm-parent-{next(self._numbers)}"
        folder.mkdir()
        env = confined(setup.env, setup.backend, setup.gpus) | _LONE_RANK | {"ORTROCM_BACKEND": setup.backend}
        # With this, torch counts GPUs without starting the runtime, which a fork could not use.
        env |= {"TMPDIR": str(folder), "PYTORCH_NVML_BASED_CUDA_CHECK": "1"}
        watch = [*_LONE_RANK, *_FROM_LAUNCHERS, *_PER_LAUNCH]
        recipe = {"modules": modules, "path": path, "watch": watch, "coverage": self.settings.coverage}
        try:
            slot.parent = Parent(env, folder / "parent.log", setup.cwd, recipe)
            slot.read = slot.parent.await_preload(limit, launch.cancelled)
            program = Program(["-c", "from pytest_ortrocm.helpers.trial_fork import main; main()"], python=True)
            probe = replace(setup, program=program, folder=folder / "probe", launcher="direct", ranks=1, extras={})
            _probe(slot.parent, replace(probe, gpus=setup.gpus[-1:], stream=None, passthrough=False), launch)
        except ParentGone as refusal:
            slot.refusal = f"{refusal} (see {folder})"
            self._close([slot])

    def close(self) -> None:
        self._close([*self._slots.values(), _Slot(parent=self._bare)])

    @staticmethod
    def _close(slots: list[_Slot]) -> None:
        for slot in slots:
            if slot.parent:
                slot.parent.close()
                slot.parent = None


def _probe(parent: Parent, setup: Setup, waiting: Launch) -> None:
    launch = Launch(setup, waiting.cancelled)
    limit = Limit(time.monotonic() + PROBE_LIMIT, f"no answer within {PROBE_LIMIT:g} s")
    try:
        launch.start(parent)
        problem = await_exit(launch, lambda: limit)
    finally:
        launch.close()
    if launch.held_on:  # it still has the GPUs, so a cold launch must not follow it there
        waiting.held_on, waiting.stuck = True, launch.stuck
        waiting.faults += launch.faults
    if problem:
        raise ParentGone(f"a trial fork failed: {problem.message}")
