"""Keeping the controlling pytest's selection, xdist and report options out of a rank's pytest.

They can come from the command line, ``addopts`` or the environment, so they are undone after parsing.
"""

from __future__ import annotations

import argparse
import os
import sys
from typing import TYPE_CHECKING

import pytest

if TYPE_CHECKING:
    from pytest_ortrocm.protocol.channel import Message

# How an option group's name starts, and the module that must be loaded for it to be a plugin's and not the user's.
# Most plugins that write reports use the first.
_GROUPS = {
    "terminal reporting": "pytest",
    "xdist": "xdist",
    "cov": "pytest_cov",
    "rerunfailures": "pytest_rerunfailures",
    "jsonreport": "pytest_jsonreport",
    "reporting": "allure_pytest",
    "Split": "pytest_split",
    "shard": "pytest_shard",
    "testmon": "testmon",
}
_OPTIONS = (
    *("keyword", "markexpr", "deselect", "ignore", "ignore_glob", "pyargs", "maxfail"),
    *("lf", "failedfirst", "newfirst", "cacheclear", "stepwise", "stepwise_skip", "stepwise_reset"),
    *("usepdb", "trace", "setupshow", "debug", "session_timeout"),
)


def isolate(config: pytest.Config, options: argparse.Namespace, settings: Message, basetemp: str) -> None:
    """Reset those options in ``options`` to what the suite's own ``args`` say, and apply ours."""
    own = config._parser.parse_known_args(settings["own_args"])
    loaded = [name.split() for name, module in _GROUPS.items() if module in sys.modules]
    groups = [group for group in config._parser._groups if any(group.name.split()[: len(n)] == n for n in loaded)]
    for name in (*_OPTIONS, *(option.dest for group in groups for option in group.options)):
        if hasattr(own, name):
            setattr(options, name, getattr(own, name))
    unset = config._parser.parse_known_args([])
    for name, value in settings["style"].items():
        if getattr(own, name, None) == getattr(unset, name, None):
            setattr(options, name, value)
    # Output goes straight to the rank's logs, where a crash cannot lose it.
    vars(options).update(capture="no", color="no", basetemp=basetemp, log_file=os.devnull)
    vars(options).update(numprocesses=0, dist="no", distload=False, tx=[], usepdb=False, trace=False)
    if getattr(own, "max_warnings", None) is None:
        options.max_warnings = sys.maxsize  # the controller gets the warnings, and counts them
    # A preloaded library may also be a pytest plugin.
    options.pythonwarnings = [*(options.pythonwarnings or ()), "ignore::pytest.PytestAssertRewriteWarning"]
