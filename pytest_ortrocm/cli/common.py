"""Options that several subcommands share."""

import argparse

from pytest_ortrocm.spec.suite import MAX_COUNT


def assignment(text: str) -> tuple[str, str]:
    name, equals, value = text.partition("=")
    if not (equals and name):
        raise argparse.ArgumentTypeError("expected NAME=VALUE")
    return name, value


def add_emulate(parser: argparse.ArgumentParser) -> None:
    def gpus(text: str) -> int:
        if not 0 <= int(text) <= MAX_COUNT:
            raise ValueError
        return int(text)

    explanation = "pretend that the machine has N GPUs, and compute on the CPU"
    parser.add_argument("--emulate", "--rocm-emulate", type=gpus, metavar="N", help=explanation)
