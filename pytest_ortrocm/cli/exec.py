"""``ortrocm exec``."""

import argparse
import os
import sys
import tempfile
from pathlib import Path

from pytest_ortrocm.arguments import assignment
from pytest_ortrocm.cli.common import add_emulate
from pytest_ortrocm.devices.inventory import discover
from pytest_ortrocm.engine.alone import run_alone
from pytest_ortrocm.engine.kinds.program import PYTHONS
from pytest_ortrocm.engine.settings import Settings, read_grace
from pytest_ortrocm.errors import InputError
from pytest_ortrocm.report.secrets import redactor
from pytest_ortrocm.schedule.supply import Skip, Supply
from pytest_ortrocm.spec import fields
from pytest_ortrocm.spec.manifest import check_path
from pytest_ortrocm.spec.suite import LAUNCHERS, SUITE_KEYS, Suite, make_suite

TIMED_OUT = 124  # as timeout(1) has it


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--gpus", default=1, type=_gpus, metavar="N|all", help="how many to lease (default: 1)")
    parser.add_argument("--launcher", choices=LAUNCHERS, help="needed for more than one GPU or rank")
    parser.add_argument("--ranks", type=int, metavar="N", help="default: one for each GPU; 1 under direct")
    parser.add_argument("--cwd", default=".", metavar="DIR", help="the folder to run in")
    parser.add_argument("--env", action="append", default=[], type=assignment, metavar="KEY=VALUE", help="repeatable")
    parser.add_argument("--lock", action="append", default=[], metavar="NAME", help="also hold this named lock")
    parser.add_argument("--timeout", type=float, metavar="SECONDS", help="default: none")
    add_emulate(parser)
    parser.add_argument("command", nargs=argparse.REMAINDER, help="after --; python means this interpreter")


def _gpus(text: str) -> int | str:
    return int(text) if text.isdigit() else text


def _suite(args: argparse.Namespace) -> Suite:
    words = args.command[1:] if args.command[:1] == ["--"] else args.command
    if not words:
        raise InputError("give a command, as in: ortrocm exec --gpus 1 -- python train.py")
    given = {name: getattr(args, name) for name in ("gpus", "launcher", "ranks", "timeout")}
    given |= {"env": dict(args.env), "locks": args.lock, "cwd": os.path.abspath(args.cwd)}
    keys = fields.read_table({name: value for name, value in given.items() if value is not None}, SUITE_KEYS)
    check_path("cwd", Path(keys["cwd"]))
    if words[0] in PYTHONS and words[1:] and words[1].endswith(".py"):
        check_path("script", Path(keys["cwd"], words[1]))
        return make_suite(f"exec {os.path.basename(words[1])}", "script", tuple(words[1:]), keys)
    return make_suite(f"exec {os.path.basename(words[0])}", "command", tuple(words), keys)


def run(args: argparse.Namespace) -> int:
    suite, inventory = _suite(args), discover(os.environ, args.emulate)
    redact = redactor({**os.environ, **dict(suite.env)})
    read_grace(os.environ)

    def say(text: str) -> None:
        print(f"ortrocm exec: {redact(text)}", file=sys.stderr, flush=True)

    with tempfile.TemporaryDirectory(prefix="ortrocm-exec-") as folder:
        settings = Settings(dict(os.environ), Supply(inventory, inventory.visible), Path(folder), passthrough=True)
        try:
            job = run_alone(suite, settings, say)
        except Skip as skip:
            raise InputError("; ".join([skip.reason, *inventory.losses])) from None
    if not job.result.problems:
        return 0
    message = job.result.problems[0].message
    say(message)
    if message.startswith("timed out"):
        return TIMED_OUT
    return 128 - job.status if job.status and job.status < 0 else job.status or 1
