"""The plugin of a rank's pytest. It runs each case when the controlling pytest says so, and reports as it goes.

Waiting for that word keeps the ranks in step, so that one case's collective never meets another's.
"""

from __future__ import annotations

import os
import sys
import warnings
from collections.abc import Generator, Iterator
from contextlib import suppress
from pathlib import Path
from typing import TYPE_CHECKING, Any

import pytest
from _pytest import runner

from pytest_ortrocm.helpers import program
from pytest_ortrocm.helpers.program import clip
from pytest_ortrocm.protocol import channel
from pytest_ortrocm.rank import options
from pytest_ortrocm.rank.items import full_name, marked_timeout, rocm_marks

if TYPE_CHECKING:
    from pytest_ortrocm.protocol.channel import Message

pytest_plugins = ["pytest_ortrocm.rank.fixtures"]
_MAX_WARNINGS = 100  # for each case


def this_rank() -> program.Rank:
    if program.current is None:
        raise pytest.UsageError(f"{__name__} is for the ranks that pytest-ortrocm starts")
    return program.current


def _isolate(config: pytest.Config, namespace: Any) -> None:
    rank = this_rank()
    options.isolate(config, namespace, rank.plan["pytest"], f"{rank.plan['logs']}/tmp-{rank.number}")


@pytest.hookimpl(wrapper=True, tryfirst=True)
def pytest_load_initial_conftests(early_config: pytest.Config) -> Generator[None]:
    _isolate(early_config, early_config.known_args_namespace)
    return (yield)


@pytest.hookimpl(wrapper=True, tryfirst=True)
def pytest_cmdline_main(config: pytest.Config) -> Generator[None, object, object]:
    _isolate(config, config.option)
    settings = this_rank().plan["pytest"]
    config.args = [*settings["paths"], *config._parser.parse_known_args(settings["own_args"]).file_or_dir]
    if flags := [flag for flag in settings["warning_options"] if flag not in sys.warnoptions]:
        sys.warnoptions += flags
        warnings._processoptions(flags)  # type: ignore[attr-defined]
    config.pluginmanager.register(Reporter(this_rank()))
    return (yield)


def _plain(value: object) -> object:
    return value if value is None or type(value) in (bool, int, float) else clip(str(value))


class Reporter:
    def __init__(self, rank: program.Rank) -> None:
        self.rank = rank
        self.settings = rank.plan["pytest"]
        self.uncollected: list[Message] = []  # the files that failed to import, or skipped themselves
        self.warnings: list[tuple[str, str, str, int]] = []
        self.last: pytest.TestReport | None = None
        self.reported_failures: int | None = None
        self.error = ""  # the class of what the current phase raised

    @pytest.hookimpl(trylast=True)
    def pytest_configure(self, config: pytest.Config) -> None:
        for name in self.settings["markers"]:
            config.addinivalue_line("markers", f"{name}: set by pytest-ortrocm")
        plugins = config.pluginmanager
        for name in ("lfplugin", "nfplugin"):  # the cache of failures is the controller's
            if plugins.has_plugin(name):
                plugins.unregister(name=name)
        if terminal := plugins.get_plugin("terminalreporter"):
            plugins.unregister(terminal)
            nowhere = open(os.devnull, "w", encoding="utf-8")  # noqa: SIM115
            config.add_cleanup(nowhere.close)
            plugins.register(type(terminal)(config, nowhere), "terminalreporter")
        self.rank.show_stacks_on_faults()  # pytest has just pointed them at stderr

    def _name(self, nodeid: str, path: Path) -> str:
        """A suite's case goes by what is below the suite's own path."""
        if (base := self.settings["base"]) is None:
            return full_name(nodeid, path)
        file = (
            "" if str(path) == base else os.path.relpath(path, base if os.path.isdir(base) else os.path.dirname(base))
        )
        return "::".join(filter(None, [file, nodeid.partition("::")[2]])) or path.name

    @pytest.hookimpl(wrapper=True)
    def pytest_make_collect_report(self, collector: pytest.Collector) -> Generator[None, Any, Any]:
        report = yield
        if not report.passed:
            self.uncollected.append({"name": self._name(collector.nodeid, collector.path), **_verdict(report)})
        return report

    @pytest.hookimpl(tryfirst=True)
    def pytest_runtestloop(self, session: pytest.Session) -> bool:
        items = {self._name(item.nodeid, item.path): item for item in session.items}
        cases = {name: (str(item.path), item.location[1], marked_timeout(item)) for name, item in items.items()}
        shadowed = self.rank.warmth and self.rank.warmth.shadowed()
        self.rank.report("collected", cases=cases, uncollected=self.uncollected, shadowed=shadowed)
        for order in self._orders():
            if order["case"] is None:
                break
            self.warnings, self.last = [], None
            item = items[order["case"]]
            item.config.hook.pytest_runtest_protocol(item=item, nextitem=items.get(order["following"]))
            if self.rank.forked:  # it came back from the test, and would take the rank's next order
                os._exit(0)
            for stream in (sys.__stdout__, sys.__stderr__):
                with suppress(AttributeError, ValueError, OSError):
                    stream.flush()  # type: ignore[union-attr]
            self._report_done(session)
        self.reported_failures = session.testsfailed
        return True

    def _report_done(self, session: pytest.Session) -> None:
        last = self.last
        self.rank.report(
            "done",
            blind=self.rank.check_devices(final=False),
            sections=[(clip(title), clip(text)) for title, text in (last.sections if last else ())],
            properties=[(clip(str(name)), _plain(value)) for name, value in (last.user_properties if last else ())],
            warnings=self.warnings,
            stop=str(session.shouldfail or session.shouldstop or ""),
        )

    def _orders(self) -> Iterator[Message]:
        control = self.rank.plan["control"]
        orders, bell = channel.Reader(f"{control}/orders"), channel.open_bell(f"{control}/bell-{self.rank.number}")
        while True:
            yield from orders.read()
            if channel.readable([bell], self.rank.plan["poll"]):
                channel.read_some(bell)

    @pytest.hookimpl(tryfirst=True)
    def pytest_runtest_protocol(self, item: pytest.Item, nextitem: pytest.Item | None) -> bool:
        """pytest's own protocol, and no plugin's: a rank that reran a case would fall out of step."""
        return runner.pytest_runtest_protocol(item, nextitem)

    @pytest.hookimpl(tryfirst=True)
    def pytest_runtest_setup(self, item: pytest.Item) -> None:
        """Inside a manifest's suite the marker launches nothing, so the suite must provide what it asks for."""
        if not (self.settings["base"] and (marks := rocm_marks(item))):
            return
        keys = {key: value for mark in marks for key, value in mark.kwargs.items()}
        gpus = keys.get("min_gpus", 1) if keys.get("gpus") == "all" else keys.get("gpus", 1)
        ranks = keys.get("ranks", 1 if keys.get("launcher", "direct") == "direct" else gpus)
        for key, wanted in {"gpus": gpus, "ranks": ranks, "nodes": keys.get("nodes", 1)}.items():
            if wanted > (held := self.rank.plan[key]):
                pytest.fail(f"its rocm marker asks for {key}={wanted}, but its suite has {held}", pytrace=False)

    @pytest.hookimpl(tryfirst=True)
    def pytest_runtest_makereport(self, call: pytest.CallInfo[None]) -> None:
        self.error = call.excinfo.typename if call.excinfo else ""

    def pytest_runtest_logreport(self, report: pytest.TestReport) -> None:
        if hasattr(report, "context") and not report.failed:
            return  # a subtest
        self.last = report
        error = self.error if report.failed else ""
        facts = {"when": str(report.when), "duration": float(report.duration), "error": error}
        self.rank.report("phase", **facts, **_verdict(report))

    def pytest_warning_recorded(self, warning_message: warnings.WarningMessage) -> None:
        # The controller cannot import the category, so it gets the nearest one that it has.
        category, text = warning_message.category, str(warning_message.message)
        known = next(base for base in category.__mro__ if base.__module__ in ("builtins", "pytest"))
        text = text if known is category else f"{category.__name__}: {text}"
        warning = known.__name__, clip(text, 4000), clip(str(warning_message.filename)), int(warning_message.lineno)
        if warning not in self.warnings and len(self.warnings) < _MAX_WARNINGS:
            self.warnings.append(warning)

    def pytest_enter_pdb(self) -> None:
        pytest.fail(program.NO_DEBUGGER, pytrace=False)

    @pytest.hookimpl(optionalhook=True, tryfirst=True)
    def pytest_timeout_set_timer(self) -> bool:
        return True  # the controller keeps the time

    def pytest_keyboard_interrupt(self, excinfo: pytest.ExceptionInfo[BaseException]) -> None:
        self.rank.fail(f"pytest was stopped by {excinfo.exconly(tryshort=True)}")

    def pytest_internalerror(self, excrepr: object) -> None:
        self.rank.fail("pytest had an internal error", str(excrepr))

    @pytest.hookimpl(tryfirst=True)
    def pytest_sessionfinish(self, session: pytest.Session) -> None:
        """What these statuses stand for has been reported, so any other than 0 is now news."""
        if self.reported_failures not in (None, session.testsfailed):
            self.rank.fail("a plugin failed the session after the last case, as --cov-fail-under does")
        if session.exitstatus in (pytest.ExitCode.TESTS_FAILED, pytest.ExitCode.NO_TESTS_COLLECTED):
            session.exitstatus = pytest.ExitCode.OK


def _verdict(report: pytest.TestReport | pytest.CollectReport) -> Message:
    if hasattr(report, "wasxfail") and not report.failed:
        return {"outcome": "xfailed" if report.skipped else "xpassed", "message": clip(report.wasxfail, 2000)}
    if report.skipped:
        reason = report.longrepr[2] if isinstance(report.longrepr, tuple) else report.longreprtext
        return {"outcome": "skipped", "message": clip(reason.removeprefix("Skipped: "), 2000)}
    if not report.failed:
        return {"outcome": "passed", "message": ""}
    detail, crash = report.longreprtext, getattr(report.longrepr, "reprcrash", None)
    errors = [line[1:].strip() for line in detail.splitlines() if line.startswith("E ")]
    return {
        "outcome": "failed",
        "message": clip(crash.message if crash else next(iter(errors), detail), 2000),
        "detail": clip(detail),
        "where": f"{crash.path}:{crash.lineno}" if crash else "",
    }
