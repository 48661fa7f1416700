"""The kinds of suite. Each is a function that launches under a lease and fills in its job's result."""

from collections.abc import Callable

from pytest_ortrocm.engine.job import Lease
from pytest_ortrocm.engine.kinds import gtest, program, pytest_cases

KINDS: dict[str, Callable[[Lease], None]] = {
    "pytest": pytest_cases.run,
    "script": program.run,
    "command": program.run,
    "gtest": gtest.run,
}
