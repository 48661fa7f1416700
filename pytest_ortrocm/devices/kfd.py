"""AMD GPUs, read from the kernel's KFD topology in the way that the ROCm runtime numbers them."""

import errno
import os
from pathlib import Path

from pytest_ortrocm.devices.gpu import UNKNOWN_ARCH, Gpu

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
    0x74A9: "MI300X",
    0x74B5: "MI300X",
    0x74B9: "MI325X",
    0x74BD: "MI300X",
    0x75A0: "MI350X",
    0x75A3: "MI355X",
}
_NAMED_SINCE_0_2 = (0x74A9, 0x74B9, 0x74BD)
# The topology does not say whether a GPU is integrated, but these architectures exist only inside processors.
INTEGRATED_ARCHS = {
    *("gfx801", "gfx810", "gfx902", "gfx909", "gfx90c"),
    *("gfx1013", "gfx1033", "gfx1035", "gfx1036", "gfx1037"),
    *("gfx1103", "gfx1150", "gfx1151", "gfx1152", "gfx1153"),
}
_VRAM_HEAPS = (1, 2)


def read_gpus(root: Path, slurm_job: str | None = None) -> tuple[list[Gpu], list[str]]:
    """The GPUs that this process can use, and the reason for each that it cannot.

    Inside ``slurm_job``, the GPUs that the device cgroup hides are those of other jobs, and need no reason.
    """
    try:
        nodes = sorted((node for node in (root / TOPOLOGY).iterdir() if node.name.isdigit()), key=lambda n: int(n.name))
    except OSError:
        return [], []
    gpus: list[Gpu] = []
    left_out: dict[str, OSError] = {}  # by the note that explains it
    for node in nodes:
        try:
            facts = _properties(node / "properties")
        except OSError as error:
            cause = "the device cgroup hides it" if error.errno == errno.EPERM else error.strerror
            left_out[f"KFD node {node.name} cannot be read ({cause}), so it is left out"] = error
            continue
        if not facts.get("simd_count"):
            continue
        minor = facts.get("drm_render_minor", 0)
        if not 128 <= minor <= 255:
            return [], [f"KFD node {node.name} has the render minor {minor}, so ROCm finds no GPU at all"]
        device = f"dev/dri/renderD{minor}"
        refusal = _try_open(root / device)
        if refusal is None:
            gpus.append(_gpu(len(gpus), node, facts))
        elif refusal.errno in (errno.ENOENT, errno.EPERM):
            left_out[f"/{device} cannot be opened ({refusal.strerror}), so that GPU is left out"] = refusal
        else:
            return [], [f"/{device} cannot be opened ({refusal.strerror}), so ROCm finds no GPU at all{_fix(refusal)}"]
    if not gpus and not left_out:
        return [], []
    refusal = _try_open(root / "dev/kfd")
    if refusal:
        return [], [f"/dev/kfd cannot be opened ({refusal.strerror}), so no AMD GPU can be used{_fix(refusal)}"]
    if not slurm_job:
        return gpus, list(left_out)
    notes = [note for note, error in left_out.items() if error.errno != errno.EPERM]
    if not gpus and not notes:
        notes.append(f"Slurm job {slurm_job} was given none of this node's AMD GPUs; ask for some with --gres=gpu:N")
    return gpus, notes


def is_hidden(device: Path) -> bool:
    """Whether a device cgroup withholds the device. A file's mode refuses with EACCES instead."""
    refusal = _try_open(device)
    return refusal is not None and refusal.errno == errno.EPERM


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


def read_text(path: Path) -> str:
    """The text of a file of the kernel's, which is empty if it cannot be read."""
    try:
        return path.read_text(errors="replace")
    except OSError:
        return ""


def read_number(path: Path) -> int | None:
    """The number in a sysfs file, or None if it cannot be read."""
    try:
        return int(path.read_bytes())
    except (OSError, ValueError):
        return None


def _arch(facts: dict[str, int]) -> str:
    version = facts.get("gfx_target_version")
    if not version:
        return UNKNOWN_ARCH
    return f"gfx{version // 10000 % 100}{version // 100 % 100:x}{version % 100:x}"


def _pci_address(facts: dict[str, int]) -> str:
    """As hipDeviceGetPCIBusId gives it. The kernel puts a partition's number in the place of the function."""
    location = facts.get("location_id")
    if not location:
        return ""
    return f"{facts.get('domain', 0):04x}:{location >> 8 & 0xFF:02x}:{location >> 3 & 0x1F:02x}.{location & 7}"


def _vram(node: Path) -> int | None:
    try:
        banks = [_properties(path) for path in node.glob("mem_banks/*/properties")]
    except OSError:
        return None
    return sum(bank.get("size_in_bytes", 0) for bank in banks if bank.get("heap_type") in _VRAM_HEAPS) or None


def _gpu(index: int, node: Path, facts: dict[str, int]) -> Gpu:
    arch = _arch(facts)
    has_cpu_cores = bool(facts.get("cpu_cores_count"))  # old kernels list an APU's CPU and GPU as one node
    return Gpu(
        index=index,
        key=f"render{facts['drm_render_minor']}",
        arch=arch,
        model=MODELS.get(facts.get("device_id", 0), arch),
        uuid=f"GPU-{facts['unique_id']:016x}" if facts.get("unique_id") else Gpu.uuid,
        vram=_vram(node),
        group=f"{facts['hive_id']:x}" if facts.get("hive_id") else "",
        pci=_pci_address(facts),
        integrated=arch in INTEGRATED_ARCHS or has_cpu_cores,
        render_minor=facts["drm_render_minor"],
        kfd_id=read_number(node / "gpu_id"),
        was_unnamed=facts.get("device_id") in _NAMED_SINCE_0_2,
    )
