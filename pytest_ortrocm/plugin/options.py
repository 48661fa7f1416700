"""The command-line options and ini keys."""

import argparse
import os
import re
from collections.abc import Callable
from pathlib import Path
from typing import Any, NamedTuple

import pytest

from pytest_ortrocm.arguments import assignment, count_from


def _gpus(text: str) -> int | str:
    return "auto" if text.strip() == "auto" else count_from(0)(text)


def _shard(text: str) -> tuple[int, int]:
    found = re.fullmatch(r" *([0-9]{1,6}) */ *([0-9]{1,6}) *", text)
    if not found or not 1 <= int(found[1]) <= int(found[2]):
        raise argparse.ArgumentTypeError(f"expected I/N, with I from 1 to N, not {text!r}")
    return int(found[1]), int(found[2])


def _sku(text: str) -> str:
    if not re.fullmatch(r"\w[\w.+-]*", text.strip()):
        raise argparse.ArgumentTypeError(f"expected a GPU model such as MI100_32G, not {text!r}")
    return text.strip()


class _Option(NamedTuple):
    metavar: str | None  # None for a switch
    parse: Callable[[str], Any]
    help: str
    ini: bool = True
    repeat: bool = False


_OPTIONS = {
    "gpus": _Option("N|auto", _gpus, "Use at most N of the visible GPUs. Default: auto, all of them"),
    "emulate": _Option("N", count_from(0), "Pretend that the machine has N GPUs, and compute on the CPU"),
    "strict": _Option(None, bool, "Fail what would be skipped for want of GPUs, a launcher, a module or a var"),
    "exclude": _Option("FILE", Path, "An exclusion file. Default: excluded-tests.txt, if it exists", repeat=True),
    "var": _Option("NAME=VALUE", assignment, "Set a manifest's var", ini=False, repeat=True),
    "jobs": _Option("N", count_from(1), "At most N launches at once"),
    "cold": _Option(None, bool, "Ignore preload"),
    "report": _Option("DIR", Path, "Write report.json, report.html and the logs there"),
    "heartbeat": _Option("SECONDS", count_from(1), "How often a plain log says what is still running. Default: 60"),
    "plan": _Option(None, bool, "Show what would be launched or skipped, and run nothing", ini=False),
    "shard": _Option("I/N", _shard, "Run the I-th of N parts of the selected items", ini=False),
    "durations": _Option("FILE", Path, "The durations that balance shards. Given without a shard, the run updates it"),
    "write_durations": _Option("FILE", Path, "Add this run's durations to FILE", ini=False),
    "slurm": _Option(None, bool, "Run each launch as a Slurm job"),
    "slurm_args": _Option("ARGS", str, "More options for srun, such as --partition=gpu"),
    "sku": _Option("NAME", _sku, "The GPU model whose baselines and vars apply. Default: detected"),
    "update_baselines": _Option(None, bool, "Write the gates' baselines from this run", ini=False),
}


def flag(name: str) -> str:
    return f"--rocm-{name.replace('_', '-')}"


def add(parser: pytest.Parser) -> None:
    group = parser.getgroup("ortrocm", "multi-GPU tests (pytest-ortrocm)")
    for name, option in _OPTIONS.items():
        if option.metavar is None:
            group.addoption(flag(name), action="store_true", default=None, help=option.help)
        else:
            action = "append" if option.repeat else "store"
            group.addoption(flag(name), action=action, metavar=option.metavar, type=option.parse, help=option.help)
        if option.ini and option.metavar is None:
            parser.addini(f"rocm_{name}", option.help, type="bool", default=False)
        elif option.ini and option.repeat:
            parser.addini(f"rocm_{name}", option.help, type="linelist")
        elif option.ini:
            parser.addini(f"rocm_{name}", option.help)
    parser.addini("rocm_preload", "The modules that marked tests preload, unless their marker says", type="args")


def given(config: pytest.Config, name: str) -> Any:
    """The option's value on the command line, or None."""
    return config.getoption(f"rocm_{name}")


def _ini(config: pytest.Config, name: str) -> Any:
    try:
        return config.getini(f"rocm_{name}") if _OPTIONS[name].ini else None
    except (ValueError, TypeError) as error:
        raise pytest.UsageError(f"{config.inipath or '-o'}: rocm_{name}: {error}") from None


def any_given(config: pytest.Config) -> bool:
    return any(given(config, name) is not None or _ini(config, name) not in (None, "", [], False) for name in _OPTIONS)


def get(config: pytest.Config, name: str) -> Any:
    """The option's value, from the command line or else the ini file. Paths come back absolute."""
    option, value, base = _OPTIONS[name], given(config, name), config.invocation_params.dir
    if value is None:
        value, base = _ini(config, name), config.inipath.parent if config.inipath else config.rootpath
        if value in (None, "", []):
            return [] if option.repeat else None
        if option.metavar and not option.repeat:
            try:
                value = option.parse(str(value))
            except argparse.ArgumentTypeError as error:
                raise pytest.UsageError(f"{config.inipath or '-o'}: rocm_{name}: {error}") from None
    if option.parse is not Path:
        return value
    paths = [base / os.path.expanduser(path) for path in (value if option.repeat else [value])]
    return paths if option.repeat else paths[0]
