"""The GPUs that a run may use, and whether a suite can run on them. This is decided before anything starts."""

from collections import Counter
from collections.abc import Collection
from dataclasses import dataclass
from fnmatch import fnmatchcase

from pytest_ortrocm.devices.gpu import Gpu
from pytest_ortrocm.devices.inventory import EMULATED, Inventory, describe
from pytest_ortrocm.schedule.policy import choose
from pytest_ortrocm.spec.suite import Suite
from pytest_ortrocm.words import count


class Skip(Exception):
    """The suite cannot run here. ``want`` names what is lacking; None means that the user chose this."""

    def __init__(self, reason: str, want: str | None) -> None:
        super().__init__(reason)
        self.reason = reason
        self.want = want


@dataclass(frozen=True)
class Placement:
    gpus: int
    eligible: tuple[Gpu, ...]
    sku: str


def choose_pool(inventory: Inventory, cap: int | None, busy: Collection[str]) -> tuple[Gpu, ...]:
    """The at most ``cap`` GPUs that a run keeps to: idle ones if there are enough, and in few XGMI groups."""
    visible = inventory.visible
    if cap is None or cap >= len(visible):
        return visible
    usual = Counter(gpu.sku for gpu in visible).most_common(1)[0][0]
    alike = [gpu for gpu in visible if gpu.sku == usual]
    choices = ([gpu for gpu in alike if gpu.key not in busy], alike, visible)
    return choose(next(gpus for gpus in choices if len(gpus) >= cap), cap)


@dataclass(frozen=True)
class Supply:
    inventory: Inventory
    pool: tuple[Gpu, ...]
    cap: int | None = None  # --rocm-gpus
    given_sku: str | None = None

    @property
    def archs(self) -> set[str]:
        return {gpu.arch for gpu in self.pool}

    def header(self) -> list[str]:
        """The lines that tell the user what the run has to work with."""
        inventory, pool = self.inventory, self.pool
        if inventory.emulated:
            line = f"{count(len(inventory.gpus))} emulated on the CPU"
        else:
            line = f"{describe(inventory.gpus)}, {inventory.backend}" if inventory.gpus else "no GPU was found"
        line += f"; {inventory.supply}" * (len(inventory.visible) < len(inventory.gpus))
        line += f"; using {','.join(str(gpu.index) for gpu in pool)}" * (0 < len(pool) < len(inventory.gpus))
        if self.cap is not None and self.cap > len(pool):
            line += f"; --rocm-gpus={self.cap} asked for more than the {len(pool)} visible"
        ignored = f"--rocm-sku={self.given_sku} does not apply: an emulated run has baselines of its own"
        return [line, *inventory.losses, *[ignored] * bool(inventory.emulated and self.given_sku)]

    def sku(self, gpus: Collection[Gpu]) -> str:
        if self.inventory.emulated:
            return EMULATED
        return self.given_sku or (Counter(gpu.sku for gpu in gpus).most_common(1)[0][0] if gpus else "cpu")

    def place(self, suite: Suite, *, one_model: bool = False) -> Placement:
        """Raises ``Skip``. With ``one_model``, the suite's vars or baselines depend on which GPUs it gets."""
        least = suite.least_gpus
        needs = f"needs {'at least ' * (suite.gpus == 'all')}{count(least)}"
        if self.cap is not None and least > self.cap:
            raise Skip(f"{needs}; --rocm-gpus={self.cap} allows {self.cap}", None)
        return self._place(suite, needs, one_model)

    def _place(self, suite: Suite, needs: str, one_model: bool) -> Placement:
        least = suite.least_gpus
        if suite.nodes > 1:
            raise Skip(f"needs {suite.nodes} nodes; run it on a cluster with --rocm-slurm", "GPUs")
        if not least:
            return Placement(0, (), self.sku(self.pool))
        eligible = [gpu for gpu in self.pool if has_arch(gpu.arch, suite.arch)]
        if len(eligible) < least and self.pool and (not eligible or len(self.pool) >= least):
            raise Skip(f"{needs} of arch {' or '.join(suite.arch)}; this run has {describe(self.pool)}", None)
        if len(eligible) < least:
            raise Skip(f"{needs}; {self.inventory.supply}", "GPUs")
        if suite.min_vram:
            eligible = [gpu for gpu in eligible if has_memory(gpu, suite.min_vram)]
            if len(eligible) < least:
                unknown = ", whose memory is unknown" * all(gpu.vram is None for gpu in self.pool)
                size = f"{suite.min_vram / 2**30:.4g} GiB"
                raise Skip(f"{needs} with min_vram {size}; this run has {describe(self.pool)}{unknown}", "GPUs")
        if one_model:
            model = Counter(gpu.sku for gpu in eligible).most_common(1)[0][0]
            eligible = [gpu for gpu in eligible if gpu.sku == model]
            if len(eligible) < least:
                raise Skip(f"{needs} of one model; this run has {describe(self.pool)}", "GPUs")
        return Placement(len(eligible) if suite.gpus == "all" else least, tuple(eligible), self.sku(eligible))

    def at_once(self, placement: Placement) -> int:
        """How many such launches have GPUs at the same time."""
        return len(placement.eligible) // placement.gpus


def has_arch(arch: str, patterns: Collection[str]) -> bool:
    return not patterns or any(fnmatchcase(arch, pattern.lower()) for pattern in patterns)


def has_memory(gpu: Gpu, least: int) -> bool:
    return max(gpu.vram or 0, (gpu.nominal_gib or 0) * 2**30) >= least
