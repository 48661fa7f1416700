"""``ortrocm fetch``: fill the cache of test data ahead of a run."""

import argparse
import sys
import threading
from pathlib import Path

from pytest_ortrocm.arguments import assignment
from pytest_ortrocm.data.cache import fetch
from pytest_ortrocm.errors import InputError
from pytest_ortrocm.spec.archive import addressed
from pytest_ortrocm.spec.manifest import read_manifest
from pytest_ortrocm.spec.search import find_manifests
from pytest_ortrocm.spec.variables import EmptyVar, check_declared


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("paths", nargs="*", type=Path, metavar="PATH", help="manifests, or folders to search for them")
    parser.add_argument(
        "--rocm-var", action="append", default=[], type=assignment, metavar="NAME=VALUE", help="set a manifest's var"
    )


def run(args: argparse.Namespace) -> int:
    manifests = []
    for path in args.paths or [Path()]:
        found = list(find_manifests(path)) if path.is_dir() else [path]
        if not found:
            raise InputError(f"{path.absolute()}: holds no suites.toml or *.suites.toml")
        manifests += [read_manifest(file.absolute()) for file in found]
    given = dict(args.rocm_var)
    check_declared(given, {name for manifest in manifests for name in manifest.vars})
    status = 0
    for manifest in manifests:
        variables = manifest.variables(given, {}, Path.cwd())
        for name, archive in manifest.data.items():
            try:
                folder = fetch(addressed(archive, variables), manifest.path.parent, _progress, threading.Event())
                print(f"data.{name}: {folder}")
            except EmptyVar as empty:
                print(f"data.{name}: left out; set its var with --rocm-var {empty}=VALUE")
            except InputError as error:
                print(f"ortrocm fetch: {manifest.path}: {error}", file=sys.stderr)
                status = 1
    if not any(manifest.data for manifest in manifests):
        print("No manifest has a [data.NAME] table, so there is nothing to fetch.")
    return status


def _progress(line: str) -> None:
    print(line, file=sys.stderr)
