"""Finding manifests. Every pytest run does this, so it imports nothing more."""

import os
from collections.abc import Iterable, Iterator
from fnmatch import fnmatch
from pathlib import Path

SKIPPED_FOLDERS = (".*", "*.egg", "build", "dist", "node_modules", "venv")


def is_manifest(name: str) -> bool:
    return name == "suites.toml" or name.endswith(".suites.toml")


def find_manifests(start: Path, skipped: Iterable[str] = SKIPPED_FOLDERS, *, deep: bool = True) -> Iterator[Path]:
    """The manifests at or below ``start``, leaving out virtual environments and folders with ``skipped`` names."""
    if is_manifest(start.name) and os.path.isfile(start):
        yield start
    patterns = ["__pycache__", *skipped]
    for folder, folders, files in os.walk(start):
        if folder != str(start) and ("pyvenv.cfg" in files or "conda-meta" in folders):
            folders.clear()
            continue
        yield from (Path(folder, name) for name in sorted(filter(is_manifest, files)))
        folders[:] = sorted(name for name in folders if deep and not any(fnmatch(name, skip) for skip in patterns))
