"""``@pytest.mark.rocm``: a second source of suites."""

from dataclasses import replace
from typing import Any

import pytest

from pytest_ortrocm.errors import InputError
from pytest_ortrocm.plugin.context import Entry
from pytest_ortrocm.rank.items import rocm_marks
from pytest_ortrocm.spec import fields
from pytest_ortrocm.spec.suite import REQUIREMENT_KEYS, Suite, make_suite, module_name

_KEYS = {**REQUIREMENT_KEYS, "isolate": fields.flag}


def read_marks(item: pytest.Item) -> Entry:
    """The marks of a module, a class, a function and a parameter merge; the closest has the last word."""
    config = item.config
    with fields.at(f"{config.inipath or '-o'}: rocm_preload"):
        preload = fields.list_of(module_name)(" ".join(config.getini("rocm_preload")).replace(",", " ").split())
    keys: dict[str, Any] = {"gpus": 1, "preload": preload, "env": {}, "cwd": str(config.invocation_params.dir)}
    with fields.at(f"{item.nodeid}: @pytest.mark.rocm"):
        for mark in rocm_marks(item):
            if mark.args:
                raise InputError("takes keyword arguments only, as in rocm(gpus=2, launcher='torchrun')")
            own = fields.read_table(mark.kwargs, _KEYS)
            keys |= {**own, "env": {**keys["env"], **own.get("env", {})}}
            if "min_gpus" in own and keys["gpus"] != "all":
                raise InputError("key 'min_gpus' goes with gpus='all'")
        isolate = keys.pop("isolate", False)
        return Entry(item, make_suite(item.name, "pytest", (str(item.path),), keys), isolate=isolate)


def batch_key(entry: Entry) -> Suite | Entry:
    """Equal for the items that can share a launch."""
    if entry.manifest or entry.isolate:
        return entry
    return replace(entry.suite, name="", target=(), timeout=None)
