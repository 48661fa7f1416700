"""pytest-xdist. Workers share GPUs through the lock folder, as separate runs do; this is what else they share."""

import os
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from functools import cached_property
from pathlib import Path
from typing import Any

import pytest

from pytest_ortrocm.plugin.context import Context, Entry

with suppress(ImportError):  # Windows lacks it, and launches nothing
    import fcntl

_STOP_FILE = "ortrocm-stop"


def _base_temp(config: pytest.Config) -> Path | None:
    factory = getattr(config, "_tmp_path_factory", None)
    return factory.getbasetemp() if factory else None


class Controller:
    """In the pytest that started the workers."""

    def __init__(self, context: Context) -> None:
        self.context = context
        self._failures = 0

    @pytest.hookimpl(optionalhook=True)
    def pytest_configure_node(self, node: Any) -> None:
        node.workerinput["rocm_pool"] = [gpu.key for gpu in self.context.supply.pool]
        node.workerinput["rocm_basetemp"] = bool(self.context.config.getoption("basetemp", None))

    def pytest_runtest_logreport(self, report: pytest.TestReport) -> None:
        self._failures += report.failed
        if report.failed and 0 < (self.context.config.getoption("maxfail") or 0) <= self._failures:
            self._stop_workers()

    def pytest_keyboard_interrupt(self) -> None:
        self._stop_workers()

    def _stop_workers(self) -> None:
        config = self.context.config
        if config.pluginmanager.has_plugin("dsession") and (base := _base_temp(config)):
            (base / _STOP_FILE).touch()


class Turnstile:
    """In a worker: keeps other tests, which may use any GPU, apart from our launches, and applies ``--rocm-jobs``."""

    def __init__(self, context: Context) -> None:
        self.context = context
        self._held = ExitStack()
        self._controller = os.getppid()

    @cached_property
    def _folder(self) -> Path | None:
        """The controller's temp folder, which holds each worker's."""
        base = _base_temp(self.context.config) if self.context.is_worker else None
        return base.parent if base and base.name.startswith("popen-") else None

    def told_to_stop(self) -> bool:
        return bool(self._folder and ((self._folder / _STOP_FILE).exists() or os.getppid() != self._controller))

    def tell_all_to_stop(self) -> None:
        """The controller does this too, but in a project with only markers it may not have heard of us yet."""
        if self._folder:
            (self._folder / _STOP_FILE).touch()

    def enter(self, entry: Entry) -> None:
        if jobs := self.context.option("jobs"):
            worker = "".join(filter(str.isdigit, os.environ.get("PYTEST_XDIST_WORKER", ""))) or "0"
            self._held.enter_context(self._lock(f"slot-{int(worker) % jobs}", fcntl.LOCK_EX))
        if entry.gpus:
            self._held.enter_context(self._side("launches", "others"))

    def leave(self) -> None:
        self._held.close()

    @contextmanager
    def other_test(self) -> Iterator[None]:
        apart = self.context.entries and self._folder and self.context.supply.pool
        with self._side("others", "launches") if apart else ExitStack():
            yield

    @contextmanager
    def _side(self, own: str, opposite: str) -> Iterator[None]:
        """Any number may be on one side while nobody is on the other. Whoever waits holds the gate, so is next."""
        with ExitStack() as inside:
            with self._lock("gate", fcntl.LOCK_EX), self._lock(opposite, fcntl.LOCK_EX):
                inside.enter_context(self._lock(own, fcntl.LOCK_SH))
            yield

    @contextmanager
    def _lock(self, name: str, mode: int) -> Iterator[None]:
        if not self._folder:
            yield
            return
        with open(self._folder / f"ortrocm-{name}.lock", "a") as file:
            fcntl.flock(file, mode)
            try:
                yield
            finally:
                fcntl.flock(file, fcntl.LOCK_UN)  # a fork that a test left behind would keep it
