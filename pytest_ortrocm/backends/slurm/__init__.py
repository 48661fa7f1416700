"""Running each launch as a Slurm job, or as a step of the allocation that pytest runs in."""

from __future__ import annotations

from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from pytest_ortrocm.backends.base import Backend, BackendOptions


def connect(options: BackendOptions) -> Backend:
    from pytest_ortrocm.backends.slurm.backend import SlurmBackend  # not sooner: each node imports this package

    return SlurmBackend(options)
