"""NVIDIA GPUs, as ``nvidia-smi`` lists them."""

import re
import shutil
import subprocess
from collections.abc import Mapping
from pathlib import Path

from pytest_ortrocm.devices.gpu import Gpu

_PATIENCE = 30
_BRANDS = ("NVIDIA", "Tesla", "GeForce", "Quadro")


def read_gpus(root: Path, environ: Mapping[str, str]) -> tuple[list[Gpu], list[str]]:
    """The GPUs in PCI order, or the reason why an installed driver lists none."""
    if not (program := shutil.which("nvidia-smi", path=environ.get("PATH"))):
        return [], ["NVIDIA's driver is loaded, but nvidia-smi is not on PATH"] * (root / "dev/nvidiactl").exists()
    command = [program, "--query-gpu=uuid,memory.total,compute_cap,name", "--format=csv,noheader,nounits"]
    try:
        done = subprocess.run(
            command, capture_output=True, errors="replace", timeout=_PATIENCE, stdin=subprocess.DEVNULL
        )
    except (OSError, subprocess.TimeoutExpired) as error:
        return [], [f"nvidia-smi failed: {error}"]
    rows = [[cell.strip() for cell in line.split(",", 3)] for line in done.stdout.splitlines()]
    rows = [row for row in rows if len(row) == 4 and re.fullmatch(r"GPU-[\w-]+", row[0])]
    if done.returncode or not rows:
        return [], [f"nvidia-smi lists no GPU: {' '.join((done.stdout + done.stderr).split()):.200}"]
    gpus = [
        Gpu(index, uuid, f"sm_{cap.replace('.', '')}", _model(name), uuid, int(mib) * 2**20 if mib.isdigit() else None)
        for index, (uuid, mib, cap, name) in enumerate(rows)
    ]
    return gpus, []


def _model(name: str) -> str:
    """``Tesla V100-SXM2-16GB`` is a V100, and ``NVIDIA GeForce RTX 4090`` an RTX4090."""
    words = [word for word in re.findall(r"[A-Za-z0-9]+", name) if word not in _BRANDS]
    last = next((n for n, word in enumerate(words) if any(map(str.isdigit, word))), len(words))
    return "".join(words[: last + 1]) or "NVIDIA"
