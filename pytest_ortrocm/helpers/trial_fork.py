"""The throwaway fork that shows whether a warm parent's forks can compute, and obey their masks.

Whether an import has started the GPU runtime cannot be seen from outside, so this really uses the device.
"""

import ctypes
import os
import sys
from typing import NoReturn

from pytest_ortrocm.devices.masks import narrowed
from pytest_ortrocm.helpers.processes import read_proc

# For each runtime: its library, and its calls to start and to count devices.
_RUNTIMES = (("libamdhip64.so", "hipInit", "hipGetDeviceCount"), ("libcuda.so", "cuInit", "cuDeviceGetCount"))


def main() -> NoReturn:
    if torch := sys.modules.get("torch"):
        torch.ones(256, 256).mm(torch.ones(256, 256))  # hangs in a fork if the parent has used OpenMP's threads
    if not (pid := os.fork()):
        os.environ.update(narrowed("cpu", ()))
        try:
            os._exit(bool(_usable_devices()))
        finally:
            os._exit(0)
    if os.waitpid(pid, 0)[1]:
        sys.exit("a fork with every GPU masked could still use one")
    if os.environ["ORTROCM_BACKEND"] != "cpu" and (seen := _usable_devices()) not in (1, None):
        sys.exit(f"a fork masked to one GPU could use {seen}")
    os._exit(0)


def _usable_devices() -> int | None:
    """How many GPUs this process can use; None if it has loaded nothing that could use one."""
    if torch := sys.modules.get("torch"):
        if torch.ones(8, device="cuda").sum().item() != 8:
            return 0
        return int(torch.cuda.device_count())
    mapped = {line.split(None, 5)[-1] for line in read_proc("self", "maps").splitlines()}
    for name, start, count in _RUNTIMES:
        for path in (path for path in mapped if name in path):
            runtime, devices = ctypes.CDLL(path), ctypes.c_int()
            return 0 if runtime[start](0) or runtime[count](ctypes.byref(devices)) else devices.value
    return None
