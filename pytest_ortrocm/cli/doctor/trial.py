"""Real two-rank all-reduces on leased GPUs: one under each launcher, and then two at once."""

import os
import pickle
import subprocess
import sys
import tempfile
from collections import Counter
from collections.abc import Iterator, Mapping
from contextlib import ExitStack, suppress
from dataclasses import dataclass, replace
from pathlib import Path

from pytest_ortrocm import backends
from pytest_ortrocm.cli.doctor import launchers
from pytest_ortrocm.cli.doctor.check import Check
from pytest_ortrocm.devices.inventory import Inventory
from pytest_ortrocm.engine.alone import run_alone
from pytest_ortrocm.engine.settings import Settings, read_grace
from pytest_ortrocm.protocol.orders import RunOptions
from pytest_ortrocm.schedule.supply import Skip, prefer_cards
from pytest_ortrocm.spec.suite import Suite
from pytest_ortrocm.words import count

TIMEOUT = 120.0
SIDE_BY_SIDE = "all-reduce 2 at once"
# With a meeting folder, each launch keeps its communicator until the other has reduced too, or has ended.
_ALL_REDUCE = """
import os, pathlib, time, torch, torch.distributed as dist
gpus = 0 if os.environ["ORTROCM_BACKEND"] == "cpu" else len(os.environ["ORTROCM_DEVICES"].split(","))
device = torch.device("cuda", int(os.environ["LOCAL_RANK"]) % gpus) if gpus else torch.device("cpu")
if gpus:
    torch.cuda.set_device(device)
dist.init_process_group("nccl" if gpus == 2 else "gloo")

# It outlives the group: torch can deadlock if one of gloo's threads frees a tensor while the group is destroyed.
total = torch.zeros(1, device=device)

def reduce():
    total.fill_(dist.get_rank() + 1)
    dist.all_reduce(total)
    assert total.item() == 3, f"1 + 2 gave {total.item()}"

reduce()
if os.environ["DOCTOR_MEETING"]:
    mine = pathlib.Path(os.environ["DOCTOR_MEETING"])
    (mine / "reduced").touch()
    deadline = time.monotonic() + 45
    while time.monotonic() < deadline and not list(mine.parent.glob("*/outcome")):
        if len(list(mine.parent.glob("*/reduced"))) == 2:
            (mine / "met").touch()
            break
        time.sleep(0.02)
    reduce()
dist.destroy_process_group()
"""
_IN_CHILD = "import sys; from pytest_ortrocm.cli.doctor.trial import run_saved; run_saved(sys.argv[1])"


@dataclass(frozen=True)
class Trial:
    """One launch of the all-reduce."""

    inventory: Inventory
    launcher: str
    gpus: int
    meeting: str = ""  # this launch's folder, beside that of the launch which it waits for

    @property
    def place(self) -> str:
        return "the CPU" if self.inventory.backend == "cpu" or not self.gpus else count(self.gpus)

    def run(self, environ: Mapping[str, str]) -> Check:
        name = f"all-reduce {self.launcher}"
        suite = Suite(name, "command", ("python", "-c", _ALL_REDUCE), self.launcher, self.gpus, ranks=2, cwd="/")
        suite = replace(suite, timeout=TIMEOUT, requires=("torch",), env=(("DOCTOR_MEETING", self.meeting),))
        emulate = len(self.inventory.gpus) if self.inventory.emulated else None
        vendor = {"rocm": "amd", "cuda": "nvidia"}.get(self.inventory.backend, "auto")
        backend = backends.connect("local", backends.BackendOptions(environ, emulate=emulate, vendor=vendor))
        settings = Settings(dict(environ), backend, RunOptions(grace=read_grace(environ)))
        try:
            result = run_alone(suite, settings, lambda text: print(text, file=sys.stderr))
        except Skip as skip:
            return Check(name, "note", f"not tried: {skip.reason}")
        if result.problems:
            fix = "mend the problems above; to see the output, run a script with: ortrocm exec --launcher "
            return Check(name, "problem", result.problems[0].message, fix + self.launcher)
        return Check(name, "ok", f"2 ranks on {self.place}, in {result.duration:.1f} s")


def checks(inventory: Inventory, environ: Mapping[str, str]) -> Iterator[Check]:
    gpus_of_arch = Counter(gpu.arch for gpu in prefer_cards(inventory.visible)).values()
    pairs = sum(number // 2 for number in gpus_of_arch)
    working = []
    for launcher in launchers.with_ranks():
        trial = Trial(inventory, launcher, min(2, max(gpus_of_arch, default=0)))
        check = trial.run(environ)
        if check.status == "ok":
            working.append(trial)
        yield check
    if not working:
        yield Check(SIDE_BY_SIDE, "note", "not tried: no all-reduce passed alone")
    elif sum(gpus_of_arch) == 1:
        yield Check(SIDE_BY_SIDE, "note", "not tried: it needs 2 GPUs")
    elif pairs >= 2:
        yield _side_by_side(working[0], environ)
    else:
        yield _side_by_side(replace(working[0], gpus=min(1, working[0].gpus)), environ)


def _side_by_side(trial: Trial, environ: Mapping[str, str]) -> Check:
    """On some machines a second RCCL job cannot start while the first is running."""
    with tempfile.TemporaryDirectory(prefix="ortrocm-doctor-") as meeting:
        folders = [Path(meeting, name) for name in ("first", "second")]
        with ExitStack() as stack:
            children = []
            for folder in folders:
                folder.mkdir()
                (folder / "trial").write_bytes(pickle.dumps(replace(trial, meeting=str(folder))))
                command = [sys.executable, "-c", _IN_CHILD, str(folder)]
                child = stack.enter_context(subprocess.Popen(command, env=environ, stdin=subprocess.DEVNULL))
                stack.callback(child.terminate)  # which does nothing to a child that has ended
                children.append(child)
            for child in children:
                child.wait()
        failures = [outcome.detail for outcome in map(_outcome, folders) if outcome.status != "ok"]
        overlapped = all((folder / "met").exists() for folder in folders)
    if failures:
        fix = "run pytest with --rocm-jobs=1; on ROCm, also try the other value of HSA_ENABLE_IPC_MODE_LEGACY"
        return Check(SIDE_BY_SIDE, "problem", f"it passes alone, but not beside another: {failures[0]}", fix)
    if not overlapped:
        return Check(SIDE_BY_SIDE, "note", "both passed, but one after the other", "try again when the GPUs are free")
    return Check(SIDE_BY_SIDE, "ok", f"2 launches under {trial.launcher}, each with 2 ranks on {trial.place}")


def _outcome(folder: Path) -> Check:
    try:
        outcome: Check = pickle.loads((folder / "outcome").read_bytes())
    except FileNotFoundError:
        return Check(SIDE_BY_SIDE, "problem", "its process ended without a result")
    return outcome


def run_saved(folder: str) -> None:
    """The main function of a child that runs one of the two launches."""
    trial: Trial = pickle.loads(Path(folder, "trial").read_bytes())
    with suppress(KeyboardInterrupt):
        outcome = trial.run(os.environ)
        Path(folder, "outcome").write_bytes(pickle.dumps(outcome))
