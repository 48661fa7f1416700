"""The pytest plugin. Every pytest run loads this file, so it loads the rest only in a project that uses us."""

from __future__ import annotations

import sys
from collections.abc import Generator
from pathlib import Path
from typing import TYPE_CHECKING

import pytest

from pytest_ortrocm.plugin import options
from pytest_ortrocm.spec.search import find_manifests, is_manifest

if TYPE_CHECKING:
    from pytest_ortrocm.plugin.collection import Collection

_collection = pytest.StashKey["Collection"]()


def pytest_addoption(parser: pytest.Parser) -> None:
    options.add(parser)


@pytest.hookimpl(wrapper=True)
def pytest_cmdline_main(config: pytest.Config) -> Generator[None, object, object]:
    if options.given(config, "plan"):  # this pytest must collect for itself, whatever addopts says of xdist
        vars(config.option).update(numprocesses=0, dist="no", tx=[])
    return (yield)


@pytest.hookimpl(trylast=True)
def pytest_configure(config: pytest.Config) -> None:
    config.addinivalue_line(
        "markers",
        "rocm(gpus=1, launcher='direct', ...): run the test in ranks of its own, on leased GPUs (pytest-ortrocm).",
    )
    if not _in_rank(config):
        config.pluginmanager.register(_Watcher(config), "ortrocm-watcher")
        if (manifests := _nearby_manifests(config)) or options.any_given(config):
            _activate(config, manifests)


def _in_rank(config: pytest.Config) -> bool:
    return config.pluginmanager.has_plugin("pytest_ortrocm.rank.plugin")


def _nearby_manifests(config: pytest.Config) -> list[Path]:
    """The manifests below the paths to collect, and in the folders above them. Their suites' files are not ours."""
    starts = {(config.invocation_params.dir / arg.partition("::")[0]).absolute() for arg in config.args}
    above = {folder for start in starts for folder in start.parents if folder.is_relative_to(config.rootpath)}
    found = [path for start in sorted(starts) for path in find_manifests(start, config.getini("norecursedirs"))]
    return [*found, *(path for folder in sorted(above) for path in find_manifests(folder, deep=False))]


def _activate(config: pytest.Config, manifests: list[Path] | None = None) -> Collection:
    if _collection not in config.stash:
        # Past pytest's assertion rewriter, which would compile all our modules anew wherever it cannot cache them.
        rewriter: object = config.pluginmanager.rewrite_hook
        finders, sys.meta_path[:] = sys.meta_path[:], [finder for finder in sys.meta_path if finder is not rewriter]
        try:
            from pytest_ortrocm.plugin.assembly import assemble
        finally:
            sys.meta_path[:] = finders

        config.stash[_collection] = assemble(config, manifests or [])
    return config.stash[_collection]


def _is_marked(node: object) -> bool:
    return isinstance(node, pytest.Item) and node.get_closest_marker("rocm") is not None


class _Watcher:
    """Waits for the first sign of us: a manifest, a marked test, or an xdist worker's report of one."""

    def __init__(self, config: pytest.Config) -> None:
        self.config = config

    def pytest_collect_file(self, file_path: Path, parent: pytest.Collector) -> pytest.Collector | None:
        return _activate(self.config).manifest_file(file_path, parent) if is_manifest(file_path.name) else None

    @pytest.hookimpl(wrapper=True)
    def pytest_make_collect_report(self) -> Generator[None, pytest.CollectReport, pytest.CollectReport]:
        report = yield
        if marked := [node for node in report.result if isinstance(node, pytest.Item) and _is_marked(node)]:
            _activate(self.config).check_marks(marked, report)
        return report

    @pytest.hookimpl(tryfirst=True)
    def pytest_collection_finish(self, session: pytest.Session) -> None:
        if marked := list(filter(_is_marked, session.items)):  # a conftest may have added marks by now
            _activate(self.config).adopt(marked, session)

    @pytest.hookimpl(wrapper=True)
    def pytest_runtest_logreport(self, report: pytest.TestReport) -> Generator[None]:
        late = hasattr(report, "rocm") and _collection not in self.config.stash
        # A worker's secrets are taken off its report before any other plugin can write them out.
        secrets = () if hasattr(self.config, "workerinput") else vars(report).pop("rocm_secrets", ())
        yield
        if secrets:
            _activate(self.config).context.learn_secrets(map(tuple, secrets))
        if late:
            _activate(self.config)
            for name in ("ortrocm-records", "ortrocm-terminal", "ortrocm-xdist"):
                if plugin := self.config.pluginmanager.get_plugin(name):
                    plugin.pytest_runtest_logreport(report)
