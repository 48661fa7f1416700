"""Options that several subcommands share."""

import argparse

from pytest_ortrocm.arguments import count_from
from pytest_ortrocm.devices.inventory import VENDORS


def add_emulate(parser: argparse.ArgumentParser) -> None:
    explanation = "pretend that the machine has N GPUs, and compute on the CPU"
    parser.add_argument("--emulate", "--rocm-emulate", type=count_from(0), metavar="N", help=explanation)


def add_vendor(parser: argparse.ArgumentParser) -> None:
    explanation = "whose GPUs to use on a machine with both"
    parser.add_argument("--vendor", "--rocm-vendor", choices=VENDORS, default="auto", help=explanation)
