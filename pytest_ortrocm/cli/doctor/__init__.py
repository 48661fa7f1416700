"""``ortrocm doctor``: why was my suite skipped, and will it run here?"""

import argparse
import json
import os
import sys
from dataclasses import asdict

from pytest_ortrocm.cli.common import add_emulate
from pytest_ortrocm.cli.doctor import libraries, machine, trial
from pytest_ortrocm.cli.doctor.check import Check
from pytest_ortrocm.devices.inventory import discover
from pytest_ortrocm.report.secrets import redactor
from pytest_ortrocm.words import printable

VERSION = 1


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--check", action="store_true", help="also run a two-rank all-reduce under each launcher")
    parser.add_argument("--json", action="store_true", help="print one JSON document, for scripts")
    add_emulate(parser)
    parser.epilog = "The exit code is 0 if all is well, and 1 if there is a problem."


def run(args: argparse.Namespace) -> int:
    inventory, redact, checks = discover(os.environ, args.emulate), redactor(os.environ), list[Check]()
    gpus = machine.gpu_table(inventory, os.environ)
    if not args.json:
        print(redact(machine.show_gpus(gpus)), end="")
    sources = [machine.checks(inventory, os.environ), libraries.checks(inventory, os.environ)]
    for source in sources + ([trial.checks(inventory, os.environ)] if args.check else []):
        for check in source:
            checks.append(check := Check(check.name, check.status, printable(redact(check.detail)), check.fix))
            if not args.json:
                print(check, flush=True)
    problems = sum(check.status == "problem" for check in checks)
    if args.json:
        document = {"version": VERSION, "ok": not problems, "backend": inventory.backend, "gpus": gpus}
        json.dump({**document, "checks": [asdict(check) for check in checks]}, sys.stdout, indent=1)
        print()
    else:
        print(f"\n{problems} problem{'s' * (problems > 1)} found." if problems else "\nAll is well.")
    return int(bool(problems))
