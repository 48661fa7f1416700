"""What a backend is."""

import threading
from collections.abc import Collection, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Protocol

from pytest_ortrocm.launch.launch import Launch, LaunchSpec, Observer
from pytest_ortrocm.schedule.policy import Limits
from pytest_ortrocm.schedule.supply import Supply


@dataclass(frozen=True)
class BackendOptions:
    """What the user said about where to run."""

    environ: Mapping[str, str]
    gpus: int | None = None
    emulate: int | None = None
    fold: int | None = None
    vendor: str = "auto"
    sku: str | None = None
    jobs: int | None = None
    args: str = ""  # for the cluster's own command
    pool: Collection[str] | None = None  # the keys of the GPUs that xdist's controller chose


class Backend(Protocol):
    """A place that has GPUs, and starts launches on them."""

    name: str  # for messages
    is_local: bool  # its GPUs are this machine's: we lease them through the lock folder, and ranks can start warm

    @property
    def supply(self) -> Supply:
        """Its GPUs, which decide before anything starts whether a suite can run."""

    @property
    def limits(self) -> Limits:
        """How many launches may run at once."""

    def threads_for_a_rank(self) -> int | None:
        """The default of OMP_NUM_THREADS; None if it is settled where the ranks run."""

    def log_folder(self, root: Path) -> Path | None:
        """A new folder that the ranks can reach, for the project at ``root``; None if any will do."""

    def new_launch(self, spec: LaunchSpec, cancelled: threading.Event, observer: Observer) -> Launch: ...
