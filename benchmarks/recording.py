"""What it costs a passing test that its collectives are recorded and compared."""

from collections.abc import Iterator
from pathlib import Path
from statistics import median

from benchmarks.timing import PYTEST, Figure, repetitions, timed, write_suites

# Small layers and a metric in every step, so that collectives are a large part of the work. The script times its own
# loop, because the start-up is the same either way and would only hide the cost.
_TRAIN = """
import os, pathlib, time
import torch, torch.distributed as dist

dist.init_process_group("gloo")
layers = [torch.nn.Linear(128, 128) for _ in range(4)]
model = torch.nn.parallel.DistributedDataParallel(torch.nn.Sequential(*layers))
optimizer = torch.optim.SGD(model.parameters(), lr=0.001)
batch = torch.randn(64, 128)
start = time.perf_counter()
for _ in range(2000):
    optimizer.zero_grad()
    loss = model(batch).pow(2).mean()
    loss.backward()
    optimizer.step()
    dist.all_reduce(loss.detach())
if os.environ["RANK"] == "0":
    pathlib.Path("seconds").write_text(str(time.perf_counter() - start))
dist.barrier()
"""
_OFF = "--rocm-no-collectives"


def recording(folder: Path) -> Iterator[Figure]:
    (folder / "train.py").write_text(_TRAIN)
    write_suites(folder / "suites.toml", ['script = "train.py"\ngpus = 2\nlauncher = "mpirun"'])

    def loop_seconds(*options: str) -> float:
        timed([*PYTEST, "--rocm-emulate=2", *options], folder, "1 passed")
        return float((folder / "seconds").read_text())

    pairs = [(loop_seconds(), loop_seconds(_OFF)) for _ in repetitions(7)]
    more = (median(on / off for on, off in pairs) - 1) * 100
    without = median(off for _, off in pairs)
    yield Figure(f"{more:.1f}% more than the {without:.1f} s of 2,000 DDP steps without it", "2%", more <= 2)
