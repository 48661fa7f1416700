"""GPU memory: when a GPU counts as filled by others, and what a launch with a budget reserves."""

import math
from collections.abc import Mapping
from dataclasses import dataclass, field, replace

from pytest_ortrocm.devices.gpu import Gpu
from pytest_ortrocm.devices.inventory import describe
from pytest_ortrocm.devices.readings import GpuState
from pytest_ortrocm.schedule.policy import Limits
from pytest_ortrocm.schedule.supply import Placement, Skip, Supply, has_memory, needs
from pytest_ortrocm.spec.suite import Suite
from pytest_ortrocm.words import size

CONTEXT_BYTES = 2**30  # for each process: the runtime's own memory, which torch's cap does not count
MOST_PARTS_ON_A_GPU = 8  # of one batch; processes take turns on a GPU, and on an H100 16 were slower than 8
_NOISE_SHARE = 0.05
_NOISE_BYTES = 2**29


def is_filled(gpu: Gpu, used: int | None) -> bool:
    return GpuState(used, gpu.vram).filled


def noise(gpu: Gpu) -> float:
    """The bytes by which the memory in use may differ between idle moments, as it does under a desktop."""
    return max(_NOISE_BYTES, _NOISE_SHARE * (gpu.vram or 0))


@dataclass(frozen=True)
class Demand:
    """What a job asks of this machine's GPUs."""

    gpus: int
    folded: bool = False
    reserved: int = 0  # bytes on each GPU, if it shares them
    cap: int = 0  # bytes that torch may take on a GPU in each rank


def with_budget(demand: Demand, suite: Suite, placement: Placement) -> Demand:
    """``vram`` is for each GPU as the suite sees them, and the ranks on that GPU divide it."""
    if not (suite.vram and placement.gpus):
        return demand
    ranks = suite.ranks_on(placement.gpus)
    cap = suite.vram // math.ceil(ranks / placement.gpus)
    if not demand.gpus or suite.exclusive:
        return replace(demand, cap=cap)
    processes = math.ceil(ranks / demand.gpus)
    if suite.launcher == "self":
        processes += 1  # the program, besides the rank that it starts on each GPU
    budget = suite.vram * math.ceil(placement.gpus / demand.gpus)
    return replace(demand, reserved=budget + processes * CONTEXT_BYTES, cap=cap)


@dataclass(frozen=True)
class LocalSupply(Supply):
    """This machine's GPUs, with what is known of their memory."""

    filled: Mapping[str, str] = field(default_factory=dict)  # by key: how much others were using at the start
    used: Mapping[str, int | None] = field(default_factory=dict)  # by key: the bytes in use at the start

    def header(self) -> list[str]:
        filled = [gpu for gpu in self.inventory.visible if gpu.key in self.filled]
        notes = [f"GPU {gpu.index} has {self.filled[gpu.key]}; it is leased only if no other will do" for gpu in filled]
        return [*super().header(), *notes]

    def _with_memory(self, suite: Suite, gpus: list[Gpu]) -> list[Gpu]:
        gpus = super()._with_memory(suite, gpus)
        if not suite.vram:
            return gpus
        large = [gpu for gpu in gpus if gpu.vram is None or has_memory(gpu, suite.vram)]
        if len(large) >= suite.least_gpus:
            return large
        largest = max(gpu.vram or 0 for gpu in gpus)
        found = f"this run has {describe(self.pool)}" if large else f"the largest here has {size(largest)}"
        raise Skip(f"{needs(suite)} with vram {size(suite.vram)}; {found}", "GPUs")

    def _place(self, suite: Suite, one_model: bool, one_arch: bool) -> Placement:
        placement = super()._place(suite, one_model, one_arch)
        if suite.gpus != "all":
            return placement
        eligible = placement.eligible
        clean = tuple(gpu for gpu in eligible if gpu.key not in self.filled)
        if len(clean) >= suite.min_gpus:
            eligible = clean
        return replace(placement, gpus=len(eligible), eligible=eligible)

    def demand(self, suite: Suite, placement: Placement) -> Demand:
        return with_budget(Demand(placement.gpus), suite, placement)


def demand_of(supply: Supply, suite: Suite, placement: Placement) -> Demand:
    """A cluster allocates its GPUs itself, so a job asks this machine for none."""
    if isinstance(supply, LocalSupply):
        return supply.demand(suite, placement)
    return with_budget(Demand(0), suite, placement)


def launches_at_once(supply: Supply, limits: Limits, suite: Suite, placement: Placement) -> int:
    """How many launches of the suite could run at the same time."""
    if not placement.gpus:
        return int(min(limits.cpu_launches, limits.launches))
    side_by_side = supply.at_once(placement)
    demand = demand_of(supply, suite, placement)
    most: float = side_by_side
    if demand.reserved:
        smallest = min(gpu.vram or 0 for gpu in placement.eligible)
        on_each = MOST_PARTS_ON_A_GPU if supply.inventory.emulated else smallest // demand.reserved
        by_memory = side_by_side * min(on_each, MOST_PARTS_ON_A_GPU)
        most = max(side_by_side, min(by_memory, limits.sharing_ranks / suite.ranks_on(placement.gpus)))
    return int(min(most, limits.launches))
