"""Whether each launcher is installed."""

from collections.abc import Iterator, Mapping
from importlib import metadata

from pytest_ortrocm.cli.doctor.check import Check
from pytest_ortrocm.errors import InputError
from pytest_ortrocm.launch.launchers import LAUNCHERS, mpirun
from pytest_ortrocm.launch.launchers.base import Launcher
from pytest_ortrocm.launch.site import activated


def with_ranks() -> dict[str, Launcher]:
    """The launchers that start several ranks, by name."""
    return {name: launcher for name, launcher in LAUNCHERS.items() if launcher.rank_variables}


def checks(environ: Mapping[str, str]) -> Iterator[Check]:
    env = activated(environ)
    for name, launcher in with_ranks().items():
        missing = launcher.missing(env)
        if missing:
            yield Check(name, "note", f"needs {missing}; its suites are skipped", _install_hint(launcher))
            continue
        try:
            yield Check(name, "ok", _describe(launcher, env))
        except InputError as error:
            yield Check(name, "problem", str(error), _install_hint(launcher))


def _install_hint(launcher: Launcher) -> str:
    if launcher.module:
        return f"pip install {launcher.module.partition('.')[0]}"
    return "install Open MPI or MPICH"


def _describe(launcher: Launcher, env: Mapping[str, str]) -> str:
    if launcher.module:
        package = launcher.module.partition(".")[0]
        version = next((found.version for found in metadata.distributions(name=package)), "")
        return f"python -m {launcher.module} ({package} {version})"
    program = str(mpirun.find(env))
    first_words = " ".join(mpirun.version(program).split()[:6])
    return f"{program}: {first_words.partition(' Report')[0]}"
