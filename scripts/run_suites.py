"""Run the bundled suites: on the GPUs if the active interpreter can use them, or else emulated, from .venv."""

import os
import sys
from collections.abc import Mapping, Sequence
from dataclasses import dataclass

from pytest_ortrocm.cli.doctor import libraries
from pytest_ortrocm.devices import inventory
from scripts import host
from scripts.setup_venv import ROOT, Venv
from scripts.steps import exit_on_error, perform, run_quietly, stamped

EMULATED_GPUS = 4
NEEDED = ("torch", "onnxruntime", "ORTModule")
HAS_PYTEST = "import pytest; print(int(pytest.__version__.split('.')[0]) >= 8)"


@dataclass(frozen=True)
class Plan:
    """How to start pytest."""

    command: list[str]
    env: Mapping[str, str]


def can_use_gpus(environ: Mapping[str, str]) -> bool:
    """Say what is missing, if there are GPUs that the active interpreter cannot use."""
    found = inventory.discover(environ)
    if not found.visible:
        print(f"No GPU to use: {'; '.join([found.supply, *found.losses])}.", flush=True)
        return False
    print(f"Checking that {sys.executable} can use {inventory.describe(found.visible)}", flush=True)
    problems = [check for check in libraries.checks(found, environ, NEEDED) if check.status != "ok"]
    if problems:
        print("It cannot:", *problems, sep="\n", flush=True)
    return not problems


def with_pytest(environ: Mapping[str, str]) -> dict[str, str]:
    """An environment in which the active interpreter finds pytest and the plugin. Its own packages stay untouched."""
    paths = [str(ROOT)]
    if host.ask(sys.executable, HAS_PYTEST) != "True":
        folder = ROOT / f".venv-pytest-{sys.implementation.cache_tag}"
        install = [sys.executable, "-m", "pip", "install", "--upgrade", "--target", str(folder), "pytest>=8"]
        failure = f"{sys.executable} has no pytest 8 or newer, and pip cannot install it:"
        folder.mkdir(exist_ok=True)
        perform([stamped(f"Installing pytest in {folder}", folder / "done", "", lambda: run_quietly(install, failure))])
        paths.append(str(folder))
    return {**environ, "PYTHONPATH": os.pathsep.join(filter(None, [*paths, environ.get("PYTHONPATH")]))}


def plan(arguments: Sequence[str], environ: Mapping[str, str], venv: Venv) -> Plan:
    """Set up what the run needs, and return how to start it."""
    if not any(argument.partition("=")[0] == "--rocm-emulate" for argument in arguments):
        if can_use_gpus(environ):
            return Plan([sys.executable, "-m", "pytest", *arguments], with_pytest(environ))
        print(f"Emulating {EMULATED_GPUS} GPUs on the CPU.", flush=True)
        arguments = [f"--rocm-emulate={EMULATED_GPUS}", *arguments]
    venv.set_up()
    return Plan([str(venv.python), "-m", "pytest", *arguments], environ)


def main() -> None:
    chosen = plan(sys.argv[1:], os.environ, Venv())
    os.execve(chosen.command[0], chosen.command, chosen.env)


if __name__ == "__main__":
    exit_on_error(main)
