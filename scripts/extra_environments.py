"""What CI tests against besides .venv: AMD's runtime, the oldest supported pytest, and a recent torch."""

import argparse
import shutil
from pathlib import Path

from scripts import host
from scripts.setup_venv import ROOT, Venv
from scripts.steps import SetupError, Step, exit_on_error, perform, run_quietly, stamped

# These versions contradict constraints.txt on purpose, or are not Python packages, so they are pinned here.
HIP = "hip-runtime-amd=6.3.3"
OLDEST_PYTEST = ("pytest==8.0.0", "pluggy==1.3.0")
RECENT_TORCH = ("torch==2.13.0", "pytest==9.2.0", "expecttest", "numpy", "psutil", "pytest-xdist")


def hip(root: Path) -> Step:
    folder = root / ".venv-rocm"

    def install() -> None:
        if not shutil.which("micromamba"):
            raise SetupError(f"micromamba was not found. It is needed to install conda-forge's {HIP}.")
        command = ["micromamba", "create", "--yes", "--prefix", str(folder), "--channel", "conda-forge", HIP]
        run_quietly(command, f"micromamba cannot install {HIP}:")

    return stamped("Installing AMD's HIP runtime in .venv-rocm", folder / "hip.done", HIP, install)


def oldest_pytest(root: Path) -> Step:
    """A folder to put on PYTHONPATH, in front of .venv's own pytest."""
    venv = Venv(root)
    folder = venv.folder / "oldest-pytest"

    def install() -> None:
        pip = [str(venv.python), "-m", "pip", "install", "--no-deps", "--upgrade", "--target", str(folder)]
        run_quietly([*pip, *OLDEST_PYTEST], "pip cannot install the oldest supported pytest:")

    return stamped("Installing the oldest supported pytest", folder / "done", repr(OLDEST_PYTEST), install)


def recent_torch(root: Path) -> Step:
    folder = root / ".venv-recent"

    def install() -> None:
        run_quietly([host.base_python(), "-m", "venv", folder], f"{folder} cannot be created (Debian: python3-venv):")
        pip = [str(folder / "bin/python"), "-m", "pip", "install"]
        run_quietly([*pip, "--editable", root, *RECENT_TORCH], "pip cannot install a recent torch:")

    inputs = Venv(root).fingerprint("pyproject.toml") + repr(RECENT_TORCH)
    return stamped("Installing a recent torch in .venv-recent", folder / "packages.done", inputs, install)


ENVIRONMENTS = {"hip": hip, "oldest-pytest": oldest_pytest, "recent-torch": recent_torch}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("names", nargs="+", choices=ENVIRONMENTS)
    perform([ENVIRONMENTS[name](ROOT) for name in parser.parse_args().names])


if __name__ == "__main__":
    exit_on_error(main)
