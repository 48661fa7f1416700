"""AMD GPUs, read from the kernel's KFD topology in the way that the ROCm runtime numbers them."""

import errno
import os
from pathlib import Path

from pytest_ortrocm.devices.gpu import Gpu

TOPOLOGY = "sys/class/kfd/kfd/topology/nodes"
ACCESS_FIX = "add your user to the group that owns it (usually render) and log in again"
# By PCI device id. Any other GPU goes by its architecture.
MODELS = {
    0x66A1: "MI50",
    0x738C: "MI100",
    0x738E: "MI100",
    0x7408: "MI250X",
    0x740C: "MI250",
    0x740F: "MI210",
    0x74A0: "MI300A",
    0x74A1: "MI300X",
    0x74A2: "MI308X",
    0x74A5: "MI325X",
    0x74B5: "MI300X",
    0x75A0: "MI350X",
    0x75A3: "MI355X",
}
_VRAM_HEAPS = (1, 2)


def read_gpus(root: Path) -> tuple[list[Gpu], list[str]]:
    """The GPUs that this process can use, and the reason for each that it cannot."""
    try:
        nodes = sorted((node for node in (root / TOPOLOGY).iterdir() if node.name.isdigit()), key=lambda n: int(n.name))
    except OSError:
        return [], []
    gpus: list[Gpu] = []
    notes = []
    for node in nodes:
        try:
            facts = _properties(node / "properties")
        except OSError as error:
            cause = "the device cgroup hides it" if error.errno == errno.EPERM else error.strerror
            notes.append(f"KFD node {node.name} cannot be read ({cause}), so it is left out")
            continue
        if not facts.get("simd_count"):
            continue
        minor = facts.get("drm_render_minor", 0)
        if not 128 <= minor <= 255:
            return [], [f"KFD node {node.name} has the render minor {minor}, so ROCm finds no GPU at all"]
        device = f"dev/dri/renderD{minor}"
        if (refusal := _try_open(root / device)) is None:
            gpus.append(_gpu(len(gpus), node, facts))
        elif refusal.errno in (errno.ENOENT, errno.EPERM):
            notes.append(f"/{device} cannot be opened ({refusal.strerror}), so that GPU is left out")
        else:
            return [], [f"/{device} cannot be opened ({refusal.strerror}), so ROCm finds no GPU at all{_fix(refusal)}"]
    if (gpus or notes) and (refusal := _try_open(root / "dev/kfd")):
        return [], [f"/dev/kfd cannot be opened ({refusal.strerror}), so no AMD GPU can be used{_fix(refusal)}"]
    return gpus, notes


def _fix(refusal: OSError) -> str:
    return f"; {ACCESS_FIX}" if refusal.errno == errno.EACCES else "; a container needs --device for it"


def _try_open(path: Path) -> OSError | None:
    try:
        os.close(os.open(path, os.O_RDWR))
    except OSError as error:
        return error
    return None


def _properties(path: Path) -> dict[str, int]:
    rows = (line.split() for line in path.read_text(errors="replace").splitlines())
    return {row[0]: int(row[1]) for row in rows if len(row) == 2 and row[1].isdecimal()}


def _gpu(index: int, node: Path, facts: dict[str, int]) -> Gpu:
    version = facts.get("gfx_target_version", 0)
    arch = f"gfx{version // 10000 % 100}{version // 100 % 100:x}{version % 100:x}" if version else "unknown"
    banks = map(_properties, node.glob("mem_banks/*/properties"))
    return Gpu(
        index=index,
        key=f"render{facts['drm_render_minor']}",
        arch=arch,
        model=MODELS.get(facts.get("device_id", 0), arch),
        uuid=f"GPU-{facts['unique_id']:016x}" if facts.get("unique_id") else Gpu.uuid,
        vram=sum(bank.get("size_in_bytes", 0) for bank in banks if bank.get("heap_type") in _VRAM_HEAPS) or None,
        group=f"{facts['hive_id']:x}" if facts.get("hive_id") else "",
    )
