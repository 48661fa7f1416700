"""torch, ONNX Runtime and mpi4py. Each is imported in a child, because a broken one can crash or hang."""

import json
import os
import signal
import subprocess
import sys
import tempfile
from collections.abc import Collection, Iterator, Mapping
from contextlib import suppress
from typing import Any

from pytest_ortrocm.cli.doctor.check import Check
from pytest_ortrocm.devices.inventory import Inventory
from pytest_ortrocm.diagnose.ranks import describe_status
from pytest_ortrocm.errors import InputError
from pytest_ortrocm.launch.launchers import mpirun
from pytest_ortrocm.launch.site import activated
from pytest_ortrocm.spec.modules import is_installed
from pytest_ortrocm.words import count

PATIENCE = 180.0  # a first import from a network file system is that slow
BUILD_EXTENSIONS = "python -m onnxruntime.training.ortmodule.torch_cpp_extensions.install"
_PROVIDERS = {"rocm": "ROCMExecutionProvider", "cuda": "CUDAExecutionProvider", "cpu": "CPUExecutionProvider"}
_TORCH = """
import torch
hip, cuda = torch.version.hip, torch.version.cuda
build = f"ROCm {hip}" if hip else f"CUDA {cuda}" if cuda else "the CPU"
facts = [torch.__version__, build, torch.cuda.device_count() if torch.cuda.is_available() else 0]
"""
_ORT = "import onnxruntime as ort; facts = [ort.__version__, ort.get_available_providers()]"
_ORTMODULE = """
from onnxruntime.training import ortmodule
from onnxruntime.training.ortmodule.torch_cpp_extensions import is_installed
error = getattr(ortmodule, "_FALLBACK_INIT_EXCEPTION", None)
facts = [is_installed(ortmodule.ORTMODULE_TORCH_CPP_DIR), str(error or "")]
"""
_MPI = """
import mpi4py
mpi4py.rc.initialize = False
from mpi4py import MPI
facts = [mpi4py.__version__, MPI.Get_library_version()]
"""


def _probe(code: str, environ: Mapping[str, str]) -> Any:
    """The ``facts`` that the code leaves. Raises ``InputError`` with the reason if it does not get that far."""
    with tempfile.NamedTemporaryFile() as answer, tempfile.TemporaryFile() as errors:
        code += "\nimport json, sys\nwith open(sys.argv[1], 'w') as file: json.dump(facts, file)"
        command, nothing = [sys.executable, "-c", code, answer.name], subprocess.DEVNULL
        child = subprocess.Popen(
            command, env=environ, stdin=nothing, stdout=nothing, stderr=errors, start_new_session=True
        )
        try:
            child.wait(PATIENCE)
        except subprocess.TimeoutExpired:
            raise InputError(f"importing it did not finish within {PATIENCE:g} s") from None
        finally:
            if child.returncode is None:
                os.killpg(child.pid, signal.SIGKILL)
        with suppress(ValueError):
            return json.load(answer)
        errors.seek(max(0, errors.tell() - 4000))
        said = errors.read().decode(errors="replace").strip().splitlines()
        raise InputError(f"importing it failed ({describe_status(child.returncode)}): {''.join(said[-1:])}")


def checks(inventory: Inventory, environ: Mapping[str, str], only: Collection[str] = ()) -> Iterator[Check]:
    env = activated(environ)
    for name, module, examine, fix in (
        ("torch", "torch", _torch, "install the torch build for your GPUs"),
        ("onnxruntime", "onnxruntime", _ort, "install an onnxruntime-training build for your GPUs"),
        ("ORTModule", "onnxruntime.training.ortmodule", _ortmodule, "use onnxruntime-training 1.19.2 with torch 2.4"),
        ("mpi4py", "mpi4py", _mpi4py, "pip install --no-binary mpi4py --force-reinstall mpi4py, with your MPI on PATH"),
    ):
        if only and name not in only:
            continue
        if not is_installed(module):
            yield Check(name, "note", "not installed; suites that require it are skipped", fix)
            continue
        try:
            detail, trouble = examine(inventory, env)
        except InputError as error:
            detail, trouble = "", str(error)
        fix = BUILD_EXTENSIONS if "extensions" in trouble else fix
        yield (
            Check(name, "problem", "; ".join(filter(None, [detail, trouble])), fix)
            if trouble
            else Check(name, "ok", detail)
        )


def _torch(inventory: Inventory, env: Mapping[str, str]) -> tuple[str, str]:
    version, build, seen = _probe(_TORCH, env)
    wrong = inventory.backend != "cpu" and seen != len(inventory.visible)
    return f"{version}, built for {build}, sees {count(seen)}", f"it should see {len(inventory.visible)}" * wrong


def _ort(inventory: Inventory, env: Mapping[str, str]) -> tuple[str, str]:
    version, providers = _probe(_ORT, env)
    wanted = _PROVIDERS[inventory.backend]
    # A build for inference alone has no ORTModule to fall back silently.
    lacking = wanted not in providers and is_installed("onnxruntime.training.ortmodule")
    return f"{version}, with {', '.join(providers)}", f"it lacks {wanted}" * lacking


def _ortmodule(_inventory: Inventory, env: Mapping[str, str]) -> tuple[str, str]:
    built, error = _probe(_ORTMODULE, env)
    if not built:
        return "imports", "its torch extensions are not built"
    return "imports, and its torch extensions are built", " ".join(error.split())


def _mpi4py(_inventory: Inventory, env: Mapping[str, str]) -> tuple[str, str]:
    version, library = _probe(_MPI, env)
    detail = f"{version}, on {' '.join(library.replace(chr(0), '').splitlines()[0].split(',')[0].split())}"
    if not (program := mpirun.find(env)):
        return detail, ""
    theirs = mpirun.version(program)
    return detail, "" if _family(library) == _family(theirs) else f"but {program} is {_family(theirs)}"


def _family(text: str) -> str:
    """Builds of one family can start each other's ranks."""
    if not mpirun.is_open_mpi(text):
        return "of the MPICH family"
    return f"Open MPI {next((word.lstrip('v')[0] for word in text.split() if word.lstrip('v')[:1].isdigit()), '')}"
