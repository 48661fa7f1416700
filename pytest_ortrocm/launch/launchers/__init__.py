"""The launchers that ``spec.extensions`` lists. Each is a file here, which defines ``LAUNCHER``."""

from importlib import import_module

from pytest_ortrocm.launch.launchers.base import Launcher
from pytest_ortrocm.spec import extensions

LAUNCHERS: dict[str, Launcher] = {name: import_module(f"{__name__}.{name}").LAUNCHER for name in extensions.LAUNCHERS}
