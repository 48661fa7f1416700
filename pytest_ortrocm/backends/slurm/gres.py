"""Slurm's generic resources: reading its lists, and asking for GPUs beside what the user asks for."""

from __future__ import annotations

import re
from dataclasses import dataclass

from pytest_ortrocm.errors import InputError

_COUNT = re.compile(r"\d+[kKmMgGtTpP]?")


def entries(gres: str) -> list[list[str]]:
    """The fields of each resource in a list such as ``gpu:mi210:4(S:0,1),nvme(CNT:10)``."""
    listed = re.sub(r"\(.*?\)", "", gres).split(",")
    return [re.split("[:=]", re.sub("^gres[:/]", "", entry)) for entry in listed if entry]


def gpus_in(gres: str, gpu_type: str = "") -> int:
    """How many GPUs the list has, or how many of one type."""
    total = 0
    for name, *details in entries(gres):
        if name == "gpu" and details and details[-1].isdecimal() and gpu_type in ("", *details[:-1]):
            total += int(details[-1])
    return total


@dataclass(frozen=True)
class Wanted:
    """The user's ``--gres``. It may give the GPUs' type and further resources, but each suite says how many GPUs."""

    gpu_type: str = ""
    further: tuple[str, ...] = ()

    @classmethod
    def parse(cls, gres: str) -> Wanted:
        gpu_type = ""
        further = []
        for name, *details in entries(gres):
            if name != "gpu":
                further.append(":".join([name, *details]))
            elif details and _COUNT.fullmatch(details[-1]):
                raise InputError(
                    f"--rocm-slurm-args: the number of GPUs in --gres={gres} is set for each launch, from its suite; "
                    "give only their type, as in --gres=gpu:mi250"
                )
            elif gpu_type or len(details) > 1:
                raise InputError(f"--rocm-slurm-args: --gres={gres} may name only one type of GPU")
            else:
                gpu_type = "".join(details)
        return cls(gpu_type, tuple(entry for entry in further if entry != "none"))

    def has_further(self, gres: str) -> bool:
        """Whether a node with this list has each of the further resources, in any amount."""
        names = {entry[0] for entry in entries(gres)}
        return all(entry.partition(":")[0] in names for entry in self.further)

    def with_gpus(self, gpus: int) -> str:
        """The value of ``--gres`` for a launch with so many GPUs on each node. It is empty if that needs nothing."""
        if not gpus:
            return ",".join(self.further)
        own = f"gpu:{self.gpu_type}:{gpus}" if self.gpu_type else f"gpu:{gpus}"
        return ",".join([own, *self.further])
