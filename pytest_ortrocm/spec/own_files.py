"""The files that a manifest's suites run, as far as can be told even of a wrong manifest.

The controlling pytest must not import these. A file that is only an argument, as of a linter, is not among them.
"""

import os
import re
from collections.abc import Iterator, Mapping, Sequence
from contextlib import suppress
from pathlib import Path
from typing import Any

from pytest_ortrocm.spec.filling import matches
from pytest_ortrocm.spec.variables import EmptyVar, Variables

_RUNS_A_SCRIPT = re.compile(r"python[\d.]*|torchrun|deepspeed|torch\.distributed\.(run|launch)|coverage")
_RUNS_TESTS = ("pytest", "py.test", "unittest")
_LEAVES_OUT = ("--ignore", "--ignore-glob", "--deselect")


def own_files(path: Path, document: dict[str, Any], given: Mapping[str, str], shell: Path) -> dict[Path, list[str]]:
    """Each file or folder, with the names of the suites that run it."""
    declared = {name: str(value) for name, value in _table(document.get("vars")).items()}
    variables = Variables(declared, given, {}, path.parent, shell)
    defaults = _table(document.get("defaults"))
    found: dict[Path, list[str]] = {}
    for name, keys in _table(document.get("suites")).items():
        for template in _templates(defaults, _table(keys)):
            with suppress(EmptyVar, KeyError, RecursionError):
                for match in matches(Path(variables.path(template.strip()))):
                    found.setdefault(Path(match), []).append(name)
    return found


def _templates(defaults: dict[str, Any], own: dict[str, Any]) -> Iterator[str]:
    keys = {**defaults, **own}
    source = own if own.keys() & {"pytest", "script", "command", "gtest"} else defaults
    yield from _words(source.get("pytest"))
    yield from _words(source.get("script"))
    args = _words(keys.get("args"))
    if "pytest" in source:
        files = _test_files(args)
    elif "command" in source:
        files = _run_by(_words(source["command"]) + args)
    else:
        files = []
    for file in files:
        yield os.path.join(str(keys.get("cwd", "")), file)


def _run_by(command: Sequence[str]) -> list[str]:
    """The Python files that a command runs."""
    runs_script = False
    for position, word in enumerate(command):
        name = os.path.basename(word)
        if name in _RUNS_TESTS:
            return _test_files(command[position + 1 :])
        if _RUNS_A_SCRIPT.fullmatch(name):
            runs_script = True
        elif word in ("-m", "-c"):
            runs_script = False
        elif word.endswith(".py"):
            return [word] if runs_script or position == 0 else []
    return []


def _test_files(args: Sequence[str]) -> list[str]:
    files = []
    for before, word in zip(["", *args], args, strict=False):
        if word.endswith(".py") and not word.startswith("-") and before not in _LEAVES_OUT:
            files.append(word)
    return files


def _table(value: object) -> dict[str, Any]:
    return value if isinstance(value, dict) else {}


def _words(value: object) -> list[str]:
    items = value if isinstance(value, list) else [value]
    return [item for item in items if isinstance(item, str)]
