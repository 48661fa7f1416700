"""The GPUs of this machine, and those of them that the environment leaves visible."""

import sys
from collections import Counter
from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from pathlib import Path

from pytest_ortrocm.devices import kfd, nvidia
from pytest_ortrocm.devices.gpu import Gpu
from pytest_ortrocm.devices.masks import Mask, apply_masks

EMULATED = "emulated"


@dataclass(frozen=True)
class Inventory:
    backend: str  # what ranks with GPUs compute on: rocm, cuda, or cpu when there are none or they are emulated
    gpus: tuple[Gpu, ...] = ()
    masks: tuple[Mask, ...] = ()
    notes: tuple[str, ...] = ()  # why devices cannot be opened
    emulated: bool = False

    @property
    def visible(self) -> tuple[Gpu, ...]:
        return self.masks[-1].kept if self.masks else self.gpus

    @property
    def supply(self) -> str:
        """How many GPUs there are to use, and what limits them."""
        if narrowing := [mask.setting for mask in self.masks if len(mask.kept) < mask.before]:
            return f"{' with '.join(narrowing)} exposes {len(self.visible)} of {len(self.gpus)}"
        if self.emulated:
            return f"--rocm-emulate provides {len(self.gpus)}"
        return f"this machine has {len(self.gpus)}" if self.gpus else "no GPU was found"

    @property
    def losses(self) -> list[str]:
        """The cause of each device that is missing though the user probably did not mean it to be."""
        return [*self.notes, *(f"{mask.setting}: {mask.cause}" for mask in self.masks if mask.cause)]


def sysroot(environ: Mapping[str, str]) -> Path:
    return Path(environ.get("ORTROCM_SYSROOT") or "/")


def discover(environ: Mapping[str, str], emulate: int | None = None) -> Inventory:
    if sys.platform != "linux":
        return Inventory("cpu", notes=("GPUs are found, and suites launched, on Linux only",))
    if emulate is not None:
        gpus = [Gpu(index, f"{EMULATED}{index}", EMULATED, EMULATED) for index in range(emulate)]
        return Inventory("cpu", tuple(gpus), tuple(apply_masks(gpus, environ)), emulated=True)
    backend, root = "rocm", sysroot(environ)
    gpus, notes = kfd.read_gpus(root)
    if not gpus:
        backend = "cuda"
        gpus, more = nvidia.read_gpus(root, environ)
        notes += more
    masks = apply_masks(gpus, environ, nvidia=backend == "cuda") if gpus else []
    return Inventory(backend if gpus else "cpu", tuple(gpus), tuple(masks), tuple(notes))


def describe(gpus: Iterable[Gpu]) -> str:
    """For example ``8 x MI210_64G (gfx90a)``."""
    kinds = Counter(gpu.sku if gpu.model == gpu.arch else f"{gpu.sku} ({gpu.arch})" for gpu in gpus)
    return ", ".join(f"{number} x {kind}" for kind, number in kinds.items())
