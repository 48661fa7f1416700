"""What holds for every launch of a run."""

from __future__ import annotations

import math
import os
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import TYPE_CHECKING

from pytest_ortrocm.errors import InputError
from pytest_ortrocm.launch.site import activated
from pytest_ortrocm.schedule.policy import Limits
from pytest_ortrocm.schedule.supply import Supply

if TYPE_CHECKING:
    from pytest_ortrocm.backends.slurm.cluster import Slurm
    from pytest_ortrocm.protocol.channel import Message

DEFAULT_GRACE = 5.0
CLUSTER_JOBS = 16  # in flight at once, unless --rocm-jobs says otherwise
# Set by a launcher in its ranks. A shell under srun also has PMI variables, but is alone.
_RANK_SIGNS = {
    "ORTROCM_OUTPUT_DIR": "another pytest-ortrocm launch",
    "OMPI_COMM_WORLD_SIZE": "mpirun",
    "OMPI_COMM_WORLD_RANK": "mpirun",
    "MPI_LOCALNRANKS": "mpirun",
    "TORCHELASTIC_RUN_ID": "torchrun",
    "CROSS_RANK": "deepspeed",
}


def outer_launcher(environ: Mapping[str, str]) -> str | None:
    """What this process is a rank of, if anything."""
    signs = [f"{launcher} ({name} is set)" for name, launcher in _RANK_SIGNS.items() if name in environ]
    for name, size in (("PMI_RANK", "PMI_SIZE"), ("LOCAL_RANK", "WORLD_SIZE")):
        signs += [f"a launcher ({name} is set)"] * (name in environ and environ.get(size, "1") != "1")
    return next(iter(signs), None)


def read_grace(environ: Mapping[str, str]) -> float:
    try:
        if 0 <= (grace := float(environ.get("ORTROCM_GRACE") or DEFAULT_GRACE)) <= 3600:
            return grace
    except ValueError:
        pass
    raise InputError(f"ORTROCM_GRACE={environ['ORTROCM_GRACE']!r}: expected seconds, from 0 to 3600")


def usable_cpus() -> int:
    cpus = len(os.sched_getaffinity(0))
    try:  # a container's share
        quota, period = Path("/sys/fs/cgroup/cpu.max").read_text().split()
        return min(cpus, math.ceil(int(quota) / int(period)))
    except (OSError, ValueError):
        return cpus


@dataclass(frozen=True)
class Settings:
    environ: Mapping[str, str]
    supply: Supply
    folder: Path  # for logs and output
    jobs: int | None = None
    cold: bool = False
    time_imports: bool = False
    coverage: Message | None = None
    stream: Callable[[str, str], None] | None = None
    passthrough: bool = False
    rank_pytest: Mapping[str, object] = field(default_factory=dict)  # the markers and style that ranks take over
    slurm: Slurm | None = None

    @property
    def threads(self) -> int:
        """For each rank. It is the same for all suites, so that they can share a warm parent."""
        return max(1, usable_cpus() // max(len(self.supply.inventory.gpus), 4))

    @property
    def limits(self) -> Limits:
        if self.slurm:
            return Limits(self.jobs or CLUSTER_JOBS)
        return Limits(self.jobs) if self.jobs else Limits(cpu_launches=max(2, usable_cpus() // self.threads))

    def environment(self, own: Mapping[str, str], *, on_cpu: bool, one_node: bool) -> dict[str, str]:
        """A launch's variables: ours, unless the user has set them, and then the suite's ``own``."""
        env = {name: value for name, value in activated(self.environ).items() if not name.startswith("PYTEST_XDIST_")}
        env.pop("PYTEST_CURRENT_TEST", None)
        if env.get("PYTHONPATH"):  # the ranks may run in another folder
            env["PYTHONPATH"] = os.pathsep.join(map(os.path.abspath, env["PYTHONPATH"].split(os.pathsep)))
        env.setdefault("PYTHONUNBUFFERED", "1")
        if not self.slurm and "MKL_NUM_THREADS" not in {**env, **own}:
            env.setdefault("OMP_NUM_THREADS", str(self.threads))
        if one_node:
            env.setdefault("GLOO_SOCKET_IFNAME", "lo")
        if on_cpu:
            env["DS_ACCELERATOR"] = "cpu"
        return {**env, **own}
