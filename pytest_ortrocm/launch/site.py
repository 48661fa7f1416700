"""What one node's keeper is to do: the launcher's command, and the variables that confine the ranks."""

from __future__ import annotations

import os
import random
import re
import socket
import sys
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING

from pytest_ortrocm.devices.gpu import Gpu
from pytest_ortrocm.devices.masks import narrowed
from pytest_ortrocm.errors import InputError
from pytest_ortrocm.launch.fork_server import boot_command
from pytest_ortrocm.launch.launchers import LAUNCHERS
from pytest_ortrocm.launch.launchers.base import Layout
from pytest_ortrocm.spec.suite import LAUNCH_VARIABLES

if TYPE_CHECKING:
    from pytest_ortrocm.protocol.channel import Message

PORTS = range(20000, 29000)  # below the ephemeral range, and clear of torch's 29400 and 29500
_SYSTEM_RANDOM = random.SystemRandom()  # tests seed the shared generator


@dataclass(frozen=True)
class Port:
    """A free TCP port, reserved against every other run in this network namespace for as long as ``hold`` is open."""

    number: int
    hold: socket.socket

    @classmethod
    def reserve(cls) -> Port:
        for _ in range(1000):
            number, hold = _SYSTEM_RANDOM.choice(PORTS), socket.socket(socket.AF_UNIX)
            try:
                hold.bind(f"\0ortrocm-port-{number}")
                with socket.socket() as trial:
                    trial.bind(("", number))
            except OSError:
                hold.close()
            else:
                return cls(number, hold)
        raise InputError(f"no TCP port from {PORTS.start} to {PORTS.stop - 1} is free")


def activated(environ: Mapping[str, str]) -> dict[str, str]:
    """The environment with this interpreter's programs on PATH, as if its virtual environment were activated."""
    folder, path = os.path.dirname(sys.executable), environ.get("PATH", os.defpath)
    return {**environ, "PATH": path if folder in path.split(os.pathsep) else f"{folder}{os.pathsep}{path}"}


def temp_base(environ: Mapping[str, str]) -> str:
    """Where a launch's temp folder goes. Socket paths must be short, and Open MPI splits paths at commas."""
    base = environ.get("TMPDIR", "")
    return base if re.fullmatch(r"/[\w./-]{0,39}", base, re.ASCII) and os.access(base, os.W_OK) else "/tmp"


def confined(env: Mapping[str, str], backend: str, gpus: Sequence[Gpu]) -> dict[str, str]:
    """``env`` without any outer launch's variables, and with masks that leave only ``gpus``."""
    return {**{name: value for name, value in env.items() if name not in LAUNCH_VARIABLES}, **narrowed(backend, gpus)}


def keeper_orders(plan: Message, layout: Layout, backend: str, gpus: Sequence[Gpu], env: Mapping[str, str]) -> Message:
    launcher = LAUNCHERS[plan["launcher"]]
    tmp = f"{plan['tmp']}-{layout.node}"
    env = {**confined(env, backend, gpus), "TMPDIR": tmp}
    settings, folders = launcher.settings(layout, os.path.basename(tmp), crowded=backend == "cpu")
    stub = boot_command("helpers.supervisor", plan["control"], bare=plan["warm"] or not plan["program"]["python"])
    env = {**settings, **env}
    return {
        **{key: plan[key] for key in ("control", "cwd", "grace")},
        "name": f"keeper-{layout.node}",
        "argv": launcher.command(layout, stub, env),
        "warm_launcher": plan["launcher"] if launcher.module else None,
        "env": env,
        "folders": [tmp, *folders],
        "socket": f"{tmp}/keeper",
        "port": layout.port,
        "placement": {"devices": [gpu.index for gpu in gpus], "address": layout.address, "port": layout.port},
        "rank_env": {
            **narrowed(backend, gpus),
            "MASTER_ADDR": layout.address,
            "MASTER_PORT": str(layout.port),
            "TMPDIR": tmp,
            "ORTROCM_BACKEND": backend,
            "ORTROCM_DEVICES": ",".join(str(gpu.index) for gpu in gpus),
        },
    }
