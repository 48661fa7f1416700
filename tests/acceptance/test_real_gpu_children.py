"""Warm children on a real GPU. These run wherever there is one that torch can use, and need it to be idle."""

from harness import need_modules
from real_gpu import needs_real_gpu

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
