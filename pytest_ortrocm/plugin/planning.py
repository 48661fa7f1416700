"""Deciding what becomes of each item before anything starts, and turning items into jobs."""

import itertools
import os
import re
import sys
from collections.abc import Callable, Sequence
from dataclasses import replace
from pathlib import Path

import pytest
from _pytest.skipping import evaluate_skip_marks, evaluate_xfail_marks

from pytest_ortrocm.engine.job import Batch, Deliver, Job, Turn
from pytest_ortrocm.engine.settings import outer_launcher
from pytest_ortrocm.engine.software import check_software
from pytest_ortrocm.engine.suites import SuiteRun
from pytest_ortrocm.errors import InputError
from pytest_ortrocm.model.result import Problem, Result
from pytest_ortrocm.plugin.context import Context, Entry
from pytest_ortrocm.rank.items import full_name, marked_timeout
from pytest_ortrocm.schedule.supply import Placement, Skip
from pytest_ortrocm.spec.suite import DEFAULT_TIMEOUT

# A launch costs its imports, so a batch is divided only into parts that have this many tests, or this much work.
TESTS_FOR_A_LAUNCH = 25
SECONDS_FOR_A_LAUNCH = 20.0


def held_back_by_marks(item: pytest.Item) -> str | None:
    """Why pytest's own marks keep the item from running, if they do."""
    try:
        if skip := evaluate_skip_marks(item):
            return skip.reason
        xfail = evaluate_xfail_marks(item)
    except (Exception, pytest.fail.Exception):
        return "its marks cannot be evaluated"  # pytest says why when it sets the item up
    return f"xfail: {xfail.reason}" if xfail and not xfail.run and not item.config.getoption("runxfail") else None


def _pytest_timeout(item: pytest.Item) -> float | None:
    """pytest-timeout's setting for the item."""
    marked = marked_timeout(item)
    return (getattr(item.config, "_env_timeout", None) if marked is None else marked) or None


def admit(context: Context, entry: Entry) -> SuiteRun | Placement | Skip | Result:
    """How the item is to run; or else why it is skipped, or its failure."""
    try:
        plan = _admit_suite(context, entry) if entry.manifest else _admit_test(context, entry)
        if sys.platform != "linux":
            raise Skip("suites are launched on Linux only", "a launcher")
        if launcher := outer_launcher(context.choices.environ):
            raise InputError(
                f"this pytest is itself a rank of {launcher}, and every rank would start the launch again. "
                "Run plain `pytest`: it starts the launcher itself"
            )
    except Skip as skip:
        return Skip(skip.reason, skip.want)  # without the traceback, which thousands of items would keep alive
    except InputError as error:
        return Result(problems=[Problem(str(error), str(error))])
    entry.gpus = (plan.placement if isinstance(plan, SuiteRun) else plan).gpus
    context.learn_secrets((plan if isinstance(plan, SuiteRun) else entry).suite.env)
    return plan


def _admit_suite(context: Context, entry: Entry) -> SuiteRun:
    assert entry.manifest
    suite, default = entry.suite, _pytest_timeout(entry.item)
    if suite.has_cases:
        suite = replace(suite, timeout=suite.timeout or DEFAULT_TIMEOUT, case_timeout=suite.case_timeout or default)
    else:
        suite = replace(suite, timeout=suite.timeout or default or DEFAULT_TIMEOUT)
    return SuiteRun(entry.manifest, suite, context.choices, entry.wanted, lambda: context.new_folder(suite.name))


def _admit_test(context: Context, entry: Entry) -> Placement:
    item = entry.item
    if reason := context.exclusions.of_case([item.nodeid, item.nodeid.partition("::")[2]], context.supply.archs):
        raise Skip(reason, None)
    placement = context.supply.place(entry.suite)
    check_software(entry.suite, context.choices.environ)
    return placement


def expected_seconds(context: Context, entries: Sequence[Entry]) -> float | None:
    known = [duration.seconds for entry in entries if (duration := context.durations.get(entry.item.nodeid))]
    return sum(known) * len(entries) / len(known) if known else None


def divide(context: Context, entries: list[Entry], placement: Placement) -> list[list[Entry]]:
    """Cut a batch, in order, into parts of about equal length that can run side by side."""
    limits, suite = context.settings.limits, entries[0].suite
    room = context.supply.at_once(placement) if placement.gpus else limits.cpu_launches
    total = expected_seconds(context, entries) or 0.0
    worthwhile = max(len(entries) // TESTS_FOR_A_LAUNCH, total // SECONDS_FOR_A_LAUNCH)
    parts = 1 if suite.locks or suite.exclusive else max(1, int(min(room, limits.launches, worthwhile, len(entries))))
    # Each test weighs a little for being one, so that the parts are even when all take no time.
    weights = [(expected_seconds(context, [entry]) or total / len(entries)) + 1.0 for entry in entries]
    share = sum(weights) / parts
    middles = [end - weight / 2 for end, weight in zip(itertools.accumulate(weights), weights, strict=True)]
    groups = itertools.groupby(zip(middles, entries, strict=True), key=lambda pair: pair[0] // share)
    return [[entry for _, entry in group] for _, group in groups]


def batch_job(
    context: Context,
    entries: Sequence[Entry],
    placement: Placement,
    deliver: Deliver,
    finish: Callable[[Job], None],
) -> Job:
    """A job whose ranks collect the entries' files. It runs the tests whose turns are put into its batch."""
    first = entries[0]
    files = tuple(dict.fromkeys(str(entry.item.path) for entry in entries))
    suite = replace(first.suite, target=files, timeout=None, case_timeout=turn(first, None).timeout)
    label = first.item.name + f" and {len(entries) - 1} more" * (len(entries) > 1)
    folder = context.new_folder(re.sub(r"\W+", "_", first.item.name, flags=re.ASCII))
    typed = context.config.invocation_params
    batch = Batch([str(arg) for arg in typed.args], _imports_from(typed.dir), list(sys.warnoptions), deliver)
    seconds = expected_seconds(context, entries)
    return Job(suite, placement, label, folder, folder / "output", finish, seconds, batch=batch)


def _imports_from(folder: Path) -> bool:
    """Whether modules in the folder come before the installed ones here."""
    ahead = itertools.takewhile(lambda entry: entry != os.path.dirname(os.__file__), sys.path)
    return any(entry in ("", str(folder)) for entry in ahead)


def _name(entry: Entry) -> str:
    return full_name(entry.item.nodeid, entry.item.path)


def turn(entry: Entry, following: Entry | None) -> Turn:
    timeout = entry.suite.timeout or _pytest_timeout(entry.item) or DEFAULT_TIMEOUT
    return Turn(_name(entry), _name(following) if following else None, timeout)
