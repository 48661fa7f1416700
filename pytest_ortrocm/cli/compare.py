"""``ortrocm compare``: a gate's check, by itself."""

import argparse
from pathlib import Path

from pytest_ortrocm.gates import formats
from pytest_ortrocm.gates.comparison import compare
from pytest_ortrocm.spec.gate import DIRECTIONS, read_gate


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.epilog = "Exits 0 for a pass, 1 for a regression and 2 for bad input."
    parser.add_argument("actual", metavar="ACTUAL", help="the run's CSV or JSON file")
    parser.add_argument("baseline", metavar="BASELINE", help="the CSV or JSON file to hold it against")
    parser.add_argument(
        "--direction", choices=DIRECTIONS, help="default: ONNX Runtime's rule for the baseline's format"
    )
    parser.add_argument("--abs-tol", type=float, metavar="X", help="allow this much")
    parser.add_argument("--rel-tol", type=float, metavar="X", help="allow this share of the baseline, such as 0.02")
    parser.add_argument("--last", type=int, metavar="N", help="compare only the last N points of a curve")
    parser.add_argument(
        "--column",
        "--key",
        action="append",
        dest="columns",
        metavar="NAME",
        help="check only this column or JSON key; repeatable",
    )


def run(args: argparse.Namespace) -> int:
    keys = ("actual", "baseline", "direction", "abs_tol", "rel_tol", "last", "columns")
    gate = read_gate("compare", {key: value for key in keys if (value := getattr(args, key)) is not None})
    verdict = compare(gate, formats.read(Path(args.actual)), formats.read(Path(args.baseline)))
    print(f"{verdict.outcome.upper()}: {verdict.detail}")
    return int(verdict.outcome != "passed")
