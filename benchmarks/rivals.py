"""Against other pytest plugins, which `make bench` installs where they do not load by themselves."""

import subprocess
import sys
from collections.abc import Iterator
from pathlib import Path

from benchmarks.timing import PYTEST, Figure, speed_up, timed, write_suites

TESTS = 40
_MPI_TEST = """
import pytest
import torch

{decorator}
@pytest.mark.parametrize("n", range({tests}))
def test_sum(n{fixture}):
    from mpi4py import MPI
    assert MPI.COMM_WORLD.allreduce(torch.tensor(n).item()) == 2 * n
"""
_MPI_ENV = {
    "OMPI_ALLOW_RUN_AS_ROOT": "1",
    "OMPI_ALLOW_RUN_AS_ROOT_CONFIRM": "1",
    "PRTE_MCA_rmaps_default_mapping_policy": ":oversubscribe",
}


def _with(rival: str) -> dict[str, str]:
    return {"PYTHONPATH": str(Path(sys.prefix, "rivals", rival))}


def marked_tests(folder: Path) -> Iterator[Figure]:
    def run(command: list[str], decorator: str = "", fixture: str = "", passed: int = TESTS, **env: str) -> float:
        (folder / "test_it.py").write_text(_MPI_TEST.format(decorator=decorator, tests=TESTS, fixture=fixture))
        return timed(command, folder, f"{passed} passed", **_MPI_ENV, **env)

    ours = min(run([*PYTEST, "--rocm-emulate=2"], '@pytest.mark.rocm(gpus=2, launcher="mpirun")') for _ in range(3))
    by_hand = min(run(["mpiexec", "-n", "2", *PYTEST]) for _ in range(3))
    text = f"{ours:.2f} s against {by_hand:.2f} s in one mpiexec by hand: {ours / by_hand:.2f} times its time"
    yield Figure(text, "at most 1.5", ours <= 1.5 * by_hand)
    # This one reports each rank as a test.
    theirs = run(PYTEST, "@pytest.mark.mpi(ranks=2)", ", mpi_ranks", 2 * TESTS, **_with("pytest-isolate-mpi"))
    yield speed_up(ours, theirs, "with pytest-isolate-mpi", 15)
    yield speed_up(ours, run(PYTEST, "@pytest.mark.parallel(2)", **_with("mpi-pytest")), "with mpi-pytest", 15)


def googletest(folder: Path) -> Iterator[Figure]:
    tests = "".join(f"TEST(Group{n // 100}, Test{n}) {{}}\n" for n in range(2000))
    (folder / "tests.cc").write_text(f"#include <gtest/gtest.h>\n{tests}")
    subprocess.run(["c++", "tests.cc", "-o", "test_all", "-lgtest", "-lgtest_main", "-pthread"], cwd=folder, check=True)
    theirs = timed([*PYTEST, "test_all"], folder, "2000 passed", **_with("pytest-cpp"))
    write_suites(folder / "suites.toml", ['gtest = "test_all"'])
    yield speed_up(min(timed(PYTEST, folder, "2000 passed") for _ in range(3)), theirs, "with pytest-cpp", 10)
