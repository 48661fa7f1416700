"""Putting the parts of the plugin together."""

from pathlib import Path

import pytest

from pytest_ortrocm.errors import InputError
from pytest_ortrocm.plugin.collection import Collection
from pytest_ortrocm.plugin.context import Context
from pytest_ortrocm.plugin.driver import Driver
from pytest_ortrocm.plugin.junit import JUnit
from pytest_ortrocm.plugin.records import Records
from pytest_ortrocm.plugin.replay import Replay
from pytest_ortrocm.plugin.terminal import Terminal
from pytest_ortrocm.plugin.workers import Controller


def assemble(config: pytest.Config, manifests: list[Path]) -> Collection:
    try:
        context = Context(config)
        collection = Collection(context, manifests)
    except InputError as error:
        raise pytest.UsageError(str(error)) from None
    driver, records = Driver(context), Records(context)
    parts = {"collection": collection, "driver": driver, "replay": Replay(context, driver), "records": records}
    if not context.is_worker:
        parts |= {"terminal": Terminal(context, records), "junit": JUnit(context), "xdist": Controller(context)}
    for name, part in parts.items():
        config.pluginmanager.register(part, f"ortrocm-{name}")
    return collection
