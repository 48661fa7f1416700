"""Preparing pytest in a warm process, whose forks will each start a session."""

import os
import sys
from contextlib import suppress
from importlib import import_module
from typing import Any

import _pytest.config
from _pytest.assertion import rewrite

from pytest_ortrocm.internals import private

# Importing these does nothing but define things, so it cannot matter to a session that turns them off. Any other
# plugin may act when it is imported, and is left for pytest to load.
_INERT_PLUGINS = (
    "anyio.pytest_plugin",
    "pytest_cov.plugin",
    "pytest_ortrocm.plugin",
    "pytest_rerunfailures",
    "pytest_timeout",
    "xdist.looponfail",
    "xdist.newhooks",
    "xdist.plugin",
)


def import_default_plugins() -> None:
    """This only saves time, so it does nothing where pytest no longer lists them."""
    for name in getattr(_pytest.config, "default_plugins", ()):
        import_module(f"_pytest.{name}")


def import_common_plugins() -> None:
    if os.environ.get("PYTEST_DISABLE_PLUGIN_AUTOLOAD"):
        return
    for name in _INERT_PLUGINS:
        with suppress(Exception):  # if it is installed and broken, pytest will say so
            import_module(name)


def excuse_imported_modules() -> None:
    """pytest warns of a plugin that was imported before it started, and a project may make that an error."""
    imported = frozenset(sys.modules)
    warn = private(rewrite.AssertionRewritingHook, "_warn_already_imported", "pytest")

    def warn_of_later_imports(hook: Any, name: str) -> None:
        if name not in imported:
            warn(hook, name)

    rewrite.AssertionRewritingHook._warn_already_imported = warn_of_later_imports  # type: ignore[method-assign,assignment]
