"""A suite's cases in ``--junitxml``.

They go straight to the writer: as reports of their own they would upset xdist and the progress figure.
"""

from collections.abc import Iterator
from typing import Any, Literal

import pytest
from _pytest.junitxml import xml_key

from pytest_ortrocm.model.result import Case
from pytest_ortrocm.plugin.context import Context
from pytest_ortrocm.report.text import case_failure


class JUnit:
    def __init__(self, context: Context) -> None:
        self.context = context

    @pytest.hookimpl(trylast=True)
    def pytest_runtest_logreport(self, report: pytest.TestReport) -> None:
        facts, writer = getattr(report, "rocm", {}), self.context.config.stash.get(xml_key, None)
        if writer and facts.get("is_suite") and str(report.outcome) != "rerun":
            for case in facts.get("cases", ()):
                for phase in _reports(report, Case(**case)):
                    writer.pytest_runtest_logreport(phase)

    @pytest.hookimpl(tryfirst=True)
    def pytest_sessionfinish(self) -> None:
        if (writer := self.context.config.stash.get(xml_key, None)) and self.context.option("emulate") is not None:
            writer.add_global_property("rocm_emulated", f"{self.context.option('emulate')} GPUs emulated on the CPU")


class _Failure(str):
    """A failure's text, with the one line that the writer puts into its ``message``."""

    reprcrash: Any


def _reports(suite: pytest.TestReport, case: Case) -> Iterator[pytest.TestReport]:
    location = case.file or suite.location[0], case.line and case.line - 1, case.name
    outcome: Literal["passed", "failed", "skipped"] = "passed"
    reason: Any = None
    extra: dict[str, Any] = {"wasxfail": case.message} if case.outcome == "xfailed" else {}
    if case.outcome in ("failed", "notrun"):
        outcome, reason = "failed", _Failure(case_failure(case))
        reason.reprcrash = case
    elif case.outcome in ("skipped", "xfailed"):
        outcome, reason = "skipped", (location[0], case.line or 0, f"Skipped: {case.message}")
    shared: dict[str, Any] = {"nodeid": f"{suite.nodeid}::{case.name}", "location": location, "keywords": {}}
    when: Literal["setup", "call"] = "setup" if case.outcome == "notrun" else "call"  # to JUnit, an error
    yield pytest.TestReport(**shared, when=when, outcome=outcome, longrepr=reason, duration=case.duration, **extra)
    yield pytest.TestReport(**shared, when="teardown", outcome="passed", longrepr=None, user_properties=case.properties)
