"""A rank's pytest options: the user's own reach it, and the controller's selection and reporting do not.

The latter can come from the command line, ``addopts`` or the environment, so they are undone after parsing.
"""

import argparse
import os
import sys

import pytest

from pytest_ortrocm.internals import of_plugins, of_pytest
from pytest_ortrocm.protocol.orders import PytestPlan

_CONTROLLER_OPTIONS = (
    *("keyword", "markexpr", "deselect", "ignore", "ignore_glob", "pyargs", "maxfail"),
    *("lf", "failedfirst", "newfirst", "cacheclear", "stepwise", "stepwise_skip", "stepwise_reset"),
    *("usepdb", "trace", "debug", "session_timeout"),
    *("collectonly", "setupshow", "setuponly", "setupplan", "showfixtures", "show_fixtures_per_test"),
)


def drop_unknown(config: pytest.Config, args: list[str], plan: PytestPlan) -> None:
    """Take the typed options that this pytest does not know out of ``args``."""
    known = of_pytest.option_actions(config)
    for words in plan.typed_options:
        name = words[0].partition("=")[0] if words[0].startswith("--") else words[0][:2]
        if name not in known:
            start = next(n for n in range(len(args)) if args[n : n + len(words)] == words)
            del args[start : start + len(words)]


def isolate(config: pytest.Config, options: argparse.Namespace, plan: PytestPlan, basetemp: str) -> None:
    """Reset the controller's options to what the suite's own ``args`` say, and apply ours."""
    own = of_pytest.parse_known(config, plan.own_args)
    unset = of_pytest.parse_known(config, []) if plan.own_args else own
    for name in controller_options(config):
        if hasattr(own, name):
            setattr(options, name, getattr(own, name))
    for name, value in plan.overrides.items():
        if hasattr(own, name) and not _is_set(own, unset, name):
            setattr(options, name, value)
    of_plugins.replace_default_seeds(options, plan.seed)

    # Output goes straight to the rank's logs, where a crash cannot lose it.
    vars(options).update(capture="no", color="no", no_header=True, basetemp=basetemp, log_file=os.devnull)
    vars(options).update(numprocesses=0, dist="no", distload=False, tx=[], usepdb=False, trace=False)
    if getattr(own, "max_warnings", None) is None:
        options.max_warnings = sys.maxsize  # the controller gets the warnings, and counts them


def _is_set(own: argparse.Namespace, unset: argparse.Namespace, name: str) -> bool:
    return bool(getattr(own, name) != getattr(unset, name))


def controller_options(config: pytest.Config) -> list[str]:
    """The destinations of the options that select tests, spread them or report on them."""
    starts = [name.split() for name, module in of_plugins.CONTROLLER_GROUPS.items() if module in sys.modules]
    options = list(_CONTROLLER_OPTIONS)
    for group, destinations in of_pytest.option_groups(config).items():
        if any(group.split()[: len(start)] == start for start in starts):
            options += destinations
    return options
