"""What came of running a suite."""

import traceback
from dataclasses import dataclass, field
from typing import Literal

from pytest_ortrocm.model.curve import Curve

Outcome = Literal["passed", "failed", "skipped", "xfailed", "xpassed", "notrun"]


@dataclass
class Case:
    """One test inside a suite, merged over the ranks; or one gate."""

    name: str
    outcome: Outcome
    message: str = ""  # one line: why it failed, or was skipped
    detail: str = ""  # the whole explanation of a failure
    duration: float = 0.0
    when: str = "call"  # the pytest phase that decided the outcome
    file: str | None = None
    line: int | None = None  # from 1
    repeat: str = ""  # a command that runs this case alone
    sections: list[tuple[str, str]] = field(default_factory=list)  # captured output, by title
    properties: list[tuple[str, object]] = field(default_factory=list)
    warnings: list[tuple[str, str, str, int]] = field(default_factory=list)  # category, text, file, line
    curves: list[Curve] = field(default_factory=list)
    error: str = ""  # the class of the exception that failed it
    logs: str = ""  # for a failure, its launch's folder


@dataclass
class Problem:
    """A failure that belongs to no case."""

    message: str
    detail: str = ""

    @classmethod
    def internal(cls, error: Exception) -> "Problem":
        return cls(f"pytest-ortrocm failed: {error!r}", "".join(traceback.format_exception(error)))


@dataclass
class LaunchRecord:
    """One start of a launcher."""

    start: float  # seconds since the epoch
    end: float
    devices: list[int]
    warm: bool
    logs: str  # the folder that holds launcher.log, rank-N.stdout.log and rank-N.stderr.log
    nodes: list[str] = field(default_factory=list)  # the cluster's nodes, if it ran there


@dataclass
class Result:
    cases: list[Case] = field(default_factory=list)
    problems: list[Problem] = field(default_factory=list)
    launches: list[LaunchRecord] = field(default_factory=list)
    duration: float = 0.0
    notes: list[str] = field(default_factory=list)  # for the summary, such as why ranks ran cold
    slow_imports: dict[str, float] = field(default_factory=dict)  # seconds, by module, in warm ranks
    interrupted: bool = False

    @property
    def failed(self) -> bool:
        return bool(self.problems) or any(case.outcome in ("failed", "notrun") for case in self.cases)

    @property
    def all_skipped(self) -> bool:
        return bool(self.cases) and not self.problems and all(case.outcome == "skipped" for case in self.cases)
