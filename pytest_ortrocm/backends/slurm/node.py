"""What srun starts on each node: find the GPUs that Slurm gave this job, then be that node's keeper."""

from __future__ import annotations

import os
import re
from collections.abc import Mapping
from typing import TYPE_CHECKING, NoReturn

from pytest_ortrocm.backends.slurm.cluster import ask
from pytest_ortrocm.devices.gpu import Gpu
from pytest_ortrocm.devices.inventory import EMULATED, Inventory, discover
from pytest_ortrocm.devices.masks import CUDA, ROCR
from pytest_ortrocm.errors import InputError
from pytest_ortrocm.helpers.keeper import Keeper
from pytest_ortrocm.launch.launchers.base import Layout
from pytest_ortrocm.launch.site import Port, keeper_orders
from pytest_ortrocm.protocol import channel
from pytest_ortrocm.schedule.supply import Skip, Supply
from pytest_ortrocm.spec.suite import MASKS, Suite
from pytest_ortrocm.words import count

if TYPE_CHECKING:
    from pytest_ortrocm.protocol.channel import Message

_POLL = 0.05


def main(control: str) -> NoReturn:
    plan, env = channel.Reader(f"{control}/plan").read()[0], dict(os.environ)
    node, link = int(env["SLURM_NODEID"]), os.dup(0)
    os.dup2(os.open(os.devnull, os.O_RDONLY), 0)
    try:
        inventory = granted(env, plan["gpus"] // plan["nodes"], emulated=plan["wants"]["emulated"])
        gpus = inventory.visible
        wants = {key: plan["wants"][key] for key in ("arch", "min_vram")}
        Supply(inventory, gpus).place(Suite("", "", (), gpus=len(gpus), **wants))
        port = Port.reserve()
        layout = _layout(plan, env, port.number, link)
        env.setdefault("OMP_NUM_THREADS", str(max(1, len(os.sched_getaffinity(0)) // layout.local_ranks)))
        orders = keeper_orders(plan, layout, inventory.backend, gpus, _for_launcher(env, layout, plan["launcher"]))
    except (Skip, InputError) as error:
        reason = f"on node {env.get('SLURMD_NODENAME')}: {error}"
        want = error.want if isinstance(error, Skip) else None
        channel.report(control, f"keeper-{node}", "refused", reason=reason, skip=isinstance(error, Skip), want=want)
        raise SystemExit from None
    orders["placement"] |= {"node": node, "host": layout.hosts[node]}
    orders["placement"] |= {"job": env["SLURM_JOB_ID"], "step": env["SLURM_STEP_ID"]}
    Keeper(orders, link, [port.hold.detach()]).run()


def granted(environ: Mapping[str, str], wanted: int, *, emulated: bool) -> Inventory:
    """The job's GPUs on this node.

    Slurm writes one list to ROCR_ and to CUDA_VISIBLE_DEVICES. ROCm would apply the second within the first, and
    lose devices; so only one of them is read.
    """
    if not wanted:
        return Inventory("cpu")
    listed = environ.get(ROCR, environ.get(CUDA, ""))
    clean = {name: value for name, value in environ.items() if name not in MASKS}
    inventory = Inventory("cpu") if emulated else discover(clean)
    if inventory.gpus:
        inventory = discover({**clean, ROCR if inventory.backend == "rocm" else CUDA: listed})
    elif not inventory.notes:
        # Nothing to check the list against. A rank that uses torch still fails if it cannot see these.
        name = EMULATED if emulated else "unknown"
        gpus = tuple(Gpu(int(index), "", name, name) for index in listed.split(",") if index.isdigit())
        inventory = Inventory("cpu" if emulated else "rocm", gpus, emulated=emulated)
    if len(inventory.visible) < wanted:
        causes = "".join(f"; {loss}" for loss in inventory.losses)
        raise InputError(f"asked Slurm for {count(wanted)}, and can use {len(inventory.visible)} of {listed!r}{causes}")
    return Inventory(inventory.backend, inventory.visible[:wanted], emulated=emulated)  # --exclusive grants more


def _layout(plan: Message, env: Mapping[str, str], port: int, link: int) -> Layout:
    if plan["nodes"] == 1:
        return Layout(plan["ranks"], port, hosts=(env["SLURMD_NODENAME"],))
    hosts = tuple(ask(env, "scontrol", "show", "hostnames", env["SLURM_STEP_NODELIST"]).split())
    if not (node := int(env["SLURM_NODEID"])):
        found = re.search(r"NodeAddr=(\S+)", ask(env, "scontrol", "show", "node", hosts[0]))
        return Layout(plan["ranks"], port, found[1] if found else hosts[0], hosts, 0, plan["control"])
    first = channel.Reader(f"{plan['control']}/keeper-0")
    while not channel.readable([link], _POLL):
        for event in first.read():
            if event["event"] == "placed":
                return Layout(plan["ranks"], event["port"], event["address"], hosts, node, plan["control"])
    raise SystemExit  # told to stop before the first node was ready


def _for_launcher(env: Mapping[str, str], layout: Layout, launcher: str) -> dict[str, str]:
    """Slurm's variables describe one task on each node, which is us and not the ranks."""
    if launcher != "mpirun":
        return {name: value for name, value in env.items() if name not in ("SLURM_NTASKS", "SLURM_NPROCS")}
    if len(layout.hosts) == 1:
        return {name: value for name, value in env.items() if not name.startswith("SLURM_")}
    # mpirun starts its daemons as a step of its own, which has to share this step's nodes, CPUs and GPUs.
    nodes, slots = env["SLURM_STEP_NODELIST"], f"{layout.local_ranks}(x{len(layout.hosts)})"
    step = {"SLURM_NODELIST": nodes, "SLURM_JOB_NODELIST": nodes, "SLURM_TASKS_PER_NODE": slots, "SLURM_OVERLAP": "1"}
    return {**env, **step, "SLURM_NNODES": str(len(layout.hosts)), "SLURM_JOB_CPUS_PER_NODE": slots}
