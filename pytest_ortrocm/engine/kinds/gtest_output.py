"""Reading what a GoogleTest binary prints and writes."""

import json
import re
import time
from collections.abc import Collection, Iterator
from pathlib import Path
from typing import Any

from pytest_ortrocm.engine.kinds.cases import Verdict
from pytest_ortrocm.launch import logs
from pytest_ortrocm.model.result import Outcome

_MARK = re.compile(rb"\[( RUN      |       OK |  FAILED  |  SKIPPED |----------)\] ([^\n]*)\n")
_ENDING = re.compile(r"(.*?)(?:, where .*)? \((\d+) ms\)")
_GROUP = re.compile(r"\d+ tests? from (.*?)(, where TypeParam = .*)?")
_PART = re.compile(
    r"^(?:(\S[^\n]*?:\d+)|unknown file): (Failure|Skipped)\n(.*?)(?=\n\n|\n\S[^\n]*: Failure\n|\Z)", re.M | re.S
)
_OUTCOMES: dict[bytes, Outcome] = {b"OK": "passed", b"FAILED": "failed", b"SKIPPED": "skipped"}
_MAX_BYTES = 2**15  # of one test's output
_MAX_REPORT_BYTES = 2**27


def is_disabled(name: str) -> bool:
    return any(part.startswith("DISABLED_") for part in re.split(r"[./]", name))


def read_report(path: Path) -> Iterator[tuple[str, dict[str, Any]]] | None:
    """The full name and entry of each test in a JSON report or listing; None if there is no such file."""
    try:
        groups = json.loads(logs.read_range(path, 0, _MAX_REPORT_BYTES).decode(errors="replace"), strict=False)
        return iter(
            [(f"{group['name']}.{test['name']}", test) for group in groups["testsuites"] for test in group["testsuite"]]
        )
    except (ValueError, KeyError, TypeError):
        return None


def reported_verdict(entry: dict[str, Any]) -> Verdict | None:
    """None for a test that did not run."""
    seconds = float(entry.get("time", "0").rstrip("s"))
    if failures := [failure["failure"] for failure in entry.get("failures", ())]:
        where, _, text = failures[0].partition("\n")
        return Verdict("failed", " ".join(text.split()), "\n\n".join(failures)[:_MAX_BYTES], where, duration=seconds)
    if entry.get("status") != "RUN" or entry.get("timestamp", "").startswith(("1970", "1969")):
        return None
    return Verdict("skipped" if entry.get("result") == "SKIPPED" else "passed", duration=seconds)


class Progress:
    """One rank's way through its tests. A crash leaves no report, so this follows the binary's output."""

    def __init__(self, log: Path, expected: Collection[str]) -> None:
        self.verdicts: dict[str, Verdict] = {}
        self.running: str | None = None
        self.since = 0.0  # when the running test began
        self.entered: str | None = None  # the test suite whose set-up is under way
        self.offset = 0  # where the running test's output starts
        self._follower = logs.Follower(log)
        self._expected = expected

    def read(self) -> None:
        for offset, piece in self._follower.pieces():
            for mark in _MARK.finditer(piece):
                kind, text = mark[1].strip(), mark[2].decode(errors="replace")
                if kind == b"RUN":
                    if text in self._expected:
                        self.running, self.entered = text, None
                        self.since, self.offset = time.monotonic(), offset + mark.end()
                elif kind not in _OUTCOMES:
                    if not self.running and not text.endswith(" ms total)") and (group := _GROUP.fullmatch(text)):
                        self.entered = group[1]
                elif (ending := _ENDING.fullmatch(text)) and ending[1] == self.running:
                    verdict = self._verdict(_OUTCOMES[kind], int(ending[2]) / 1000, offset + mark.start())
                    earlier = self.verdicts.get(ending[1])  # with --gtest_repeat, one failure is enough
                    self.verdicts[ending[1]] = earlier if earlier and earlier.outcome == "failed" else verdict
                    self.running = None

    def _verdict(self, outcome: Outcome, seconds: float, end: int) -> Verdict:
        if outcome == "passed":
            return Verdict(outcome, duration=seconds)
        output = logs.tail(self._follower.path, _MAX_BYTES, self.offset, end).strip()
        wanted = "Failure" if outcome == "failed" else "Skipped"
        where, _, text = next((part for part in _PART.findall(output) if part[1] == wanted), ("", "", ""))
        message = " ".join(text.split()) or ("failed" if outcome == "failed" else "")
        return Verdict(outcome, message, output, where, duration=seconds, time=time.time())
