"""Against other pytest plugins, which `make bench` installs where they do not load by themselves."""

import subprocess
import sys
from collections.abc import Iterator
from pathlib import Path

from benchmarks.timing import PYTEST, Figure, speed_up, timed, write_suites

TESTS = 40
_MPI_TEST = """
import pytest
{top}

{decorator}
@pytest.mark.parametrize("n", range({tests}))
def test_sum(n{fixture}):
    import torch
    from mpi4py import MPI
    assert MPI.COMM_WORLD.allreduce(torch.tensor(n).item()) == 2 * n
"""
_MPI_ENV = {
    "OMPI_ALLOW_RUN_AS_ROOT": "1",
    "OMPI_ALLOW_RUN_AS_ROOT_CONFIRM": "1",
    "PRTE_MCA_rmaps_default_mapping_policy": ":oversubscribe",
}


def _with(rival: str) -> dict[str, str]:
    return {"PYTHONPATH": str(Path(sys.prefix, "plugins", rival))}


def _forty_tests(
    folder: Path,
    command: list[str],
    decorator: str = "",
    top: str = "import torch",
    fixture: str = "",
    passed: int = TESTS,
    rival: str = "",
) -> float:
    (folder / "test_it.py").write_text(_MPI_TEST.format(top=top, decorator=decorator, tests=TESTS, fixture=fixture))
    return timed(command, folder, f"{passed} passed", **_MPI_ENV, **(_with(rival) if rival else {}))


def _ours(folder: Path, top: str = "import torch", preload: str = "") -> float:
    marker = '@pytest.mark.rocm(gpus=2, launcher="mpirun")'
    command = [*PYTEST, "--rocm-emulate=2", "-o", f"rocm_preload={preload}"]
    return min(_forty_tests(folder, command, marker, top) for _ in range(3))


def marker_against_mpiexec(folder: Path) -> Iterator[Figure]:
    """An import at the top of the file is also made by the controlling pytest, when it collects."""
    for where, top in (("inside the tests", ""), ("at the top of the file", "import torch")):
        by_hand = min(_forty_tests(folder, ["mpiexec", "-n", "2", *PYTEST], top=top) for _ in range(3))
        for warmth, preload in (("cold", ""), ("warm", "torch")):
            ours = _ours(folder, top, preload)
            times = f"{ours:.2f} s against {by_hand:.2f} s by hand: {ours / by_hand:.2f} times"
            yield Figure(f"torch imported {where}, {warmth}: {times}", "at most 1.5", ours <= 1.5 * by_hand)


def marker_against_plugins(folder: Path) -> Iterator[Figure]:
    ours = _ours(folder)
    for rival, decorator, fixture, passed in (
        ("pytest-isolate-mpi", "@pytest.mark.mpi(ranks=2)", ", mpi_ranks", 2 * TESTS),  # it counts each rank
        ("mpi-pytest", "@pytest.mark.parallel(2)", "", TESTS),
    ):
        theirs = _forty_tests(folder, PYTEST, decorator, fixture=fixture, passed=passed, rival=rival)
        yield speed_up(ours, theirs, f"with {rival}", 15)


def googletest(folder: Path) -> Iterator[Figure]:
    tests = "".join(f"TEST(Group{n // 100}, Test{n}) {{}}\n" for n in range(2000))
    (folder / "tests.cc").write_text(f"#include <gtest/gtest.h>\n{tests}")
    subprocess.run(["c++", "tests.cc", "-o", "test_all", "-lgtest", "-lgtest_main", "-pthread"], cwd=folder, check=True)
    theirs = timed([*PYTEST, "test_all"], folder, "2000 passed", **_with("pytest-cpp"))
    write_suites(folder / "suites.toml", ['gtest = "test_all"'])
    yield speed_up(min(timed(PYTEST, folder, "2000 passed") for _ in range(3)), theirs, "with pytest-cpp", 10)
