"""``mpirun`` from Open MPI 4 or 5, or from MPICH and its relatives."""

import os
import shutil
import subprocess
from collections.abc import Mapping

from pytest_ortrocm.errors import InputError
from pytest_ortrocm.launch.launchers.base import Launcher, Layout

_PATIENCE = 60
_versions: dict[str, str] = {}  # by program


def find(env: Mapping[str, str]) -> str | None:
    names = [env["ORTROCM_MPIRUN"]] if env.get("ORTROCM_MPIRUN") else ["mpirun", "mpiexec"]
    found = (shutil.which(name, path=env.get("PATH")) for name in names)
    return next((os.path.abspath(path) for path in found if path), None)


def version(program: str, env: Mapping[str, str] = os.environ) -> str:
    """What it prints for ``--version``. A job's thread must pass ``env``: pytest keeps changing ``os.environ``."""
    if program in _versions:
        return _versions[program]
    try:
        done = subprocess.run(
            [program, "--version"],
            env=env,
            stdin=subprocess.DEVNULL,
            capture_output=True,
            errors="replace",
            timeout=_PATIENCE,
        )
    except (OSError, subprocess.TimeoutExpired) as error:
        raise InputError(f"{program} --version failed: {error}") from None
    _versions[program] = done.stdout + done.stderr
    return _versions[program]


def is_open_mpi(text: str) -> bool:
    return "Open MPI" in text or "OpenRTE" in text


def _open_mpi_options(layout: Layout) -> list[str]:
    options = ["--bind-to", "none"]  # separate mpiruns would all bind to the same cores
    if os.geteuid() == 0:
        options.append("--allow-run-as-root")
    options.append("--oversubscribe")
    if len(layout.hosts) > 1:
        return [*options, "--map-by", f"ppr:{layout.local_ranks}:node"]
    # Naming the host keeps the ranks beside their lease inside a cluster's allocation too.
    return [*options, "--host", f"localhost:{layout.ranks}"]


def _hydra_options(layout: Layout) -> list[str]:
    if len(layout.hosts) > 1:
        return ["-ppn", str(layout.local_ranks)]
    return ["-launcher", "fork", "-hosts", "localhost"]


class Mpirun(Launcher):
    rank_number_variables = ("OMPI_COMM_WORLD_RANK", "PMI_RANK", "PMI_ID", "PMIX_RANK")
    is_mpi = True
    install_hint = "install Open MPI or MPICH"

    def missing(self, env: Mapping[str, str]) -> str | None:
        return None if find(env) else f"{env.get('ORTROCM_MPIRUN') or 'mpirun'} on PATH"

    def describe(self, env: Mapping[str, str]) -> str:
        program = self._program(env)
        first_words = " ".join(version(program, env).split()[:6])
        return f"{program}: {first_words.partition(' Report')[0]}"

    def _program(self, env: Mapping[str, str]) -> str:
        program = find(env)
        if not program:
            raise InputError(f"needs {self.missing(env)}")
        return program

    def command(self, layout: Layout, rank: list[str], env: Mapping[str, str]) -> list[str]:
        if layout.node:
            return []
        program = self._program(env)
        options = []
        said = version(program, env)
        if is_open_mpi(said):
            options = _open_mpi_options(layout)
        elif "HYDRA" in said or "Intel" in said:
            options = _hydra_options(layout)
        return [program, *options, "-n", str(layout.ranks), *rank]

    def settings(self, layout: Layout, unique: str, *, crowded: bool) -> tuple[dict[str, str], list[str]]:
        env = {"I_MPI_PIN": "0"}
        folders = []
        if crowded:
            env["OMPI_MCA_mpi_yield_when_idle"] = "1"
        if len(layout.hosts) == 1 and os.access("/dev/shm", os.W_OK):
            # Open MPI leaves its segments behind when it is killed.
            folders.append(f"/dev/shm/{unique}")
            env |= {f"OMPI_MCA_btl_{name}_backing_directory": folders[0] for name in ("sm", "vader")}
        return env, folders


LAUNCHER = Mpirun()
