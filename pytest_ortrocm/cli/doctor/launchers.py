"""Whether each launcher is installed."""

from collections.abc import Iterator, Mapping

from pytest_ortrocm.cli.doctor.check import Check
from pytest_ortrocm.errors import InputError
from pytest_ortrocm.launch.environment import activated
from pytest_ortrocm.launch.launchers import LAUNCHERS
from pytest_ortrocm.launch.launchers.base import Launcher


def with_ranks() -> dict[str, Launcher]:
    """The launchers that start several ranks, by name."""
    return {name: launcher for name, launcher in LAUNCHERS.items() if launcher.starts_ranks}


def checks(environ: Mapping[str, str]) -> Iterator[Check]:
    env = activated(environ)
    for name, launcher in with_ranks().items():
        missing = launcher.missing(env)
        if missing:
            yield Check(name, "note", f"needs {missing}; its suites are skipped", launcher.install_hint)
            continue
        try:
            yield Check(name, "ok", launcher.describe(env))
        except InputError as error:
            yield Check(name, "problem", str(error), launcher.install_hint)
