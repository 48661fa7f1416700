"""What outlasts the run: durations, the report, and the warning about exclusions that no longer match."""

import socket
import time
from collections.abc import Generator
from contextlib import suppress
from dataclasses import asdict
from typing import Any

import pytest

from pytest_ortrocm.errors import InputError
from pytest_ortrocm.files import has_content
from pytest_ortrocm.model.result import Result
from pytest_ortrocm.plugin import options
from pytest_ortrocm.plugin.context import Context
from pytest_ortrocm.schedule.durations import Duration, read_durations, update_durations

Facts = dict[str, Any]


class Records:
    def __init__(self, context: Context) -> None:
        self.context = context
        self.config = context.config
        self.items: dict[str, Facts] = {}  # ours, by node id
        self.errors: list[str] = []  # files that could not be written
        self._durations: dict[str, Duration] = {}
        self._started = time.time()
        self._partial = False  # some item was left out, so an exclusion may belong to it
        self._interrupted = False

    def pytest_deselected(self) -> None:
        self._partial = True

    def pytest_keyboard_interrupt(self) -> None:
        self._interrupted = True

    @pytest.hookimpl(wrapper=True, specname="pytest_runtest_logreport")
    def pytest_runtest_logreport_keeping_last_failed(self, report: pytest.TestReport) -> Generator[None]:
        """That some of a suite's cases pass does not take it off the list of ``--lf``."""
        failed = getattr(self.config.pluginmanager.get_plugin("lfplugin"), "lastfailed", {})
        before = dict(failed) if getattr(report, "rocm", {}).get("in_part") else {}
        yield
        failed.update(before)

    def pytest_runtest_logreport(self, report: pytest.TestReport) -> None:
        if facts := getattr(report, "rocm", None):
            self.items[report.nodeid] = {"id": report.nodeid, **facts, **_outcome(report)}
            if facts.get("launches") and not facts["interrupted"]:
                self._durations[report.nodeid] = Duration(round(report.duration, 3), facts["gpus"])
        elif report.nodeid in self.items:
            self.items[report.nodeid] |= _outcome(report) if report.failed else {}
        elif report.when == "call":
            self._durations[report.nodeid] = Duration(round(report.duration, 3), 0)

    @pytest.hookimpl(optionalhook=True)
    def pytest_testnodedown(self, node: Any) -> None:
        output = getattr(node, "workeroutput", {})
        self.context.exclusions.used.update(output.get("rocm_exclusions", ()))
        self._partial |= output.get("rocm_partial", False)

    @pytest.hookimpl(tryfirst=True)
    def pytest_sessionfinish(self, session: pytest.Session) -> None:
        if self.context.is_worker:
            output: Facts = getattr(self.config, "workeroutput", {})
            output |= {"rocm_exclusions": sorted(self.context.exclusions.used), "rocm_partial": self._partial}
        elif not any(self.config.getoption(name, False) for name in ("collectonly", "setuponly", "rocm_plan")):
            self._warn_of_stale_exclusions(session)
            with suppress(InputError):  # the cache is only for speed
                if self.items and self._durations and self.context.cached_durations:
                    update_durations(self.context.cached_durations, self._durations)
            for write in (self._write_durations, self._write_report):
                try:
                    write()
                except (InputError, OSError) as error:
                    self.errors.append(str(error))
                    session.exitstatus = session.exitstatus or pytest.ExitCode.USAGE_ERROR

    def _write_durations(self) -> None:
        # A shard leaves the file that it was cut by alone: the other shards must be cut by the same one.
        named = options.given(self.config, "durations") and not self.context.option("shard")
        if path := self.context.option("write_durations") or (named and self.context.option("durations")):
            try:
                if has_content(path):
                    read_durations(path)
            except InputError as error:
                self.context.warn(f"{error}. It was left as it is; delete it to start afresh")
            else:
                update_durations(path, self._durations)

    def _warn_of_stale_exclusions(self, session: pytest.Session) -> None:
        config, exclusions = self.config, self.context.exclusions
        named = [config.invocation_params.dir / arg for arg in config.invocation_params.args]
        whole = config.args_source != config.ArgsSource.ARGS and config.invocation_params.dir == config.rootpath
        whole |= any(path.resolve() == config.rootpath for path in named if path.name in ("", config.rootpath.name))
        whole |= bool(options.given(config, "exclude")) and not any("::" in arg for arg in config.args)
        cut_short = self._partial or self._interrupted or session.shouldfail or config.getoption("lf", False)
        if not (whole and self.items) or cut_short:
            return
        unlisted = {facts["name"] for facts in self.items.values() if facts["has_cases"] and not facts.get("cases")}
        for entry in exclusions.entries:
            suite, qualified, _ = entry.pattern.partition("::")
            # An entry may be meant for a suite that did not get as far as listing its cases.
            excused = suite in unlisted if qualified and suite.isidentifier() else bool(unlisted)
            if entry.place not in exclusions.used and entry.applies_on(self.context.supply.archs) and not excused:
                self.context.warn(f"the exclusion {entry.pattern!r} matches nothing", str(entry.file), entry.line)

    def launches(self) -> list[Facts]:
        """Each launch once, though the tests of a batch all carry theirs."""
        launches = (launch for facts in self.items.values() for launch in facts.get("launches", ()))
        return list({launch["logs"]: launch for launch in sorted(launches, key=lambda launch: launch["end"])}.values())

    def summary(self) -> Facts:
        launches, pool = self.launches(), len(self.context.supply.pool)
        start = min([self.context.first_submitted, *(launch["start"] for launch in launches)])
        wall = max((launch["end"] - start for launch in launches), default=0.0)
        busy = sum((launch["end"] - launch["start"]) * len(launch["devices"]) for launch in launches)
        return {
            "gpu_utilisation": min(1.0, busy / (pool * wall)) if pool and wall and busy else None,
            "wall_seconds": wall,
            "serial_seconds": sum(launch["end"] - launch["start"] for launch in launches),
        }

    def _write_report(self) -> None:
        if not (folder := self.context.option("report")):
            return
        from pytest_ortrocm.report.document import write_report

        supply, items, nothing = self.context.supply, dict(self.items), asdict(Result())
        for entry in self.context.entries:
            suite, gpus = entry.suite, entry.gpus or entry.suite.least_gpus
            never = {"id": entry.item.nodeid, "name": suite.name, "outcome": "notrun", "message": "the run ended first"}
            items.setdefault(
                never["id"], {**never, "launcher": suite.launcher, "gpus": gpus, "ranks": suite.ranks_on(gpus)}
            )
        shown = ("id", "name", "outcome", "message", "launcher", "gpus", "ranks", *nothing)
        run = {
            "started": self._started,
            "duration": time.time() - self._started,
            "interrupted": self._interrupted,
            "machine": {
                "host": socket.gethostname(),
                "backend": supply.inventory.backend,
                "emulated": supply.inventory.emulated,
                "sku": supply.sku(supply.pool),
                "gpus": [
                    {key: getattr(gpu, key) for key in ("index", "arch", "sku", "vram", "group")} for gpu in supply.pool
                ],
            },
            "summary": self.summary(),
            "items": [{key: facts.get(key, nothing.get(key)) for key in shown} for facts in items.values()],
        }
        write_report(folder, run, self.context.secrets)


def _outcome(report: pytest.TestReport) -> Facts:
    if hasattr(report, "wasxfail"):
        return {"outcome": "xfailed" if report.skipped else "xpassed", "message": report.wasxfail}
    if isinstance(report.longrepr, tuple):
        return {"outcome": report.outcome, "message": report.longrepr[2].removeprefix("Skipped: ")}
    crash = getattr(report.longrepr, "reprcrash", None)
    return {
        "outcome": "passed" if report.passed else "failed",
        "message": crash.message if crash else report.longreprtext,
    }
