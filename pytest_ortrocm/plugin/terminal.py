"""The header, each case's line under ``-v``, and the summary."""

from collections import Counter, defaultdict
from collections.abc import Iterator
from typing import Any

import pytest

from pytest_ortrocm.diagnose.ranks import first_line
from pytest_ortrocm.plugin.context import Context
from pytest_ortrocm.plugin.records import Records
from pytest_ortrocm.report.text import tally
from pytest_ortrocm.words import count, some

_WORDS = {
    "passed": ("PASSED", "green"),
    "failed": ("FAILED", "red"),
    "skipped": ("SKIPPED", "yellow"),
    "xfailed": ("XFAIL", "yellow"),
    "xpassed": ("XPASS", "yellow"),
    "notrun": ("NOT RUN", "red"),
}
_MAX_LINES = 10


class Terminal:
    def __init__(self, context: Context, records: Records) -> None:
        self.context = context
        self.records = records
        self._header_shown = False

    def _header(self) -> list[str]:
        lines = [] if self._header_shown else [f"ortrocm: {line}" for line in self.context.supply.header()]
        self._header_shown = True
        return lines

    def pytest_report_header(self) -> list[str]:
        return self._header()

    def pytest_report_collectionfinish(self) -> list[str]:
        """Marked tests are found only after the header has been printed."""
        option = self.context.config.getoption
        return self._header() if option("verbose") >= 0 and not option("no_header", False) else []

    @pytest.hookimpl(trylast=True)
    def pytest_runtest_logreport(self, report: pytest.TestReport) -> None:
        config, facts = self.context.config, getattr(report, "rocm", {})
        terminal = config.pluginmanager.get_plugin("terminalreporter")
        if not (terminal and facts.get("is_suite") and config.getoption("verbose") > 0):
            return
        for case in facts.get("cases", ()):
            word, colour = _WORDS[case["outcome"]]
            terminal.ensure_newline()
            terminal.write(f"  {self.context.typed_id(report.nodeid)}::{case['name']} ")
            terminal.write(word, **{colour: True})
            terminal.line(f" ({first_line(case['message'])})" if case["message"] else "")

    def pytest_terminal_summary(self, terminalreporter: Any) -> None:
        if self.records.items or self.records.errors:
            terminalreporter.write_sep("=", "ortrocm")
            for line, colour in self._summary():
                terminalreporter.write_line(line, **({colour: True} if colour else {}))

    def _summary(self) -> Iterator[tuple[str, str]]:
        context, items = self.context, list(self.records.items.values())
        if context.supply.inventory.emulated:
            yield "This run was emulated: it computed on the CPU, and tested no GPU.", "yellow"
        if not self._header_shown:
            yield from ((loss, "yellow") for loss in context.supply.inventory.losses)
        if cases := [case["outcome"] for facts in items if facts["is_suite"] for case in facts.get("cases", ())]:
            yield f"Cases inside the suites: {tally(cases)}.", ""
        yield from ((line, "yellow") for line in self._skips(items))
        yield from ((line, "yellow") for line in self._notes(items))
        if context.stopped_early:
            yield f"Ended early: {some(context.stopped_early, 6)}.", "yellow"
        if launches := self.records.launches():
            figures = self.records.summary()
            wall, serial, used = figures["wall_seconds"], figures["serial_seconds"], figures["gpu_utilisation"]
            line = f"{len(launches)} launch{'es' * (len(launches) > 1)} took {wall:.1f} s"
            line += f", against {serial:.1f} s in series ({max(serial - wall, 0):.1f} s saved)"
            yield line + (f"; GPU utilisation {used:.0%}." if used else "."), ""
        if (folder := context.option("report")) and not self.records.errors:
            yield f"Report: {folder / 'report.html'}", ""
        yield from ((error, "red") for error in self.records.errors)

    def _skips(self, items: list[dict[str, Any]]) -> Iterator[str]:
        lacking = [facts for facts in items if facts["want"] and facts["outcome"] == "skipped"]
        for want, number in Counter(facts["want"] for facts in lacking).items():
            yield f"{number} skipped for want of {want} (--rocm-strict would fail {'it' if number == 1 else 'them'}):"
            reasons = defaultdict(list)
            for facts in lacking:
                if facts["want"] == want:
                    reasons[facts["message"]].append(facts["name"])
            yield from (f"  {some(names, 6)}: {reason}" for reason, names in list(reasons.items())[:_MAX_LINES])
        supply = self.context.supply
        short = [facts["gpus"] for facts in items if facts["want"] == "GPUs"]
        if short and not (supply.inventory.gpus or self.context.slurm or supply.inventory.emulated):
            yield f"To run them on the CPU, as if there were {count(max(short))}, add --rocm-emulate={max(short)}."

    def _notes(self, items: list[dict[str, Any]]) -> Iterator[str]:
        notes, slow = defaultdict(list), dict[str, float]()
        for facts in items:
            for note in dict.fromkeys(facts.get("notes", ())):
                notes[note].append(facts["name"])
            for module, seconds in facts.get("slow_imports", {}).items():
                slow[module] = max(seconds, slow.get(module, 0.0))
        yield from (f"{some(names, 6)} {note}." for note, names in list(notes.items())[:_MAX_LINES])
        if slow:
            modules = [f"{name} ({slow[name]:.1f} s)" for name in sorted(slow, key=slow.__getitem__, reverse=True)]
            yield f"Slow imports that warm ranks still made, and preload could take: {some(modules, 20)}."
