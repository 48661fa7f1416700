"""Reserving TCP ports."""

from __future__ import annotations

import errno
import random
import socket
from dataclasses import dataclass

from pytest_ortrocm.errors import InputError

PORTS = range(20000, 29000)  # below the ephemeral range, and clear of torch's 29400 and 29500
_NCCL_RAS_DEFAULT = 28028
_SYSTEM_RANDOM = random.SystemRandom()  # tests seed the shared generator


@dataclass(frozen=True)
class Port:
    """A free TCP port, reserved against every other run in this network namespace for as long as ``hold`` is open."""

    number: int
    hold: socket.socket

    @classmethod
    def reserve(cls) -> Port:
        for _ in range(1000):
            number = _SYSTEM_RANDOM.choice(PORTS)
            if number == _NCCL_RAS_DEFAULT:
                continue
            hold = socket.socket(socket.AF_UNIX)
            try:
                hold.bind(f"\0ortrocm-port-{number}")
                with socket.socket() as trial:
                    trial.bind(("", number))
            except OSError as error:
                hold.close()
                if error.errno not in (errno.EADDRINUSE, errno.EACCES):
                    raise
            else:
                return cls(number, hold)
        raise InputError(f"no TCP port from {PORTS.start} to {PORTS.stop - 1} is free")
