"""Passing a finished launch through pytest's ordinary protocol, so that other plugins see an ordinary item."""

import builtins
import warnings
from collections.abc import Generator
from contextlib import suppress
from dataclasses import asdict
from functools import partial
from typing import Any

import pytest

from pytest_ortrocm.diagnose.ranks import first_line
from pytest_ortrocm.model.result import Case, Result
from pytest_ortrocm.plugin.context import Context, Entry, entry_key
from pytest_ortrocm.plugin.driver import Driver
from pytest_ortrocm.report import text
from pytest_ortrocm.schedule.supply import Skip


class Replay:
    def __init__(self, context: Context, driver: Driver) -> None:
        self.context = context
        self.driver = driver

    @pytest.hookimpl(wrapper=True, tryfirst=True)
    def pytest_runtest_setup(self, item: pytest.Item) -> Generator[None]:
        """A marked test's fixtures and body are for its ranks. Here its phases only tell what happened there."""
        if entry := item.stash.get(entry_key, None):
            if hasattr(item, "fixturenames"):
                item.fixturenames = []  # or hooks would look for their values
            for method, phase in (("setup", "setup"), ("runtest", "call"), ("teardown", "teardown")):
                setattr(item, method, partial(self._play, entry, phase))
        return (yield)

    def _play(self, entry: Entry, phase: str) -> None:
        if self.context.config.getoption("setuponly", False):
            return
        if phase == "setup" and isinstance(result := self.driver.take(entry), Result):
            self._prepare(entry, result)
        when, outcome, headline, detail = self._verdict(entry)
        if phase != when:
            return
        if outcome == "failed":
            pytest.fail(detail, pytrace=False)
        if outcome == "skipped":
            pytest.skip(headline)
        if outcome == "xfailed":
            pytest.xfail(headline)

    def _prepare(self, entry: Entry, result: Result) -> None:
        item = entry.item
        for case in result.cases:
            if case.outcome == "failed":
                case.repeat = self.context.repeat_command(item, case.name if entry.manifest else "")
        text.make_safe(result, self.context.redact)
        for case in result.cases:
            item.user_properties += [] if entry.manifest else case.properties
            for category, message, file, line in case.warnings:
                kind = getattr(builtins, category, None) or getattr(pytest, category, UserWarning)
                warning = warnings.WarningMessage(message, kind, file, line)
                details = {"warning_message": warning, "when": "runtest", "nodeid": item.nodeid, "location": None}
                item.ihook.pytest_warning_recorded.call_historic(kwargs=details)

    def _verdict(self, entry: Entry) -> tuple[str, str, str, str]:
        """The phase that decides the item, its outcome, one line about it, and the text of a failure."""
        result, strict = entry.shown, self.context.strict
        if result is None:
            return "", "", "", ""
        if isinstance(result, Skip):
            if not (strict and result.want):
                return "setup", "skipped", result.reason, ""
            return "call", "failed", result.reason, f"{result.reason}\n--rocm-strict fails what would be skipped."
        if case := _own_case(entry):
            return case.when, case.outcome, case.message, text.case_failure(case, output=False)
        if result.failed:
            repeat = self.context.redact(self.context.repeat_command(entry.item))
            return "call", "failed", text.headline(result), text.suite_failure(result, repeat)
        if entry.suite.has_cases and result.all_skipped:
            reasons = list(dict.fromkeys(first_line(case.message) for case in result.cases))
            reason = f"all {len(result.cases)} cases skipped: {'; '.join(reasons[:3])}{'; ...' * (len(reasons) > 3)}"
            if strict and not all(case.message.startswith("excluded by ") for case in result.cases):
                return "call", "failed", reason, f"{reason}\n--rocm-strict fails a suite that tested nothing."
            return "call", "skipped", reason, ""
        return "call", "passed", "", ""

    @pytest.hookimpl(wrapper=True, tryfirst=True)
    def pytest_runtest_makereport(self, item: pytest.Item) -> Generator[None, pytest.TestReport, pytest.TestReport]:
        report = yield
        if not (entry := item.stash.get(entry_key, None)):
            return report
        when, outcome, headline, _ = self._verdict(entry)
        result = entry.shown if isinstance(entry.shown, Result) else Result()
        decides = report.when == "call" or (report.when == "setup" and not report.passed)
        report.duration = result.duration if decides else 0.0
        if case := _own_case(entry):
            report.sections += case.sections if decides or report.when == "teardown" else []
            if report.when == "call" and when == "teardown":
                _restate(report, "passed", "")
        if report.when == when:
            if not entry.manifest or isinstance(entry.shown, Skip) or result.interrupted:
                _restate(report, outcome, headline)
            if outcome == "skipped":
                report.longrepr = str(item.path), (item.location[1] or 0) + 1, f"Skipped: {headline}"
            if crash := getattr(report.longrepr, "reprcrash", None):
                crash.message = headline
        if decides:
            report.rocm = self._facts(entry, result)  # type: ignore[attr-defined]
            if self.context.is_worker:
                report.rocm_secrets = self.context.learnt  # type: ignore[attr-defined]
        return report

    @pytest.hookimpl(wrapper=True, trylast=True, specname="pytest_runtest_makereport")
    def pytest_runtest_makereport_with_causes(
        self, item: pytest.Item, call: pytest.CallInfo[None]
    ) -> Generator[None, pytest.TestReport, pytest.TestReport]:
        """Once the failure is written out, chain the ranks' exceptions to it: filters of reruns look there."""
        report = yield
        entry = item.stash.get(entry_key, None)
        if entry and isinstance(entry.shown, Result) and call.excinfo and report.failed:
            last = call.excinfo.value
            for case in {case.error: case for case in entry.shown.cases if case.error}.values():
                last.__cause__ = _stand_in(case)
                last = last.__cause__
        return report

    def _facts(self, entry: Entry, result: Result) -> dict[str, Any]:
        """Plain data, so that it travels from an xdist worker."""
        gpus = entry.gpus or entry.suite.least_gpus
        return {
            "name": entry.suite.name,
            "is_suite": entry.manifest is not None,
            "has_cases": entry.manifest is not None and (entry.suite.has_cases or bool(entry.suite.gates)),
            "launcher": entry.suite.launcher,
            "gpus": gpus,
            "ranks": entry.suite.ranks_on(gpus),
            "in_part": bool(entry.wanted),
            "want": entry.shown.want if isinstance(entry.shown, Skip) else None,
            **(asdict(result) if result is entry.shown else {}),
        }


def _stand_in(case: Case) -> BaseException:
    """An exception of the same name as the one that failed the case; of the same class, if that is built in."""
    kind = getattr(builtins, case.error, None)
    with suppress(TypeError):
        if isinstance(kind, type) and issubclass(kind, BaseException):
            return kind(case.message)
    named: type[Exception] = type(case.error, (Exception,), {})
    return named(case.message)


def _own_case(entry: Entry) -> Case | None:
    """The one case that a marked test is."""
    result = entry.shown
    return result.cases[0] if not entry.manifest and isinstance(result, Result) and result.cases else None


def _restate(report: pytest.TestReport, outcome: str, reason: str) -> None:
    """The ranks have applied the xfail mark, with the real exception; undo what this pytest made of it."""
    vars(report).pop("wasxfail", None)
    if outcome in ("xfailed", "xpassed"):
        report.wasxfail = reason
    if outcome in ("passed", "xpassed"):
        report.outcome, report.longrepr = "passed", None
    else:
        report.outcome = "failed" if outcome == "failed" else "skipped"
