"""The fork servers of a run: a bare one, and a checked warm one for each ``preload`` and environment."""

import itertools
import logging
import threading
import time
from dataclasses import dataclass, field, replace
from pathlib import Path

from pytest_ortrocm.clock import CLOCK
from pytest_ortrocm.devices.amdsmi import cold_hint
from pytest_ortrocm.engine.settings import Settings
from pytest_ortrocm.engine.step import Limit, await_exit
from pytest_ortrocm.helpers.program import search_folder
from pytest_ortrocm.launch.fork_server import ForkServer, ForkServerUnfit
from pytest_ortrocm.launch.launch import Launch, LaunchSpec
from pytest_ortrocm.launch.launchers import LAUNCHERS
from pytest_ortrocm.launch.site import confined
from pytest_ortrocm.protocol.orders import Preload, Program
from pytest_ortrocm.spec.suite import MASKS

TRIAL_LIMIT = 45.0
MAX_WARM_SERVERS = 8
_LEAST_PRELOAD_LIMIT = 30.0  # the suite's time-out applies to the imports, within these two
_MOST_PRELOAD_LIMIT = 180.0

# A module that reads a variable while it is imported keeps the fork server's value.
# For these, that is right only in a rank that is alone.
_LONE_RANK = {"RANK": "0", "LOCAL_RANK": "0", "WORLD_SIZE": "1", "LOCAL_WORLD_SIZE": "1"}
# For these, only where no launcher sets them.
_FROM_LAUNCHERS = (
    *(f"OMPI_COMM_WORLD_{name}" for name in ("RANK", "SIZE", "LOCAL_RANK", "LOCAL_SIZE")),
    *("PMI_RANK", "PMI_SIZE", "LOCAL_SIZE", "GROUP_RANK", "TORCHELASTIC_RUN_ID"),
)
# For these, never.
_PER_LAUNCH = ("MASTER_ADDR", "MASTER_PORT", "ORTROCM_DEVICES", "ORTROCM_OUTPUT_DIR")

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class Recipe:
    """All that an import could depend on. Launches with equal recipes share a warm server."""

    modules: tuple[str, ...]
    path: str | None
    cwd: str
    env: frozenset[tuple[str, str]]
    backend: str
    gpus: int  # on real GPUs, an import may remember how many there are
    has_rank_variables: bool

    @classmethod
    def of(cls, spec: LaunchSpec) -> "Recipe":
        modules = (*spec.suite.preload, "pytest") if spec.pytest else spec.suite.preload
        path = search_folder(spec.program.words, spec.suite.cwd)
        gpus = 0 if spec.backend == "cpu" else len(_seen_by_a_rank(spec).gpus)
        has_rank_variables = LAUNCHERS[spec.suite.launcher].gives_rank_variables
        return cls(modules, path, spec.suite.cwd, frozenset(spec.env.items()), spec.backend, gpus, has_rank_variables)


def _seen_by_a_rank(spec: LaunchSpec) -> LaunchSpec:
    return replace(spec, gpus=spec.gpus[:1]) if spec.folded else spec


@dataclass
class _Slot:
    """The place of one warm server. Its lock is held while the server warms up or starts a launch."""

    lock: threading.Lock = field(default_factory=threading.Lock)
    server: ForkServer | None = None
    env: dict[str, str] = field(default_factory=dict)  # what the imports saw
    read: dict[str, str] = field(default_factory=dict)  # see ``events.Preloaded``


class ForkServers:
    """Starts each launch from a suitable fork server, and makes that server if need be. Any thread may use it."""

    def __init__(self, settings: Settings, folder: Path) -> None:
        self._settings = settings
        self._folder = folder
        self._lock = threading.Lock()
        self._bare: ForkServer | None = None
        self._slots: dict[Recipe, _Slot] = {}  # the most recently used comes last
        self._refusals: dict[Recipe, str] = {}  # by recipe without its GPU count
        self._trying: dict[Recipe, threading.Lock] = {}  # the same; held until a recipe has first been tried
        self._numbers = itertools.count(1)

    def start_cold(self, launch: Launch) -> None:
        try:
            launch.start(self._bare_server())
        except ForkServerUnfit:  # it was killed, and a new one may serve
            launch.start(self._bare_server())

    def _bare_server(self) -> ForkServer:
        with self._lock:
            if self._bare is None or not self._bare.alive:
                self._bare = ForkServer(self._settings.environ, self._folder / "parent.log")
            return self._bare

    def start_warm(self, launch: Launch) -> None:
        """Raises ``ForkServerUnfit``, with the reason, if the launch must start cold."""
        recipe = Recipe.of(launch.spec)
        slot = self._slot(recipe)
        with slot.lock:
            warm_up_seconds = 0.0
            if not slot.server:
                since = time.monotonic()
                self._warm_up_unless_refused(slot, recipe, launch)
                warm_up_seconds = time.monotonic() - since
            assert slot.server
            _check_reads(slot, launch.spec)
            launch.start(slot.server)
            launch.record.start -= warm_up_seconds

    def _slot(self, recipe: Recipe) -> _Slot:
        with self._lock:
            slot = self._slots.pop(recipe, _Slot())
            spare = [other for other, old in self._slots.items() if old.server and not old.lock.locked()]
            for other in spare[: 1 - MAX_WARM_SERVERS]:
                _close(self._slots.pop(other), patience=0)
            self._slots[recipe] = slot
            return slot

    def _warm_up_unless_refused(self, slot: _Slot, recipe: Recipe, launch: Launch) -> None:
        """A preload that is unfit with one number of GPUs is unfit with any, so the first try decides for all."""
        any_count = replace(recipe, gpus=0)
        with self._lock:
            trying = self._trying.setdefault(any_count, threading.Lock())
        with trying:
            if any_count in self._refusals:
                raise ForkServerUnfit(self._refusals[any_count])
            folder = self._folder / f"warm-parent-{next(self._numbers)}"
            try:
                self._warm_up(slot, recipe, launch, folder)
            except ForkServerUnfit as refusal:
                _close(slot, patience=0)
                self._refusals[any_count] = f"{refusal} (see {folder})"
                raise ForkServerUnfit(self._refusals[any_count]) from None

    def _warm_up(self, slot: _Slot, recipe: Recipe, launch: Launch, folder: Path) -> None:
        """This runs under the lease of the launch that first needs the server, which sees no other GPU."""
        spec = _seen_by_a_rank(launch.spec)
        log.debug("%s: preloading %s, with logs in %s", spec.label, ", ".join(recipe.modules), folder)
        folder.mkdir()
        env = confined(spec.env, spec.backend, spec.gpus)
        env |= {"ORTROCM_BACKEND": spec.backend, "TMPDIR": str(folder)}
        env["PYTORCH_NVML_BASED_CUDA_CHECK"] = "1"  # torch then counts GPUs without starting the runtime
        if recipe.has_rank_variables:
            env |= _LONE_RANK
        slot.env = env
        watch = (*MASKS, *_LONE_RANK, *_FROM_LAUNCHERS, *_PER_LAUNCH)
        preload = Preload(modules=list(recipe.modules), path=recipe.path, watch=watch, coverage=spec.options.coverage)
        timeout = spec.suite.timeout or spec.suite.case_timeout or _MOST_PRELOAD_LIMIT
        slot.server = ForkServer(env, folder / "parent.log", recipe.cwd, preload)
        limit = min(max(timeout, _LEAST_PRELOAD_LIMIT), _MOST_PRELOAD_LIMIT)
        slot.read = slot.server.await_preload(limit, launch.cancelled)
        _try_a_fork(slot.server, launch, folder / "trial")

    def close(self) -> None:
        """After a keeper was killed, this also waits while its server ends that launch's processes."""
        patience = self._settings.options.grace + 2
        for slot in [*self._slots.values(), _Slot(server=self._bare)]:
            _close(slot, patience)


def _close(slot: _Slot, patience: float) -> None:
    if slot.server:
        slot.server.close(patience)
        slot.server = None


def _check_reads(slot: _Slot, spec: LaunchSpec) -> None:
    for name, module in slot.read.items():
        if name in MASKS:
            differs = confined(spec.env, spec.backend, spec.gpus).get(name) != slot.env.get(name)
        elif name in _LONE_RANK:
            differs = spec.ranks > 1
        elif name in _FROM_LAUNCHERS:
            differs = LAUNCHERS[spec.suite.launcher].starts_ranks
        else:
            differs = True
        if differs:
            raise ForkServerUnfit(f"{module} reads {name} when it is imported, and each rank needs its own")


def _try_a_fork(server: ForkServer, waiting: Launch, folder: Path) -> None:
    """Raises ``ForkServerUnfit`` unless a throwaway fork can compute on one of the waiting launch's GPUs."""
    spec = replace(
        waiting.spec,
        suite=replace(waiting.spec.suite, launcher="direct"),
        program=Program(words=["-c", "from pytest_ortrocm.helpers.trial_fork import main; main()"], python=True),
        folder=folder,
        options=waiting.spec.options.replace(passthrough=False, terminal="", post_mortem=False, trace=False),
        gpus=waiting.spec.gpus[-1:],
        folded=False,
        memory_cap=0,
        pytest=None,
    )
    trial = Launch(spec, waiting.cancelled)
    limit = Limit(CLOCK.now() + TRIAL_LIMIT, f"no answer within {TRIAL_LIMIT:g} s")
    try:
        trial.start(server)
        problem = await_exit(trial, lambda: limit)
    finally:
        trial.close()
    if trial.outlived:  # it still has the GPUs, so a cold launch must not follow it there
        waiting.outlived = True
        waiting.stuck = trial.stuck
        waiting.faults += trial.faults
    if problem:
        reasons = [f"a trial fork failed: {problem.message}", cold_hint(spec.backend)]
        raise ForkServerUnfit("; ".join(filter(None, reasons)))
