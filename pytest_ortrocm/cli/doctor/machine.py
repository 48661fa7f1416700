"""The machine: its GPUs, masks, device files, locks, launchers and shared memory."""

import grp
import os
import shutil
import stat
from collections.abc import Iterator, Mapping
from importlib import metadata
from pathlib import Path
from typing import Any

from pytest_ortrocm.cli.doctor.check import Check
from pytest_ortrocm.devices.inventory import Inventory, describe, sysroot
from pytest_ortrocm.devices.kfd import ACCESS_FIX
from pytest_ortrocm.devices.locks import LockFolder
from pytest_ortrocm.devices.masks import CUDA, HIP
from pytest_ortrocm.engine.settings import outer_launcher
from pytest_ortrocm.errors import InputError
from pytest_ortrocm.launch.launchers import LAUNCHERS, mpirun
from pytest_ortrocm.launch.site import activated
from pytest_ortrocm.words import count

LEAST_SHM = 2**30  # RCCL, MPI and data loaders all use it; Docker's default is 64 MiB
_INSTALL = {"mpirun": "install Open MPI or MPICH", "deepspeed": "pip install deepspeed", "torchrun": "install torch"}


def gpu_table(inventory: Inventory, environ: Mapping[str, str]) -> list[dict[str, Any]]:
    holders = {key: claim.owner for claim in LockFolder(environ).claims() if not claim.waiting for key in claim.keys}
    groups = list(dict.fromkeys(gpu.group for gpu in inventory.gpus if gpu.group))
    return [
        {
            **{key: getattr(gpu, key) for key in ("index", "arch", "sku", "vram", "uuid")},
            "xgmi_group": groups.index(gpu.group) if gpu.group else None,
            "visible": gpu in inventory.visible,
            "held_by": holders.get(gpu.key),
        }
        for gpu in inventory.gpus
    ]


def show_gpus(gpus: list[dict[str, Any]]) -> str:
    rows = [("GPU", "model", "arch", "memory", "XGMI group", "visible", "held by")]
    for gpu in gpus:
        memory = f"{gpu['vram'] / 2**30:.0f} GiB" if gpu["vram"] else "unknown"
        group = "-" if gpu["xgmi_group"] is None else str(gpu["xgmi_group"])
        visible = "yes" if gpu["visible"] else "no"
        rows.append((str(gpu["index"]), gpu["sku"], gpu["arch"], memory, group, visible, gpu["held_by"] or "-"))
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    lines = ["  ".join(map(str.ljust, row, widths)).rstrip() for row in rows]
    return "\n".join(lines) + "\n\n" if gpus else ""


def checks(inventory: Inventory, environ: Mapping[str, str]) -> Iterator[Check]:
    if inventory.gpus:
        yield Check("GPUs", "ok", f"{describe(inventory.gpus)}; {len(inventory.visible)} visible")
    else:
        fix = "load the amdgpu driver; give a container --device /dev/kfd --device /dev/dri; or use --rocm-emulate=N"
        yield Check("GPUs", "problem", "no GPU was found, so suites that need one are skipped", fix)
    for note in inventory.notes:
        fix = "if the GPU is meant to be here, give the container or job its device file, and your user its group"
        yield Check("GPUs", "note" if inventory.gpus else "problem", note, fix)
    yield from _masks(inventory, environ)
    if not inventory.emulated:
        yield from _device_files(sysroot(environ))
    yield _lock_folder(environ)
    yield from _launchers(activated(environ))
    if launcher := outer_launcher(environ):
        yield Check("environment", "problem", f"this is a rank of {launcher}", "run pytest outside the launcher")
    size = shutil.disk_usage("/dev/shm").total if os.path.isdir("/dev/shm") else 0
    small = size < LEAST_SHM
    fix = "give the container --shm-size=8g, or --ipc=host" * small
    yield Check("/dev/shm", "problem" if small else "ok", f"{size / 2**30:.3g} GiB", fix)


def _masks(inventory: Inventory, environ: Mapping[str, str]) -> Iterator[Check]:
    for mask in inventory.masks:
        kept = ",".join(str(gpu.index) for gpu in mask.kept) or "none"
        detail = f"{mask.setting} keeps {len(mask.kept)} of {count(mask.before)}: {kept}"
        if mask.cause or not mask.kept:
            fix = f"unset {mask.variable}, or list indices from 0 with commas and no spaces"
            yield Check("mask", "problem", f"{detail}; {mask.cause}" if mask.cause else detail, fix)
        else:
            yield Check("mask", "ok", detail)
    if inventory.backend == "rocm" and HIP in environ and CUDA in environ:
        yield Check("mask", "ok", f"{CUDA} has no effect, because {HIP} is set")


def _device_files(root: Path) -> Iterator[Check]:
    files = [*root.glob("dev/kfd"), *sorted(root.glob("dev/dri/renderD*")), *root.glob("dev/nvidiactl")]
    alike: dict[tuple[str, bool], list[str]] = {}
    for path in files:
        status = path.stat()
        try:
            group = grp.getgrgid(status.st_gid).gr_name
        except KeyError:
            group = str(status.st_gid)
        key = f"{stat.filemode(status.st_mode)} group {group}", os.access(path, os.R_OK | os.W_OK)
        alike.setdefault(key, []).append(path.name)
    for (mode, usable), names in alike.items():
        shown = ", ".join(names) if len(names) <= 3 else f"{names[0]}, {names[1]} to {names[-1]}"
        yield Check("device files", "ok" if usable else "problem", f"{shown}: {mode}", "" if usable else ACCESS_FIX)


def _lock_folder(environ: Mapping[str, str]) -> Check:
    folder = LockFolder(environ)
    try:
        if not isinstance(hold := folder.take([], "ortrocm doctor"), str):
            hold.release()
    except InputError as error:
        return Check("lock folder", "problem", str(error), f"chmod 1777 {folder.path}")
    return Check("lock folder", "ok", str(folder.path))


def _launchers(env: Mapping[str, str]) -> Iterator[Check]:
    for name, fix in _INSTALL.items():
        launcher = LAUNCHERS[name]
        if missing := launcher.missing(env):
            yield Check(name, "note", f"needs {missing}; its suites are skipped", fix)
        elif program := name == "mpirun" and mpirun.find(env):
            try:
                yield Check(
                    name, "ok", f"{program}: {' '.join(mpirun.version(program).split()[:6]).split(' Report')[0]}"
                )
            except InputError as error:
                yield Check(name, "problem", str(error), fix)
        else:
            package = str(launcher.module).partition(".")[0]
            version = next((found.version for found in metadata.distributions(name=package)), "")
            yield Check(name, "ok", f"python -m {launcher.module} ({package} {version})")
