"""Slurm as a backend."""

import threading
from pathlib import Path

from pytest_ortrocm.backends.base import BackendOptions
from pytest_ortrocm.backends.slurm.cluster import Slurm
from pytest_ortrocm.backends.slurm.launch import SlurmLaunch
from pytest_ortrocm.errors import InputError
from pytest_ortrocm.launch.launch import Launch, LaunchSpec, Observer
from pytest_ortrocm.schedule.policy import Limits

JOBS_IN_FLIGHT = 16  # unless --rocm-jobs says otherwise


class SlurmBackend:
    name = "Slurm"
    is_local = False

    def __init__(self, options: BackendOptions) -> None:
        if options.fold:
            raise InputError("--rocm-fold is for this machine's GPUs, and cannot be used with Slurm")
        self._cluster = Slurm(options.args, options.environ)
        self._vendor = options.vendor
        self.supply = self._cluster.supply(options.gpus, options.sku, emulated=options.emulate is not None)
        self.limits = Limits(launches=options.jobs or JOBS_IN_FLIGHT)

    def threads_for_a_rank(self) -> None:
        return None

    def log_folder(self, root: Path) -> Path:
        return self._cluster.log_folder(root)

    def new_launch(self, spec: LaunchSpec, cancelled: threading.Event, observer: Observer) -> Launch:
        return SlurmLaunch(spec, cancelled, observer, self._cluster, self._vendor)
