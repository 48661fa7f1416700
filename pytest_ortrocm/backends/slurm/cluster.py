"""A Slurm cluster, seen from a login node: what it can supply, and what it says about our jobs."""

from __future__ import annotations

import fcntl
import os
import re
import shlex
import shutil
import subprocess
import tempfile
import threading
import time
from collections.abc import Mapping
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

from pytest_ortrocm.devices.inventory import EMULATED, Inventory
from pytest_ortrocm.errors import InputError
from pytest_ortrocm.schedule.supply import Placement, Skip, Supply, needs
from pytest_ortrocm.spec.suite import Suite
from pytest_ortrocm.words import count

QUEUE_INTERVAL = 5.0  # the least time between two questions to the controller, however many jobs wait
KEPT_RUNS = 3
_PATIENCE = 60
_OURS = re.compile(
    r"-[NnG].*|--(nodes|ntasks|ntasks-per-\w+|gpus|gpus-per-\w+|gres|input|export|job-name|overlap)(=.*)?"
)


def ask(environ: Mapping[str, str], *command: str) -> str:
    # SQUEUE_ and SINFO_ variables would change what is listed.
    env = {name: value for name, value in environ.items() if not name.startswith(("SQUEUE_", "SINFO_"))}
    try:
        done = subprocess.run(
            command, env=env, stdin=subprocess.DEVNULL, capture_output=True, errors="replace", timeout=_PATIENCE
        )
    except (OSError, subprocess.TimeoutExpired) as error:
        raise InputError(f"{command[0]} failed: {error}") from None
    if done.returncode:
        raise InputError(f"{command[0]} failed: {' '.join(done.stderr.split())}")
    return done.stdout


def gpus_in(gres: str) -> int:
    """Of a list such as ``gpu:mi210:4(S:0),mps:100``."""
    entries = re.sub(r"\(.*?\)", "", gres).split(",")
    return sum(int(found[1]) for entry in entries if (found := re.fullmatch(r"gpu(?::[^:]+)?[:=](\d+)", entry)))


@dataclass(frozen=True)
class Node:
    gpus: int
    cpus: int


class Slurm:
    def __init__(self, args: str, environ: Mapping[str, str]) -> None:
        self.environ = dict(environ)
        if not (srun := shutil.which("srun", path=environ.get("PATH"))):
            raise InputError("--rocm-slurm needs srun on PATH")
        self.srun = srun
        try:
            self.args = shlex.split(args)
        except ValueError as error:
            raise InputError(f"--rocm-slurm-args: {error}") from None
        if clash := next(filter(_OURS.fullmatch, self.args), None):
            raise InputError(f"--rocm-slurm-args: {clash} is set for each launch, from its suite")
        self.allocation = environ.get("SLURM_JOB_ID")
        self.name, self.nodes = self._read_allocation() if self.allocation else self._read_partition()
        self._lock = threading.Lock()
        self._asked = 0.0
        self._reasons: dict[str, str] = {}

    def option(self, short: str, long: str) -> str | None:
        """The value that the user's arguments give to one of srun's options."""
        value = None
        for word, following in zip(self.args, [*self.args[1:], ""], strict=False):
            if word in (short, long):
                value = following
            elif word.startswith((short, f"{long}=")):
                value = word.removeprefix(f"{long}=").removeprefix(short)
        return value

    def _read_partition(self) -> tuple[str, list[Node]]:
        named = self.option("-p", "--partition") or self.environ.get("SLURM_PARTITION")
        listing = ask(self.environ, "sinfo", "--all", "--noheader", "--Node", "--format=%P|%N|%G|%c")
        rows = [line.split("|") for line in listing.splitlines() if line.count("|") == 3]
        chosen = [row for row in rows if (row[0].rstrip("*") in named.split(",") if named else row[0].endswith("*"))]
        if not chosen:
            known = ", ".join(sorted({row[0].rstrip("*") for row in rows})) or "none"
            lacking = f"no partition {named!r}" if named else "no default partition; name one in --rocm-slurm-args"
            raise InputError(f"Slurm has {lacking} (its partitions: {known})")
        nodes = {name: Node(gpus_in(gres), int(cpus.rstrip("+"))) for _, name, gres, cpus in chosen}
        return f"partition {named or chosen[0][0].rstrip('*')}", list(nodes.values())

    def _read_allocation(self) -> tuple[str, list[Node]]:
        job, nodes = ask(self.environ, "scontrol", "--details", "show", "job", str(self.allocation)), []
        for hosts, cpus, gres in re.findall(r"^\s+Nodes=(\S+) CPU_IDs=(\S+) .*?GRES(?:_IDX)?=(\S*)", job, re.M):
            spans = [[int(end) for end in span.split("-")] for span in cpus.split(",")]
            node = Node(gpus_in(gres), sum(span[-1] - span[0] + 1 for span in spans))
            nodes += [node] * len(ask(self.environ, "scontrol", "show", "hostnames", hosts).split())
        if not nodes:
            raise InputError(f"SLURM_JOB_ID={self.allocation} names a job that is not running; unset it")
        return f"allocation {self.allocation}", nodes

    def supply(self, cap: int | None, sku: str | None, *, emulated: bool) -> Supply:
        # Each node finds out for itself whether its GPUs are AMD's or NVIDIA's.
        inventory = Inventory("cpu" if emulated else "rocm", emulated=emulated)
        return ClusterSupply(inventory, (), cap, sku, self.name, tuple(self.nodes))

    def waiting_reason(self, job_name: str) -> str:
        if self.allocation:
            return f"for resources of {self.name}"
        with self._lock:
            if time.monotonic() - self._asked >= QUEUE_INTERVAL:
                with suppress(InputError):
                    command = "squeue", "--noheader", f"--user={os.getuid()}", "--states=PENDING", "--format=%j|%i|%r"
                    rows = (line.split("|", 2) for line in ask(self.environ, *command).splitlines())
                    self._reasons = {row[0]: f"Slurm job {row[1]} is queued ({row[2]})" for row in rows if row[2:]}
                self._asked = time.monotonic()
            return self._reasons.get(job_name, "")

    def job_state(self, job_id: str) -> str:
        with suppress(InputError):
            if found := re.search(r"JobState=(\S+)", ask(self.environ, "scontrol", "show", "job", job_id)):
                return found[1]
        return ""

    def log_folder(self, root: Path) -> Path:
        """A folder for this run inside the project, which the nodes share. Older runs' folders are pruned."""
        base = root / ".pytest_cache" / "d" / "ortrocm-logs"
        base.mkdir(parents=True, exist_ok=True)
        for old in sorted(base.iterdir())[: 1 - KEPT_RUNS]:
            with suppress(OSError), (old / "in-use").open("r+") as lock:
                fcntl.flock(lock, fcntl.LOCK_EX | fcntl.LOCK_NB)
                shutil.rmtree(old, ignore_errors=True)
        folder = Path(tempfile.mkdtemp(prefix=time.strftime("%Y%m%d-%H%M%S-"), dir=base))
        fcntl.flock(os.open(folder / "in-use", os.O_RDWR | os.O_CREAT), fcntl.LOCK_EX)  # until we exit
        return folder


@dataclass(frozen=True)
class ClusterSupply(Supply):
    name: str = ""
    nodes: tuple[Node, ...] = ()

    def header(self) -> list[str]:
        emulated = "; emulated on the CPU" * self.inventory.emulated
        gpus = count(sum(node.gpus for node in self.nodes))
        return [f"Slurm {self.name}: {gpus} on {count(len(self.nodes), 'node')}{emulated}"]

    def sku(self, gpus: object) -> str:
        return EMULATED if self.inventory.emulated else self.given_sku or "unknown"

    def _place(self, suite: Suite, one_model: bool, one_arch: bool) -> Placement:
        widest = sorted((node.gpus for node in self.nodes), reverse=True)
        if suite.nodes > len(widest):
            raise Skip(f"needs {suite.nodes} nodes; {self.name} has {len(widest)}", "GPUs")
        most = widest[suite.nodes - 1] * suite.nodes
        if suite.gpus == "all" and self.cap is None:
            raise InputError(f'{suite.name}: gpus = "all" needs --rocm-gpus=N under --rocm-slurm')
        gpus = min(self.cap or 0, most) // suite.nodes * suite.nodes if suite.gpus == "all" else suite.gpus
        if not suite.least_gpus <= gpus <= most:
            raise Skip(f"{needs(suite)} on {count(suite.nodes, 'node')}; {self.name} can supply {most}", "GPUs")
        if one_model and self.sku(()) == "unknown":
            raise Skip("depends on the GPU model, which cannot be seen from here; give --rocm-sku", "a var")
        return Placement(gpus, (), self.sku(()))

    def at_once(self, placement: Placement) -> int:
        return max(1, sum(node.gpus for node in self.nodes) // placement.gpus)
