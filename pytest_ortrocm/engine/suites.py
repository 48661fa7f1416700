"""From a manifest's suite to its jobs, and from their results to the suite's."""

import itertools
import os
import re
import threading
import time
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace
from pathlib import Path

from pytest_ortrocm.devices.inventory import EMULATED
from pytest_ortrocm.engine.job import Job
from pytest_ortrocm.engine.settings import Settings
from pytest_ortrocm.engine.software import check_software
from pytest_ortrocm.errors import InputError, suggest
from pytest_ortrocm.model.result import Case, Problem, Result
from pytest_ortrocm.schedule.supply import Placement, Skip, Supply
from pytest_ortrocm.spec import fields
from pytest_ortrocm.spec.archive import Archive
from pytest_ortrocm.spec.exclusions import Exclusions
from pytest_ortrocm.spec.manifest import Manifest, check_path, fill_in, paths, templates
from pytest_ortrocm.spec.suite import Suite
from pytest_ortrocm.spec.variables import EmptyVar, Variables


@dataclass(frozen=True)
class Choices:
    """What the user chose for all the suites of a run."""

    supply: Supply
    environ: Mapping[str, str]
    exclusions: Exclusions
    vars: Mapping[str, str]
    shell: Path  # where they typed the command
    strict: bool = False
    update_baselines: bool = False


def addressed(archive: Archive, variables: Variables) -> Archive:
    """The archive with the vars in its address filled in. Raises ``EmptyVar``."""
    return replace(archive, url=variables.text(archive.url, variables.home))


class SuiteRun:
    """One attempt at a suite. Making it raises ``Skip``, or ``InputError`` for a path that is not there."""

    def __init__(
        self, manifest: Manifest, suite: Suite, choices: Choices, wanted: Sequence[str], folder: Callable[[], Path]
    ) -> None:
        self.manifest = manifest
        self.choices = choices
        self.wanted = wanted  # the cases named on the command line
        if reason := choices.exclusions.of_suite(suite.name, choices.supply.archs):
            raise Skip(reason, None)
        used = manifest.names_behind(*(template for _, template in templates(suite)))
        self.placement: Placement = choices.supply.place(suite, one_model="sku" in used)
        self.folder = folder()
        self.output_dir = self.folder / "output"

        try:
            self._fill_in(suite, [name.removeprefix("data.") for name in sorted(used) if name.startswith("data.")])
        except EmptyVar as empty:
            raise Skip(f"needs the var {empty}; set it with --rocm-var {empty}=VALUE", "a var") from None
        check_software(self.suite, choices.environ)
        if not self.data:
            self.check_paths()
        self._started = time.time()
        self._lock = threading.Lock()

    def _fill_in(self, suite: Suite, data: list[str]) -> None:
        gpus, manifest = self.placement.gpus, self.manifest
        built_in = {"output_dir": str(self.output_dir), "sku": self.placement.sku}
        built_in |= {"gpus": str(gpus), "ranks": str(suite.ranks_on(gpus))}
        if data:
            from pytest_ortrocm.data.cache import folder

            built_in |= {f"data.{name}": str(folder(manifest.data[name])) for name in data}
        variables = manifest.variables(self.choices.vars, built_in, self.choices.shell)
        self.suite = fill_in(suite, variables)
        # Only what is still named once the empty vars have dropped their entries is worth a download.
        text = "\0".join(template for _, template in templates(self.suite))
        needed = [name for name in data if built_in[f"data.{name}"] in text or f"data.{name}" in suite.needs]
        self.data = [(addressed(manifest.data[name], variables), manifest.path.parent) for name in needed]

    def check_paths(self) -> None:
        with fields.at(f"{self.manifest.path}: suite {self.suite.name!r}"):
            for key, path in paths(self.suite):
                check_path(key, Path(path))
            for gate in self.suite.gates:
                if gate.actual and gate.baseline and os.path.realpath(gate.actual) == os.path.realpath(gate.baseline):
                    raise InputError(f"gate {gate.name!r}: 'actual' and 'baseline' are one file, so it could not fail")

    def shards(self, settings: Settings) -> int:
        if self.suite.kind != "gtest":
            return 1
        if self.suite.shards != "auto":
            return self.suite.shards
        width = self.choices.supply.at_once(self.placement) if self.placement.gpus else settings.limits.cpu_launches
        return int(min(width, settings.limits.launches))

    def jobs(self, settings: Settings, deliver: Callable[[Result | Skip], object]) -> list[Job]:
        count, finished = self.shards(settings), set()

        def finish(job: Job) -> None:
            with self._lock:
                finished.add(job)
                if len(finished) < count and not job.cancelled.is_set():
                    return
                try:
                    result = self._conclude([job for job in jobs if job in finished])
                except Exception as error:  # pytest is waiting for a result, whatever it is
                    result = Result(problems=[Problem.internal(error)])
                skips = [job.skip for job in finished if job.skip]
            if skips and result.launches:
                result.problems.append(Problem(skips[0].reason))
            deliver(skips[0] if skips and not result.launches else result)

        def shard(number: int) -> Job:
            name, folder = self.suite.name, self.folder
            if count > 1:
                name, folder = f"{name} (shard {number + 1} of {count})", folder / f"shard-{number + 1}"
            job = Job(self.suite, self.placement, name, folder, self.output_dir, finish, data=self.data)
            job.select = lambda names: dict(itertools.islice(self._select(names).items(), number, None, count))
            job.check = self.check_paths
            return job

        jobs = [shard(number) for number in range(count)]
        return jobs

    def _is_wanted(self, name: str) -> bool:
        gates = {gate.name for gate in self.suite.gates}
        return not self.wanted or any(_selects(wanted, name) or wanted in gates for wanted in self.wanted)

    def _select(self, names: Sequence[str]) -> dict[str, str | None]:
        return {name: self._exclusion(name) for name in names if self._is_wanted(name)}

    def _exclusion(self, name: str) -> str | None:
        bare = {name, re.sub(r"^[^:\[]*\.py::", "", name)}  # in a folder's suite, with and without the file
        spellings = [*bare, *(f"{self.suite.name}::{spelling}" for spelling in bare)]
        return self.choices.exclusions.of_case(spellings, self.choices.supply.archs)

    def _conclude(self, jobs: list[Job]) -> Result:
        result = Result(duration=max(job.result.duration for job in jobs))
        listing = max((job.listing for job in jobs), key=len)
        for part in (job.result for job in jobs):
            result.cases += part.cases
            result.problems += [problem for problem in part.problems if problem not in result.problems]
            result.launches += part.launches
            result.notes += part.notes
            result.slow_imports |= part.slow_imports
            result.interrupted |= part.interrupted
        order = {name: number for number, name in enumerate(listing)}
        result.cases.sort(key=lambda case: order[case.name] if case.name in order else len(order))
        if any(job.listing and job.listing != listing for job in jobs):
            result.problems.append(Problem("the shards listed different tests, so some may not have run"))
        if result.interrupted:
            result.problems += [] if result.failed else [Problem("interrupted")]
            return result
        known = [*listing, *(gate.name for gate in self.suite.gates)]
        for wanted in self.wanted if listing or not result.problems else ():
            if not any(_selects(wanted, name) for name in known):
                result.problems.append(Problem(f"has no case named {wanted!r}{suggest(wanted, known)}"))
        if self.suite.has_cases and not result.cases and not result.problems:
            result.problems.append(Problem("no case ran"))
        if self.suite.gates and result.launches and not result.all_skipped:
            self._judge_gates(result)
        return result

    def _judge_gates(self, result: Result) -> None:
        from pytest_ortrocm.gates.judge import NO_BASELINE, judge

        choices = self.choices
        gates = [gate for gate in self.suite.gates if not self.wanted or gate.name in self.wanted]
        emulated = choices.supply.inventory.emulated
        excluded = {gate.name: reason for gate in gates if (reason := self._exclusion(gate.name))}
        result.cases += judge(
            [gate for gate in gates if gate.name not in excluded],
            self.output_dir,
            started=self._started,
            otherwise_passed=not result.failed,
            update=choices.update_baselines,
            strict=choices.strict,
            protect_existing=[gate.name for gate in gates if emulated and self._may_be_real(gate.baseline)],
        )
        unchecked = [case for case in result.cases if case.outcome == "skipped" and NO_BASELINE in case.message]
        result.notes += [f"skipped the gate {case.name}: {case.message}" for case in unchecked]
        result.cases += [Case(name, "skipped", reason) for name, reason in excluded.items()]

    def _may_be_real(self, baseline: str) -> bool:
        return EMULATED not in os.path.relpath(baseline or ".", self.manifest.path.parent)


def _selects(wanted: str, name: str) -> bool:
    """As in pytest, a name also selects what is below it: a class's tests, or a test's parameters."""
    return name == wanted or name.startswith((f"{wanted}::", f"{wanted}["))
