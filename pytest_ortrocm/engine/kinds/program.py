"""Scripts and commands: they pass if every rank exits with 0."""

import sys

from pytest_ortrocm.engine.job import Lease
from pytest_ortrocm.engine.step import Limit, await_exit
from pytest_ortrocm.launch.launch import Launch, Program
from pytest_ortrocm.launch.launchers import LAUNCHERS
from pytest_ortrocm.spec.suite import Suite

PYTHONS = ("python", "python3", sys.executable)


def program_of(suite: Suite) -> Program:
    words = [*suite.target, *suite.words]
    if suite.kind == "script":
        return Program(words, python=True, local_rank=LAUNCHERS[suite.launcher].passes_local_rank)
    if words[0] not in PYTHONS:
        return Program(words, python=False)
    if words[1:2] == ["-u"]:  # ranks are unbuffered anyway
        del words[1]
    # Where the words are plain, the rank is the interpreter itself, and so gets stacks, coverage and preload.
    plain = len(words) > 1 and (words[1].endswith(".py") or (words[1] in ("-m", "-c") and len(words) > 2))
    return Program(words[1:], python=True) if plain else Program([sys.executable, *words[1:]], python=False)


def run(lease: Lease) -> None:
    with lease.launch(program_of(lease.job.suite)) as launch:

        def limit() -> Limit:
            plain = lease.limit()
            at_exit = all(rank.finished for rank in launch.ranks)
            return (
                Limit(plain.deadline, f"{plain.message}: the program had ended, and hung at exit") if at_exit else plain
            )

        lease.job.fail(await_exit(launch, limit))
        lease.job.status = _first_bad_status(launch)


def _first_bad_status(launch: Launch) -> int | None:
    ends = [((rank.failure or rank.exit)["time"], rank.exit["status"]) for rank in launch.ranks if rank.exit]
    return next((status for _, status in sorted(ends) if status), None)
