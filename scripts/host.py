"""Whether this machine can take the CPU stack."""

import os
import platform
import shlex
import shutil
import subprocess
import sys
from pathlib import Path

from scripts.steps import SetupError

VERSIONS = ("3.11", "3.12", "3.10")  # that both the plugin and ONNX Runtime's training wheels support
LAST_RELEASE = "ONNX Runtime 1.19.2, the last release with training,"
DISK_GB = 6


def ask(python: str | Path, code: str) -> str:
    """What the interpreter prints; nothing if it does not run."""
    try:
        result = subprocess.run([python, "-c", code], capture_output=True, text=True)
    except OSError:
        return ""
    return "" if result.returncode else result.stdout.strip()


def check_platform() -> None:
    if (platform.system(), platform.machine()) != ("Linux", "x86_64"):
        raise SetupError(f"{LAST_RELEASE} has wheels for Linux x86_64, not {platform.system()} {platform.machine()}.")


def base_python() -> str:
    """The running interpreter if the stack supports it, or else one on PATH that it does."""
    for python in (sys.executable, *(f"python{version}" for version in VERSIONS)):
        if ask(python, "import sys; print(*sys.version_info[:2], sep='.')") in VERSIONS:
            return python
    raise SetupError(
        f"{LAST_RELEASE} has no wheel for Python {platform.python_version()}, and PATH has no Python "
        f"{', '.join(sorted(VERSIONS))}. Name one: make PYTHON=/path/to/python3.11 ..."
    )


def check_disk(folder: Path) -> None:
    free = shutil.disk_usage(folder).free / 1e9
    if free < DISK_GB:
        raise SetupError(f"the packages take about {DISK_GB} GB, and {folder} has {free:.1f} GB free.")


def check_toolchain(python: str | Path) -> None:
    compiler = shlex.split(os.environ.get("CXX") or "c++")[0]
    if not shutil.which(compiler):
        raise SetupError(f"ORTModule's extensions need a C++ compiler, and {compiler} was not found (Debian: g++).")
    headers = Path(ask(python, "import sysconfig; print(sysconfig.get_path('include'))"))
    if not (headers / "Python.h").exists():
        raise SetupError(f"ORTModule's extensions need Python.h, which is not in {headers} (Debian: python3-dev).")
