"""Runs the benchmarks that are named, or all of them, and prints a line for each figure."""

import argparse
import compileall
import os
import platform
import tempfile
from pathlib import Path

from benchmarks import overhead, packing, rivals, warmth
from benchmarks.timing import ROOT

BENCHMARKS = {
    "suites": warmth.nine_suites,
    "mpirun": warmth.one_more_under_mpirun,
    "deepspeed": warmth.one_more_under_deepspeed,
    "packing": packing.sleeping_suites,
    "launch": overhead.one_more_launch,
    "startup": overhead.start_up,
    "collection": overhead.collection,
    "marker": rivals.marker_against_mpiexec,
    "plugins": rivals.marker_against_plugins,
    "gtest": rivals.googletest,
}

parser = argparse.ArgumentParser(prog="python -m benchmarks", description=__doc__)
parser.add_argument("names", nargs="*", metavar="NAME", help=", ".join(BENCHMARKS))
names = parser.parse_args().names or list(BENCHMARKS)
if unknown := set(names) - set(BENCHMARKS):
    parser.error(f"no benchmark is named {unknown.pop()}; choose from {', '.join(BENCHMARKS)}")
compileall.compile_dir(ROOT / "pytest_ortrocm", quiet=1)
print(f"{len(os.sched_getaffinity(0))} cores, {platform.machine()}, Python {platform.python_version()}")
for name in names:
    with tempfile.TemporaryDirectory(prefix="bench-") as folder:
        for figure in BENCHMARKS[name](Path(folder)):
            print(f"{'met   ' if figure.met else 'MISSED'} {name}: {figure.text} (target: {figure.target})", flush=True)
