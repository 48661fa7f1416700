"""Keeping the files that suites run out of this pytest, without letting their tests vanish."""

from collections.abc import Generator
from fnmatch import fnmatch
from pathlib import Path

import pytest

from pytest_ortrocm.plugin.context import Context
from pytest_ortrocm.plugin.manifests import Manifests
from pytest_ortrocm.spec.own_files import own_files
from pytest_ortrocm.words import some

SuiteName = tuple[Path, str]  # the manifest, and the suite in it


class Hiding:
    def __init__(self, context: Context, manifests: Manifests) -> None:
        self.context = context
        self.config = context.config
        self.manifests = manifests
        self._owners: dict[Path, list[SuiteName]] = {}
        self._hidden: set[Path] = set()
        for path, document in manifests.documents.items():
            for file, names in own_files(path, document, context.vars, self.config.invocation_params.dir).items():
                self._owners.setdefault(file, []).extend((path, name) for name in names)

    def _owners_of(self, path: Path) -> list[SuiteName]:
        return [owner for place in (path, *path.parents) for owner in self._owners.get(place, ())]

    def _named_paths(self) -> list[Path]:
        return [self.manifests.path_of(arg) for arg in self.config.args]

    @pytest.hookimpl(wrapper=True)
    def pytest_ignore_collect(self, collection_path: Path) -> Generator[None, bool | None, bool | None]:
        ignored = yield
        if ignored or not self._owners_of(collection_path):
            return ignored
        if any(path.is_relative_to(collection_path) for path in (*self.manifests.paths, *self._named_paths())):
            return ignored
        self._hidden.add(collection_path)
        return True

    def pytest_collection_finish(self, session: pytest.Session) -> None:
        if self._owners:
            self._name_suites_left_out()
            self._warn_of_files_without_a_lease(session.items)

    def _name_suites_left_out(self) -> None:
        named = self._named_paths()
        left_out: dict[SuiteName, list[Path]] = {}
        for path in sorted(self._hidden):
            owners = self._owners_of(path)
            was_asked_for = any(path.is_relative_to(start) for start in named) and self._holds_tests(path)
            if was_asked_for and not any(self.manifests.is_collected(*owner) for owner in owners):
                left_out.setdefault(owners[0], []).append(path)
        notes = self.context.notes
        for owner, paths in left_out.items():
            suite = self._typed(owner)
            files = some([self.context.typed_id(str(path)) for path in paths], 3)
            message = (
                f"{files} did not run: the suite {suite} runs it, and is outside the paths being collected. "
                f"Add {suite.partition('::')[0]} to the command line or to testpaths."
            )
            (notes.errors if self.context.strict else notes.warnings).append(message)

    def _holds_tests(self, path: Path) -> bool:
        patterns = self.config.getini("python_files")
        files = path.rglob("*.py") if path.is_dir() else [path]
        return any(fnmatch(file.name, pattern) for file in files for pattern in patterns)

    def _warn_of_files_without_a_lease(self, items: list[pytest.Item]) -> None:
        """Only a file that the command line names outright gets this far."""
        for path in dict.fromkeys(item.path for item in items if item not in self.context.entries):
            owners = self._owners_of(path)
            if owners:
                suite = self._typed(owners[0])
                self.context.warn(
                    f"{self.context.typed_id(str(path))} belongs to the suite {suite}, but was named by itself, so it "
                    f"runs in this pytest, without that suite's lease or ranks. To give it those, run: pytest {suite}",
                    str(path),
                )

    def _typed(self, owner: SuiteName) -> str:
        manifest, name = owner
        return self.context.typed_id(f"{manifest}::{name}")
