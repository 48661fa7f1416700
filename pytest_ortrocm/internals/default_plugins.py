"""Importing the plugins that every pytest loads as it starts, ahead of time."""

from importlib import import_module

import _pytest.config


def import_default_plugins() -> None:
    """This only saves time, so it does nothing where pytest no longer lists them."""
    for name in getattr(_pytest.config, "default_plugins", ()):
        import_module(f"_pytest.{name}")
