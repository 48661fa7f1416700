"""Warm children, adoption and ``ortrocm watch`` on a real GPU."""

import sys
from contextlib import closing

from harness import need_modules, wait_for
from real_gpu import MACHINE, needs_real_gpu

from pytest_ortrocm.devices.state import GpuMonitor

pytestmark = needs_real_gpu

COMMON = """
import os, pytest, torch, library
import torch.multiprocessing as mp

pytestmark = pytest.mark.rocm(gpus=1, launcher="direct")

def compute(_rank=0):
    assert library.IMPORTED_BY not in (os.getpid(), os.getppid()), "this child started cold"
    assert not torch.cuda.is_initialized()
    assert torch.cuda.device_count() == 1
    ones = torch.ones(4, 4, device="cuda")
    assert (ones @ ones).sum().item() == 64
"""
SPAWNS = """
def double(_rank, tensor):
    assert library.IMPORTED_BY != os.getpid(), "this child started cold"
    tensor.mul_(2)
    torch.cuda.synchronize()

def see_none(_rank):
    assert not torch.cuda.is_available()

def test_before_the_parent_uses_the_gpu():
    assert not torch.cuda.is_initialized()
    mp.spawn(compute, nprocs=2)

@pytest.mark.parametrize("method", ["spawn", "forkserver"])
def test_after_the_parent_has_used_it(method):
    assert torch.ones(1, device="cuda").item() == 1
    mp.start_processes(compute, nprocs=2, start_method=method)

def test_a_child_that_is_masked_sees_no_gpu(monkeypatch):
    for name in ("CUDA_VISIBLE_DEVICES", "HIP_VISIBLE_DEVICES"):
        monkeypatch.setenv(name, "-1")
    mp.spawn(see_none)

def test_a_tensor_on_the_gpu_is_shared():
    tensor = torch.ones(8, device="cuda")
    torch.cuda.synchronize()
    mp.spawn(double, (tensor,))
    assert tensor.sum().item() == 16
"""
HARNESS = """
from torch.testing._internal import common_distributed

class TestHarness(common_distributed.MultiProcessTestCase):
    world_size = 1
    runTest = None  # pytest makes an instance for this name, which torch 2.4 insists on

    def setUp(self):
        super().setUp()
        self._spawn_processes()

    def test_all_reduce(self):
        assert library.IMPORTED_BY != os.getpid(), "this child started cold"
        torch.distributed.init_process_group("nccl", init_method=f"file://{self.file_name}", rank=0, world_size=1)
        total = torch.ones(1, device="cuda")
        torch.distributed.all_reduce(total)
        self.assertEqual(total.item(), 1)
"""


def outcomes(project, tests, preload):
    project.write("library.py", "import os\nIMPORTED_BY = os.getpid()")
    project.write("test_it.py", COMMON + tests)
    run = project.run("-o", f"rocm_preload=library {preload}")
    assert "ran cold" not in run.out
    return list(run.outcomes.values())


def test_warm_children_use_the_gpu(project):
    assert outcomes(project, SPAWNS, "torch") == ["passed"] * 5


def test_the_children_of_pytorchs_harness_use_the_gpu(project):
    need_modules("expecttest")
    assert outcomes(project, HARNESS, "torch.testing._internal.common_distributed") == ["passed"]


def test_pytorchs_harness_is_adopted(project):
    need_modules("expecttest")
    too_wide = f"""
    @common_distributed.skip_if_lt_x_gpu({len(MACHINE.visible) + 1})
    def test_too_wide(self): assert False
"""
    project.write("library.py", "IMPORTED_BY = None")
    project.write("test_it.py", "import os, torch, library" + HARNESS + too_wide)
    run = project.run("--rocm-adopt=pytorch", "--rocm-report=r", "-v")
    assert run.outcomes == {"test_all_reduce": "passed", "test_too_wide": "skipped"}
    assert [(len(launch["devices"]), launch["warm"]) for launch in project.launches()] == [(1, True)]
    assert "started a child cold" not in run.out


WATCHED = """
import pytest, torch
def test_plain(): assert torch.ones({number}, device="cuda").sum() == {number}
@pytest.mark.rocm(gpus=1)
def test_marked(device): assert torch.ones({number}, device=device).is_cuda
"""


def test_watch_uses_the_gpu_in_each_run_and_holds_none_between_them(project):
    project.write("pytest.ini", "[pytest]\nrocm_preload = torch")
    project.write("test_it.py", WATCHED.format(number=1))
    watch = project.spawn(sys.executable, "-m", "pytest_ortrocm", "watch")
    with closing(GpuMonitor(MACHINE, {})) as monitor:
        for runs in (1, 2, 3):
            wait_for(lambda runs=runs: watch.out.count("waiting for a file") == runs)
            assert watch.out.count("2 passed") == runs
            wait_for(lambda: not any(map(monitor.holders, MACHINE.visible)), "the GPUs to be free", 15)
            project.write("test_it.py", WATCHED.format(number=runs + 1))
    watch.process.terminate()
    assert "ran cold" not in watch.finish().out
