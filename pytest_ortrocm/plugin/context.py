"""What the parts of the plugin share: the user's choices, the machine, and our items."""

from __future__ import annotations

import itertools
import math
import os
import shlex
import tempfile
import warnings
from collections.abc import Iterable
from dataclasses import dataclass, field
from functools import cached_property
from pathlib import Path
from typing import TYPE_CHECKING, Any

import pytest

from pytest_ortrocm.devices.inventory import discover
from pytest_ortrocm.devices.locks import LockFolder
from pytest_ortrocm.engine.settings import Settings, read_grace
from pytest_ortrocm.engine.suites import Choices
from pytest_ortrocm.files import check_writable
from pytest_ortrocm.model.result import Result
from pytest_ortrocm.plugin import options
from pytest_ortrocm.report.secrets import redactor
from pytest_ortrocm.schedule.durations import Duration, known_durations
from pytest_ortrocm.schedule.supply import Skip, Supply, choose_pool
from pytest_ortrocm.spec.exclusions import DEFAULT_FILE, read_exclusions
from pytest_ortrocm.spec.manifest import Manifest
from pytest_ortrocm.spec.suite import AUTOMATIC_MARKERS, Suite

if TYPE_CHECKING:
    from pytest_ortrocm.backends.slurm.cluster import Slurm

_REPEATED_OPTIONS = ("gpus", "emulate", "cold", "slurm", "slurm_args", "sku")


@dataclass(eq=False)
class Entry:
    """One of our items: a manifest's suite, or a marked test."""

    item: pytest.Item
    suite: Suite
    manifest: Manifest | None = None
    isolate: bool = False
    wanted: list[str] = field(default_factory=list)  # the cases named on the command line
    gpus: int = 0
    fresh: Result | Skip | None = None  # has arrived, and is yet to be reported
    shown: Result | Skip | None = None  # is being reported


entry_key = pytest.StashKey[Entry]()


class Context:
    def __init__(self, config: pytest.Config) -> None:
        self.config = config
        self.is_worker = hasattr(config, "workerinput")
        self.strict = bool(self.option("strict"))
        self.vars: dict[str, str] = dict(self.option("var"))
        default = config.rootpath / DEFAULT_FILE
        self.exclusions = read_exclusions(self.option("exclude") or [default] * default.exists())
        self.learnt: list[tuple[str, str]] = []  # the secrets that came from manifests and markers
        self._given = {**os.environ, **self.vars}
        self._redact = redactor(self.secrets)
        self._suite_variables: set[tuple[str, str]] = set()
        self.markers = list(AUTOMATIC_MARKERS)  # those that we registered
        self.entries: list[Entry] = []  # the selected ones
        self.stopped_early: list[str] = []  # the launches that -x ended
        self.first_submitted = math.inf  # when this pytest first had something to launch
        self._numbers = itertools.count(1)
        read_grace(os.environ)
        for name in ("gpus", "jobs", "heartbeat", "sku"):
            self.option(name)
        if report := self.option("report"):
            check_writable(report / "report.json")
        self.slurm = self._connect_to_slurm()

    def option(self, name: str) -> Any:
        return options.get(self.config, name)

    @property
    def secrets(self) -> dict[str, str]:
        """The variables that may be secret. Two suites may give one name different values, hence the numbers."""
        return self._given | {f"{number}_{name}": value for number, (name, value) in enumerate(self.learnt)}

    def redact(self, text: str) -> str:
        return self._redact(text)

    def learn_secrets(self, env: Iterable[tuple[str, str]]) -> None:
        """A suite's own variables may be secret too."""
        if new := set(env) - self._suite_variables:
            self._suite_variables |= new
            secret = [(name, value) for name, value in new if redactor({name: value})(value) != value]
            self.learnt += secret
            self._redact = redactor(self.secrets) if secret else self._redact

    def warn(self, message: str, file: str = "pytest-ortrocm", line: int = 0) -> None:
        warning = warnings.WarningMessage(message, pytest.PytestWarning, file, line)
        details = {"warning_message": warning, "when": "config", "nodeid": "", "location": None}
        self.config.hook.pytest_warning_recorded.call_historic(kwargs=details)

    def _connect_to_slurm(self) -> Slurm | None:
        if not self.option("slurm"):
            return None
        from pytest_ortrocm.backends.slurm.cluster import Slurm

        return Slurm(self.option("slurm_args") or "", os.environ)

    @cached_property
    def supply(self) -> Supply:
        cap = None if self.option("gpus") == "auto" else self.option("gpus")
        if self.slurm:
            return self.slurm.supply(cap, self.option("sku"), emulated=self.option("emulate") is not None)
        inventory = discover(os.environ, self.option("emulate"))
        if (keys := getattr(self.config, "workerinput", {}).get("rocm_pool")) is not None:
            pool = tuple(gpu for gpu in inventory.visible if gpu.key in keys)
        else:
            pool = choose_pool(inventory, cap, {key for claim in LockFolder(os.environ).claims() for key in claim.keys})
        return Supply(inventory, pool, cap, self.option("sku"))

    @cached_property
    def choices(self) -> Choices:
        shell, update = self.config.invocation_params.dir, bool(self.option("update_baselines"))
        return Choices(self.supply, os.environ, self.exclusions, self.vars, shell, self.strict, update)

    @cached_property
    def settings(self) -> Settings:
        option = self.config.getoption
        style = {name: option(name, None) for name in ("verbose", "tbstyle", "showlocals", "fulltrace")}
        return Settings(
            environ=dict(os.environ),
            supply=self.supply,
            folder=self.folder,
            jobs=self.option("jobs"),
            cold=bool(self.option("cold")),
            time_imports=option("verbose", 0) > 0,
            coverage=self._coverage(),
            rank_pytest={"markers": self.markers, "style": {k: v for k, v in style.items() if v is not None}},
            slurm=self.slurm,
        )

    def _coverage(self) -> dict[str, Any] | None:
        if not (engine := getattr(self.config.pluginmanager.get_plugin("_cov"), "cov_controller", None)):
            return None
        arguments = {"source": engine.cov_source, "branch": engine.cov_branch, "config_file": engine.cov_config}
        data_file = os.path.join(engine.topdir, engine.cov.config.data_file)
        return {"root": str(engine.topdir), "arguments": {**arguments, "data_file": data_file}}

    @cached_property
    def folder(self) -> Path:
        """For this run's logs. pytest keeps the last few, as it does those of ``tmp_path``."""
        factory = getattr(self.config, "_tmp_path_factory", None)
        # xdist gives each worker a basetemp, so only the controller knows whether the user chose one.
        chosen = getattr(self.config, "workerinput", {}).get("rocm_basetemp", self.config.getoption("basetemp", None))
        try:
            if self.slurm and not chosen:
                return self.slurm.log_folder(self.config.rootpath)
            return Path(factory.mktemp("ortrocm") if factory else tempfile.mkdtemp(prefix="ortrocm-logs-"))
        except OSError as error:
            raise pytest.UsageError(f"cannot make a folder for the logs ({error}); name one with --basetemp") from None

    def new_folder(self, name: str) -> Path:
        """A name for one attempt's logs. The folder is made when something starts."""
        return self.folder / f"{next(self._numbers)}-{name[:60]}"

    @cached_property
    def cached_durations(self) -> Path | None:
        cache = getattr(self.config, "cache", None)
        try:
            return cache and cache.mkdir("ortrocm") / "durations.json"
        except OSError:
            return None

    @cached_property
    def durations(self) -> dict[str, Duration]:
        return {**known_durations(self.option("durations")), **known_durations(self.cached_durations)}

    def typed_id(self, nodeid: str) -> str:
        """The node id as the user would type it, from their folder."""
        file, separator, names = nodeid.partition("::")
        return os.path.relpath(self.config.rootpath / file, self.config.invocation_params.dir) + separator + names

    def repeat_command(self, item: pytest.Item, case: str = "") -> str:
        """A command that runs the item, or one case of it, as this run did."""
        path = os.path.relpath(item.path, self.config.invocation_params.dir)
        words = ["pytest", "::".join(filter(None, [path, item.nodeid.partition("::")[2], case]))]
        for name in _REPEATED_OPTIONS:
            if (value := options.given(self.config, name)) is not None:
                words.append(options.flag(name) + ("" if value is True else f"={value}"))
        return shlex.join([*words, *(f"--rocm-var={name}={value}" for name, value in self.vars.items())])
