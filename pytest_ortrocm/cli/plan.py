"""``ortrocm plan``."""

import argparse
import os
import sys
from typing import NoReturn


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.usage = "ortrocm plan [PYTEST_OPTION ...] [PATH ...]"
    parser.epilog = "It takes pytest's options, such as -k, -m, --rocm-gpus, --rocm-emulate and --rocm-var."
    parser.allow_abbrev = False


def run(args: argparse.Namespace) -> NoReturn:
    os.execv(sys.executable, [sys.executable, "-m", "pytest", "--rocm-plan", *args.pytest_args])
