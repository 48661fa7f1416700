"""Options that several subcommands share."""

import argparse

from pytest_ortrocm.arguments import count_from


def add_emulate(parser: argparse.ArgumentParser) -> None:
    explanation = "pretend that the machine has N GPUs, and compute on the CPU"
    parser.add_argument("--emulate", "--rocm-emulate", type=count_from(0), metavar="N", help=explanation)
