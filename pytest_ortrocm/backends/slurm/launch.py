"""A launch as a Slurm job, or as a step of the allocation that pytest runs in.

A keeper here owns ``srun``, which starts ``cluster.node`` on each node. srun copies its standard input to them
all, and that is their link to pytest: it carries our commands, and it closes when pytest dies.
"""

from __future__ import annotations

import os
import re
import threading
import time
from dataclasses import replace
from typing import TYPE_CHECKING

from pytest_ortrocm.backends.slurm.cluster import Slurm
from pytest_ortrocm.errors import InputError
from pytest_ortrocm.helpers.processes import STOP
from pytest_ortrocm.launch import logs
from pytest_ortrocm.launch.fork_server import Parent, boot_command
from pytest_ortrocm.launch.launch import FOLLOW_INTERVAL, Launch, Setup
from pytest_ortrocm.model.result import Problem
from pytest_ortrocm.protocol import channel
from pytest_ortrocm.schedule.supply import Skip
from pytest_ortrocm.spec.suite import LAUNCH_VARIABLES, Suite

if TYPE_CHECKING:
    from pytest_ortrocm.protocol.channel import Message

# An allocation exports what it asked for, and srun would ask for all of that again.
_INHERITED_REQUEST = re.compile(
    r"(SLURM|SRUN)_(NTASKS|NPROCS|GPUS|GRES|TRES_|CPUS_PER_|CPU_BIND|DISTRIBUTION|OVERLAP).*"
)
_ENDED_BY_SLURM = re.compile(r"\*\*\* .*? \*\*\*|.*(?:[Nn]ode failure|revoked|Force Terminated|[Pp]reempt).*")
_QUIET_START = 1.0  # a job that starts this soon costs the controller no question
_LOG_BYTES = 4000
_SEARCHED_BYTES = 2**20


class SlurmLaunch(Launch):
    poll = FOLLOW_INTERVAL

    def __init__(self, setup: Setup, cancelled: threading.Event, slurm: Slurm, suite: Suite) -> None:
        super().__init__(replace(setup, extras={**setup.extras, **_wants(setup, suite)}), cancelled)
        self._slurm = slurm
        self._exclusive = suite.exclusive
        self._name = f"{re.sub(r'[^A-Za-z0-9_]+', '_', setup.label)[:40]}-{os.path.basename(self._tmp)}"
        self._srun = self._reader("srun")
        self._input = -1
        self._job_id = ""
        self._state = ""
        self._placed: list[Message] = []
        self._refusal: Message | None = None
        self._srun_exited = False
        self._explanation = ""

    @property
    def state(self) -> str:
        return self._state

    @property
    def over(self) -> bool:
        return super().over or self._srun_exited or self._told_to_end

    def start(self, parent: Parent) -> None:
        """Return when the job runs, so that its time in the queue is not counted."""
        setup = self.setup
        self._write_plan(warm=False)
        env = {k: v for k, v in setup.env.items() if k not in LAUNCH_VARIABLES and not _INHERITED_REQUEST.fullmatch(k)}
        orders = {
            "control": str(self.control),
            "name": "srun",
            "argv": self._srun_command(),
            "env": env,
            "cwd": setup.cwd,
            "grace": setup.grace,
            "folders": [f"{self._tmp}-srun"],
            "socket": f"{self._tmp}-srun/keeper",
            "port": 0,
            "placement": {},
            "linger_if": str(self.control / "keeper-0"),
        }
        theirs, self._input = os.pipe()
        try:
            self._fork_keeper(parent, orders, setup.holds, stdin=theirs)
        finally:
            os.close(theirs)
        self._await_placement()

    def _srun_command(self) -> list[str]:
        setup, slurm = self.setup, self._slurm
        gpus, options = setup.gpu_count // setup.nodes, []
        if not slurm.option("-c", "--cpus-per-task") and not slurm.option("--cpus-per-gpu", "--cpus-per-gpu"):
            most = min(node.cpus for node in slurm.nodes if node.gpus >= gpus)
            options.append(f"--cpus-per-task={min(setup.ranks // setup.nodes, most)}")
        if slurm.allocation:
            options += ["--exact", f"--gres=gpu:{gpus}" if gpus else "--gres=none"]
            options += ["--mem=0"] * (not any(arg.startswith("--mem") for arg in slurm.args))  # or steps take turns
        else:
            options += [f"--gres=gpu:{gpus}"] * bool(gpus) + ["--exclusive"] * self._exclusive
        return [
            *(slurm.srun, *slurm.args, *options, f"--nodes={setup.nodes}", f"--ntasks={setup.nodes}"),
            *("--ntasks-per-node=1", f"--job-name={self._name}", "--export=ALL", "--input=all", "--mpi=none"),
            *("--kill-on-bad-exit=1", *boot_command("backends.slurm.node", str(self.control), bare=True)),
        ]

    def _await_placement(self) -> None:
        asked = time.monotonic()
        while len(self._placed) < self.setup.nodes:
            if self._refusal and self._refusal["skip"]:
                raise Skip(self._refusal["reason"], self._refusal["want"])
            if self._refusal:
                raise InputError(self._refusal["reason"])
            if self.cancelled.is_set():
                raise InputError("interrupted while it waited for Slurm")
            if self.over:
                self.stop()
                said = logs.tail(self.launcher_log, _LOG_BYTES).strip().splitlines()
                reasons = [line for line in said if "queued and waiting" not in line]
                raise InputError(f"Slurm did not run the job: {'; '.join(reasons) or 'srun ended'}")
            if time.monotonic() - asked > _QUIET_START:
                self._state = self._slurm.waiting_reason(self._name)
            self.listen()
        self._placed.sort(key=lambda placed: placed["node"])
        self._state, self._job_id = "", self._placed[0]["job"]
        self.record.nodes = [placed["host"] for placed in self._placed]
        self.record.devices = self._placed[0]["devices"]
        self.record.start, self.began = time.time(), time.monotonic()

    def listen(self, timeout: float = FOLLOW_INTERVAL) -> None:
        super().listen(timeout)
        for event in self._srun.read():
            if event["event"] == "exited":
                self._srun_exited = True
            else:
                super()._hear_keeper(event)

    def _hear_keeper(self, event: Message) -> None:
        if event["event"] == "placed":
            self._placed.append(event)
        elif event["event"] == "refused":
            self._refusal = event
        elif event["event"] != "clean":  # the launch is clean when srun is gone
            super()._hear_keeper(event)

    def _command(self, command: bytes) -> None:
        channel.tell(self._input, command)
        if command == STOP:
            super()._command(command)

    def explain(self) -> str:
        return self._explanation or super().explain()

    def stop(self) -> None:
        if self._link < 0:
            return
        srun_left = self._srun_exited and len(self.statuses) < self.setup.nodes
        super().stop()
        os.close(self._input)
        if not self.began or self.cancelled.is_set():
            return
        said = logs.tail(self.launcher_log, _SEARCHED_BYTES)
        # The ranks may get Slurm's signal long before their keeper, but its notice comes before any signal. Ending
        # srun ourselves brings a notice too, and so does ending the step of mpirun's daemons.
        announced = self._srun_exited and f"*** STEP {self._job_id}.{self._placed[0]['step']} ON " in said
        if srun_left or self._told_to_end or announced:
            reasons = dict.fromkeys(map(str.strip, _ENDED_BY_SLURM.findall(said)))
            state = "" if self._slurm.allocation else self._slurm.job_state(self._job_id)
            state = f" ({state})" * (state not in ("", "COMPLETING", "RUNNING"))
            self._explanation = (
                f"Slurm ended job {self._job_id}{state}: {'; '.join(list(reasons)[:3]) or 'no reason given'}"
            )
            self.faults.append(Problem(self._explanation))


def _wants(setup: Setup, suite: Suite) -> Message:
    return {"wants": {"arch": suite.arch, "min_vram": suite.min_vram, "emulated": setup.backend == "cpu"}}
