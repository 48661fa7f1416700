"""pytest-xdist's private names."""

from pathlib import Path
from typing import Any

import pytest

from pytest_ortrocm.internals import gone, private
from pytest_ortrocm.internals.of_pytest import base_temp


def is_worker(config: pytest.Config) -> bool:
    return hasattr(config, "workerinput")


def has_workers(config: pytest.Config) -> bool:
    return config.pluginmanager.has_plugin("dsession")


def worker_input(config: pytest.Config) -> dict[str, Any]:
    """What the controller told this worker; nothing outside a worker."""
    return getattr(config, "workerinput", {})


def worker_output(holder: object) -> dict[str, Any]:
    """What a worker tells the controller at its end. ``holder`` is the worker's config, or the controller's node."""
    return getattr(holder, "workeroutput", {})


def stop_dealing(config: pytest.Config, reason: str) -> None:
    """In the controller: give the workers no more tests."""
    session = config.pluginmanager.get_plugin("dsession")
    if session and not private(session, "shouldstop", "pytest-xdist"):
        session.shouldstop = reason


def shared_folder(config: pytest.Config) -> Path | None:
    """The folder that the controller and all its workers can find without being told; None without xdist."""
    if not (is_worker(config) or has_workers(config)):
        return None
    own = base_temp(config)
    if own is None:
        raise pytest.UsageError("pytest-ortrocm needs pytest's tmpdir plugin to keep xdist's workers apart")
    if not is_worker(config):
        return own
    if "workerid" not in worker_input(config):
        raise gone("workerid", "pytest-xdist")
    if own.name == f"popen-{worker_input(config)['workerid']}":
        return own.parent
    if not config.getoption("basetemp"):
        return None  # a remote worker, which shares no GPU with the others
    raise gone(f"each worker's temp folder being popen-WORKER inside the controller's (it is {own})", "pytest-xdist")
