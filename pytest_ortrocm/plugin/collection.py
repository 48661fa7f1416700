"""Collecting manifests, adopting marked tests, and keeping the suites' own files out of this pytest."""

from __future__ import annotations

import inspect
import os
import re
from collections.abc import Generator, Iterator
from contextlib import suppress
from pathlib import Path
from typing import Any

import pytest

from pytest_ortrocm.errors import InputError
from pytest_ortrocm.files import read_text
from pytest_ortrocm.plugin.context import Context, Entry, entry_key
from pytest_ortrocm.plugin.marker import batch_key, read_marks
from pytest_ortrocm.schedule.durations import read_durations, split
from pytest_ortrocm.spec.manifest import own_files, read_document, read_manifest
from pytest_ortrocm.spec.search import is_manifest
from pytest_ortrocm.spec.suite import AUTOMATIC_MARKERS
from pytest_ortrocm.spec.variables import check_declared

# These keep their meaning where their plugins are not installed, so that a manifest is right or wrong everywhere.
_WELL_KNOWN_MARKERS = ("timeout", "flaky", "xdist_group", "no_cover")
_MARKERS_THAT_NEED_ARGUMENTS = ("timeout", "rocm", "parametrize", "skipif", "usefixtures", "filterwarnings")


class SuiteItem(pytest.Item):
    """A manifest's suite. ``replay`` gives it its phases."""

    line = 0

    def runtest(self) -> None:
        raise NotImplementedError

    def reportinfo(self) -> tuple[Path, int, str]:
        return self.path, self.line, self.name


class ManifestFile(pytest.File):
    collection: Collection

    def collect(self) -> Iterator[pytest.Item]:
        collection = self.collection
        try:
            manifest = read_manifest(self.path, collection.documents.get(self.path), collection.taken)
            for suite in manifest.suites.values():
                if bare := set(suite.markers).intersection(_MARKERS_THAT_NEED_ARGUMENTS):
                    raise InputError(f"{self.path}: suite {suite.name!r}: key 'markers': {bare.pop()} needs arguments")
        except InputError as error:
            raise self.CollectError(str(error)) from None
        collection.context.learn_secrets(manifest.named_values(collection.context.vars))
        collection.register_markers(
            [name for suite in manifest.suites.values() for name in (suite.name, *suite.markers)]
        )
        headers = (re.match(r"\s*\[\s*suites\.(\w+)\s*\]", line) for line in read_text(self.path).split("\n"))
        lines = {header[1]: number for number, header in enumerate(headers) if header}
        for name, suite in manifest.suites.items():
            item = SuiteItem.from_parent(self, name=name)
            item.line = lines.get(name, 0)
            item.stash[entry_key] = Entry(item, suite, manifest, wanted=collection.cases.get((self.path, name), []))
            for marker in dict.fromkeys([name, *suite.automatic_markers, *suite.markers]):
                item.add_marker(marker)
            yield item


class Collection:
    def __init__(self, context: Context, manifests: list[Path]) -> None:
        self.context = context
        self.config = context.config
        self.documents: dict[Path, dict[str, Any]] = {}
        self.cases: dict[tuple[Path, str], list[str]] = {}  # from FILE::NAME::CASE
        self._registered = {re.split(r"[:(]", line)[0].strip() for line in self.config.getini("markers")}
        self.taken = {*self._plugins_markers(), *_WELL_KNOWN_MARKERS} - set(AUTOMATIC_MARKERS)
        self._own: set[Path] = set()
        self._manifests = [Path(os.path.abspath(path)) for path in manifests]
        self._emptied_by_shard = False
        self.register_markers(list(AUTOMATIC_MARKERS))
        for path in dict.fromkeys(self._manifests):
            with suppress(InputError):  # reported when, and if, the file is collected
                self.documents[path] = document = read_document(path)
                self._own |= own_files(path, document, context.vars, self.config.invocation_params.dir)
                self.register_markers(_markers_in(document))
        self._check_vars()
        self._take_cases_from_args()

    def _plugins_markers(self) -> set[str]:
        """The registered markers, without those that the user's own ini file or conftests name."""
        sources = []
        with suppress(InputError):
            sources += [read_text(self.config.inipath)] if self.config.inipath else []
        for name, plugin in self.config.pluginmanager.list_name_plugin():
            with suppress(OSError, TypeError):
                sources += [inspect.getsource(plugin)] if name.endswith("conftest.py") else []  # type: ignore[arg-type]
        lines = [line for line in self.config.getini("markers") if not any(line[:40] in text for text in sources)]
        return {re.split(r"[:(]", line)[0].strip() for line in lines}

    def register_markers(self, names: list[str]) -> None:
        for name in names:
            if name not in self._registered:
                self._registered.add(name)
                self.config.addinivalue_line("markers", f"{name}: set by pytest-ortrocm.")
                self.context.markers += [name] * (name not in AUTOMATIC_MARKERS)

    def _check_vars(self) -> None:
        tables = [document.get("vars") for document in self.documents.values()]
        declared = {
            name for table in tables if isinstance(table, dict) for name in table if not isinstance(table[name], dict)
        }
        if len(self.documents) == len(set(self._manifests)):
            check_declared(self.context.vars, declared)

    def _path_of(self, arg: str) -> Path:
        return Path(os.path.abspath(self.config.invocation_params.dir / arg.partition("::")[0]))

    def _take_cases_from_args(self) -> None:
        """pytest would look for the case among the item's children, so it gets only ``FILE::NAME``."""
        args, whole = [], set()
        for arg in self.config.args:
            file, *names = arg.split("::", 2)
            if is_manifest(os.path.basename(file)) and names:
                key, arg = (self._path_of(arg), names[0]), f"{file}::{names[0]}"
                if names[1:]:
                    self.cases.setdefault(key, []).append(names[1])
                else:
                    whole.add(key)
                if arg in args:
                    continue
            args.append(arg)
        self.config.args[:] = args
        around = [self._path_of(arg) for arg in args if "::" not in arg]
        whole |= {key for key in self.cases if any(key[0].is_relative_to(path) for path in around)}
        self.cases = {key: cases for key, cases in self.cases.items() if key not in whole}

    def manifest_file(self, path: Path, parent: pytest.Collector) -> ManifestFile:
        file = ManifestFile.from_parent(parent, path=path)
        file.collection = self
        return file

    def pytest_ignore_collect(self, collection_path: Path) -> bool | None:
        if self._own.isdisjoint([collection_path, *collection_path.parents]):
            return None
        named = map(self._path_of, self.config.args)
        return None if any(path.is_relative_to(collection_path) for path in (*self._manifests, *named)) else True

    def check_marks(self, items: list[pytest.Item], report: pytest.CollectReport) -> None:
        errors = []
        for item in items:
            try:
                item.stash[entry_key] = entry = read_marks(item)
            except InputError as error:
                errors.append(str(error))
            else:
                for marker in entry.suite.automatic_markers:
                    item.add_marker(marker)
        if errors:
            report.outcome, report.longrepr, report.result = "failed", "\n".join(errors[:20]), []

    def adopt(self, marked: list[pytest.Item], session: pytest.Session) -> None:
        for item in marked:
            try:
                if not isinstance(item, SuiteItem):
                    item.stash[entry_key] = read_marks(item)
            except InputError as error:
                raise pytest.UsageError(str(error)) from None
        self._note_entries(session)

    def _note_entries(self, session: pytest.Session) -> None:
        self.context.entries = [item.stash[entry_key] for item in session.items if entry_key in item.stash]

    @pytest.hookimpl(wrapper=True)
    def pytest_collection_finish(self, session: pytest.Session) -> Generator[None]:
        self._note_entries(session)
        return (yield)

    @pytest.hookimpl(trylast=True)
    def pytest_collection_modifyitems(self, items: list[pytest.Item]) -> None:
        if shard := self.context.option("shard"):
            self._keep_shard(items, *shard)
        if self.context.is_worker:
            # xdist deals out runs of neighbours, and a worker keeps its launch while they are of one batch.
            first: dict[object, int] = {}
            keys = (batch_key(item.stash[entry_key]) if entry_key in item.stash else item for item in items)
            places = {item: first.setdefault(key, len(first)) for item, key in zip(items, keys, strict=True)}
            items.sort(key=places.__getitem__)

    def _keep_shard(self, items: list[pytest.Item], number: int, parts: int) -> None:
        durations = {}
        if path := self.context.option("durations"):
            try:
                durations = read_durations(path)
            except InputError as error:
                self.context.warn(f"{error}. The shards are balanced by GPU count alone")
        widths = {
            item.nodeid: item.stash[entry_key].suite.least_gpus if entry_key in item.stash else 0 for item in items
        }
        part = split(widths, durations, parts)
        others = [item for item in items if part[item.nodeid] != number - 1]
        items[:] = [item for item in items if part[item.nodeid] == number - 1]
        self.config.hook.pytest_deselected(items=others)
        self._emptied_by_shard = bool(others) and not items

    @pytest.hookimpl(optionalhook=True)
    def pytest_testnodedown(self, node: Any) -> None:
        self._emptied_by_shard |= getattr(node, "workeroutput", {}).get("rocm_empty_shard", False)

    @pytest.hookimpl(tryfirst=True)
    def pytest_sessionfinish(self, session: pytest.Session) -> None:
        """More shards than items is no error."""
        getattr(self.config, "workeroutput", {})["rocm_empty_shard"] = self._emptied_by_shard
        if self._emptied_by_shard and session.exitstatus == pytest.ExitCode.NO_TESTS_COLLECTED:
            session.exitstatus = pytest.ExitCode.OK


def _markers_in(document: dict[str, Any]) -> list[str]:
    """The markers that a manifest will add, as far as can be told even of a wrong one."""
    suites = document["suites"] if isinstance(document.get("suites"), dict) else {}
    lists = [table.get("markers") for table in (document.get("defaults"), *suites.values()) if isinstance(table, dict)]
    names = [*suites, *(name for names in lists if isinstance(names, list) for name in names)]
    return [name for name in names if isinstance(name, str) and name.isidentifier()]
