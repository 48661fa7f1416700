"""Loads the plugin from this checkout when it is not installed."""

from pytest_ortrocm import plugin


def pytest_addoption(pluginmanager):
    if not pluginmanager.is_registered(plugin):
        pluginmanager.register(plugin, "ortrocm")
