"""Whether a suite's launcher and modules are installed."""

from collections.abc import Mapping

from pytest_ortrocm.launch.launchers import LAUNCHERS
from pytest_ortrocm.launch.site import activated
from pytest_ortrocm.schedule.supply import Skip
from pytest_ortrocm.spec.modules import is_installed
from pytest_ortrocm.spec.suite import Suite


def check_software(suite: Suite, environ: Mapping[str, str]) -> None:
    """Raises ``Skip`` if the filled-in suite's launcher or a module that it requires is missing."""
    env = dict(suite.env)
    if suite.launcher != "direct" and (missing := LAUNCHERS[suite.launcher].missing({**activated(environ), **env})):
        raise Skip(f"the launcher {suite.launcher} needs {missing}", "a launcher")
    beside = suite.target[0].rpartition("/")[0]
    folders = [suite.cwd, beside, *(f"{suite.cwd}/{part}" if part[:1] != "/" else part for part in _path(env))]
    if absent := [name for name in suite.requires if not is_installed(name, folders)]:
        raise Skip(f"needs the module{'s' * (len(absent) > 1)} {', '.join(absent)}, not installed", "a module")


def _path(env: Mapping[str, str]) -> list[str]:
    return env["PYTHONPATH"].split(":") if "PYTHONPATH" in env else []
