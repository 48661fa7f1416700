"""``--rocm-fold``: pretending that there are more GPUs, and putting them on the real ones."""

from dataclasses import dataclass, replace

from pytest_ortrocm.schedule.memory import Demand, LocalSupply, with_budget
from pytest_ortrocm.schedule.supply import Placement, Skip, needs
from pytest_ortrocm.spec.suite import Suite
from pytest_ortrocm.words import count


@dataclass(frozen=True)
class FoldedSupply(LocalSupply):
    """A launch leases as many real GPUs as it can use, and each of its ranks sees one of them."""

    pretended: int = 1

    def header(self) -> list[str]:
        if not self.pool:
            return super().header()
        return [*super().header(), f"{count(self.pretended)} folded onto {self.size}"]

    def _place(self, suite: Suite, one_model: bool, one_arch: bool) -> Placement:
        if not suite.least_gpus or not self.pool:
            return super()._place(suite, one_model, one_arch)
        if suite.least_gpus > self.pretended:
            raise Skip(f"{needs(suite)}; --rocm-fold provides {self.pretended}", "GPUs")
        real = super()._place(replace(suite, gpus="all", min_gpus=1), one_model, one_arch=True)
        wanted = self.pretended if suite.gpus == "all" else suite.least_gpus
        if _folds(suite, wanted):
            return replace(real, gpus=wanted)
        if real.gpus < suite.least_gpus:
            reason = f"{needs(suite)}, several of them in one process, which --rocm-fold cannot give"
            raise Skip(f"{reason}: this run has {count(real.gpus, 'real GPU')}", "GPUs")
        return replace(real, gpus=min(wanted, real.gpus))

    def demand(self, suite: Suite, placement: Placement) -> Demand:
        folded = placement.gpus > 1 and _folds(suite, placement.gpus)
        return with_budget(Demand(min(placement.gpus, len(placement.eligible)), folded), suite, placement)

    def at_once(self, placement: Placement) -> int:
        return max(1, super().at_once(placement))


def _folds(suite: Suite, gpus: int) -> bool:
    """Whether no rank needs more than one GPU."""
    return suite.ranks_on(gpus) >= gpus
