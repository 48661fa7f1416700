"""Many small tests on one real GPU: sharing it by memory, against pytest-xdist with no protection."""

import os
from collections.abc import Iterator
from pathlib import Path

from benchmarks.timing import PYTEST, Figure, speed_up, timed
from pytest_ortrocm.devices.inventory import discover

TESTS = 800
WORKERS = (4, 8, 16)
_TESTS = f"""
import pytest, torch


@pytest.mark.parametrize("seed", range({TESTS}))
def test_layer(seed):
    torch.manual_seed(seed)
    layer = torch.nn.Sequential(torch.nn.Linear(6, 8), torch.nn.LayerNorm(8), torch.nn.GELU()).double().cuda()
    assert torch.autograd.gradcheck(layer, torch.randn(8, 6, dtype=torch.double, device="cuda", requires_grad=True))
"""


def small_tests(folder: Path) -> Iterator[Figure]:
    if not discover(os.environ).visible:
        print("sharing needs a real GPU, and was not measured")
        return
    (folder / "test_it.py").write_text(_TESTS)
    passed = f"{TESTS} passed"
    rivals = {number: timed([*PYTEST, "-p", "no:ortrocm", f"-n{number}"], folder, passed) for number in WORKERS}
    best = min(rivals, key=rivals.__getitem__)
    default = '--rocm-default=gpus=1, vram="1GiB", preload=["torch"]'
    ours = timed([*PYTEST, "--rocm-gpus=1", default], folder, passed)
    yield speed_up(ours, rivals[best], f"with -n {best}, the best of {WORKERS}", 1)
