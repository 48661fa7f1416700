"""A real two-rank all-reduce under each launcher, on leased GPUs."""

import sys
import tempfile
from collections.abc import Iterator, Mapping
from pathlib import Path

from pytest_ortrocm.cli.doctor.check import Check
from pytest_ortrocm.devices.inventory import Inventory
from pytest_ortrocm.engine.alone import run_alone
from pytest_ortrocm.engine.settings import Settings
from pytest_ortrocm.schedule.supply import Skip, Supply
from pytest_ortrocm.spec.suite import Suite
from pytest_ortrocm.words import count

TIMEOUT = 120.0
_ALL_REDUCE = """
import os, torch, torch.distributed as dist
gpus = 0 if os.environ["ORTROCM_BACKEND"] == "cpu" else len(os.environ["ORTROCM_DEVICES"].split(","))
device = torch.device("cuda", int(os.environ["LOCAL_RANK"]) % gpus) if gpus else torch.device("cpu")
if gpus:
    torch.cuda.set_device(device)
dist.init_process_group("nccl" if gpus == 2 else "gloo")
total = torch.tensor([dist.get_rank() + 1.0], device=device)
dist.all_reduce(total)
assert total.item() == 3, f"1 + 2 gave {total.item()}"
dist.destroy_process_group()
"""


def checks(inventory: Inventory, environ: Mapping[str, str]) -> Iterator[Check]:
    gpus = min(2, len(inventory.visible))
    where = "the CPU" if inventory.backend == "cpu" or not gpus else count(gpus)
    for launcher in ("mpirun", "deepspeed", "torchrun"):
        name, command = f"all-reduce {launcher}", ("python", "-c", _ALL_REDUCE)
        suite = Suite(name, "command", command, launcher, gpus, ranks=2, cwd="/", timeout=TIMEOUT, requires=("torch",))
        with tempfile.TemporaryDirectory(prefix="ortrocm-doctor-") as folder:
            settings = Settings(dict(environ), Supply(inventory, inventory.visible), Path(folder))
            try:
                result = run_alone(suite, settings, lambda text: print(text, file=sys.stderr)).result
            except Skip as skip:
                yield Check(name, "note", f"not tried: {skip.reason}")
                continue
        if result.problems:
            fix = f"mend the problems above; to see the output, run a script with: ortrocm exec --launcher {launcher}"
            yield Check(name, "problem", result.problems[0].message, fix)
        else:
            yield Check(name, "ok", f"2 ranks on {where}, in {result.duration:.1f} s")
