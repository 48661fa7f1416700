"""These run wherever there is a real GPU that torch can use. They need it to be idle."""

import json
import os
import subprocess
import sys

import pytest
from harness import alive, wait_for

from pytest_ortrocm.devices.inventory import discover

MACHINE = discover(os.environ)
pytestmark = [pytest.mark.skipif(not MACHINE.visible, reason="needs a real GPU"), pytest.mark.xdist_group("gpu")]

HOG = """
import torch
block = torch.ones(2**30, device='cuda')
signal.signal(signal.SIGTERM, signal.SIG_IGN)
mark('rank')
forever()
"""
WORK = """
import torch
def test_work(process_group, device, world_size):
    assert (device.type, torch.cuda.device_count()) == ("cuda", 1)
    total = torch.ones(4, 4, device=device) @ torch.ones(4, 4, device=device)
    torch.distributed.all_reduce(total)
    assert total[0, 0].item() == 4 * world_size
"""


@pytest.fixture(autouse=True)
def real_machine(project):
    project.setenv("ORTROCM_SYSROOT", "/")
    for mask in MACHINE.masks:
        project.setenv(mask.variable, mask.value)


def launches(project):
    return [
        launch
        for item in json.loads((project.path / "r/report.json").read_text())["items"]
        for launch in item["launches"]
    ]


def free_memory():
    code = "import torch; print(sum(torch.cuda.mem_get_info(n)[0] for n in range(torch.cuda.device_count())))"
    return int(subprocess.run([sys.executable, "-c", code], capture_output=True, check=True).stdout)


def test_discovery_agrees_with_torch_and_too_few_gpus_skip(project):
    checks = {check["name"]: check for check in json.loads(project.cli("doctor", "--json").out)["checks"]}
    assert checks["torch"]["status"] == "ok"
    project.manifest(it={"command": ["false"], "gpus": len(MACHINE.visible) + 1, "launcher": "direct"})
    run = project.run()
    assert run.outcomes == {"it": "skipped"}
    assert MACHINE.visible[0].sku in run.out


@pytest.mark.parametrize("warm", [False, True])
def test_torch_computes_on_the_lease_under_each_launcher(project, warm):
    project.write("test_it.py", WORK)
    project.write("none.py", "import torch\nassert not torch.cuda.is_available()")
    defaults = {"pytest": "test_it.py", "gpus": 1, "preload": ["torch", "torch.utils.cpp_extension"]}
    suites = {f"under_{name}": {"launcher": name} for name in ("direct", "torchrun", "mpirun")}
    project.manifest(
        defaults=defaults, **suites, shared={"launcher": "mpirun", "ranks": 2}, none={"script": "none.py", "gpus": 0}
    )
    assert "= 5 passed" in project.run("--rocm-report=r", *["--rocm-cold"] * (not warm)).out
    assert [launch["warm"] for launch in launches(project)] == [warm] * 5


@pytest.mark.parametrize("code", ["torch.ones(1, device='cuda')", "torch._C._cuda_getDeviceCount()"])
def test_a_preload_that_starts_the_runtime_is_caught(project, code):
    project.write("test_it.py", WORK)
    project.write("eager.py", f"import torch\n{code}")
    project.manifest(it={"pytest": "test_it.py", "gpus": 1, "preload": ["eager"]})
    run = project.run()
    assert (run.status, "it ran cold, because" in run.out) == (0, True)


def test_a_marked_test_passes_and_too_large_a_batch_is_named(project):
    project.write(
        "test_it.py",
        """
        import pytest, torch
        @pytest.mark.rocm
        @pytest.mark.parametrize("batch", [8, 2**40])
        def test_batch(device, batch): assert torch.ones(batch, device=device).is_cuda
        """,
    )
    run = project.run()
    assert run.outcomes["test_batch[8]"] == "passed"
    assert run.message(f"test_batch[{2**40}]").startswith("out of memory: ")


@pytest.mark.parametrize("end", ["timeout", "SIGKILL"])
@pytest.mark.parametrize("preload", [[], ["torch"]])
def test_memory_is_back_at_its_idle_level(project, end, preload):
    idle = free_memory()
    project.code("it.py", HOG)
    project.manifest(it={"script": "it.py", "gpus": 1, "launcher": "torchrun", "timeout": 25, "preload": preload})
    started = project.start()
    rank = project.await_mark("rank")
    assert free_memory() < idle - 2**32
    if end == "SIGKILL":
        started.process.kill()
        wait_for(lambda: not alive(rank), "the rank to end", 10)
    else:
        assert started.finish().message("it") == "timed out after 25 s (timeout)"
    wait_for(lambda: free_memory() > idle - 2**26, "the memory to come back", 15)
