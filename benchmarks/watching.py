"""From a save to the result of one two-rank torch test: ``ortrocm watch``, against torchrun by hand."""

import subprocess
import sys
import time
from collections.abc import Iterator
from pathlib import Path
from statistics import median

from benchmarks.timing import Figure, environment, repetitions, speed_up, timed

_TEST = """
import pytest
import torch
import torch.distributed as dist

{marker}
def test_sum():
    dist.init_process_group("gloo")
    total = torch.tensor({number})
    dist.all_reduce(total)
    dist.destroy_process_group()
    assert total.item() == 2 * {number}
"""
_MARKER = '@pytest.mark.rocm(gpus=2, launcher="torchrun")'
_BY_HAND = ["torchrun", "--standalone", "--nproc-per-node=2", "-m", "pytest", "-p", "no:ortrocm"]


def _read_until(output: Iterator[str], text: str) -> str:
    lines = []
    for line in output:
        lines.append(line)
        if text in line:
            return "".join(lines)
        if "waiting for a file" in line:
            break
    sys.exit(f"ortrocm watch did not do its work:\n{''.join(lines)}")


def save_to_result(folder: Path) -> Iterator[Figure]:
    (folder / "pytest.ini").write_text("[pytest]\nrocm_preload = torch")
    file = folder / "test_it.py"
    file.write_text(_TEST.format(marker="", number=0))
    by_hand = min(timed(_BY_HAND, folder, "1 passed") for _ in repetitions(3))

    file.write_text(_TEST.format(marker=_MARKER, number=0))
    command = [sys.executable, "-m", "pytest_ortrocm", "watch", "--rocm-emulate=2"]
    times = []
    with subprocess.Popen(command, cwd=folder, env=environment(folder), stdout=subprocess.PIPE, text=True) as watch:
        assert watch.stdout
        try:
            _read_until(watch.stdout, "1 passed")
            for number in repetitions(7, least=3):
                _read_until(watch.stdout, "waiting for a file")
                start = time.perf_counter()
                file.write_text(_TEST.format(marker=_MARKER, number=number + 1))
                _read_until(watch.stdout, "1 passed")
                times.append(time.perf_counter() - start)
        finally:
            watch.terminate()
            watch.communicate()
    yield speed_up(median(times), by_hand, "with torchrun by hand", 4)
