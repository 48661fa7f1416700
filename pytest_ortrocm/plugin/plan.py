"""``--rocm-plan``, which ``ortrocm plan`` uses: what a run would do."""

import shlex
import sys
from collections.abc import Iterator

from pytest_ortrocm.engine.kinds.program import program_of
from pytest_ortrocm.engine.suites import SuiteRun
from pytest_ortrocm.errors import InputError
from pytest_ortrocm.launch.launchers import LAUNCHERS
from pytest_ortrocm.launch.launchers.base import Layout
from pytest_ortrocm.launch.site import activated
from pytest_ortrocm.model.result import Result
from pytest_ortrocm.plugin import planning
from pytest_ortrocm.plugin.context import Context, Entry
from pytest_ortrocm.schedule.supply import Placement, Skip
from pytest_ortrocm.spec.suite import Suite
from pytest_ortrocm.words import count, printable

_EXAMPLE_PORT = 29500  # each launch reserves one of its own


def show_plan(context: Context) -> None:
    writer = context.config.get_terminal_writer()
    for entry in context.entries:
        verdict, *details = _describe(context, entry)
        writer.write(f"{context.typed_id(entry.item.nodeid)}: ", bold=True)
        writer.line("\n    ".join(printable(context.redact(line)) for line in (verdict, *details)))
    if not context.entries:
        writer.line("No suite or marked test is selected.")


def _describe(context: Context, entry: Entry) -> Iterator[str]:
    held_back = planning.held_back_by_marks(entry.item)
    plan = Skip(held_back, None) if held_back else planning.admit(context, entry)
    if isinstance(plan, Skip):
        yield f"{'fails' if plan.want and context.strict else 'skipped'}: {plan.reason}"
    elif isinstance(plan, Result):
        yield f"fails: {plan.problems[0].message}"
    elif isinstance(plan, SuiteRun):
        yield from _launch(context, plan.suite, plan.placement, plan.suite.target)
        yield from (f"fetches data.{archive.name}, unless it is in the cache" for archive, _ in plan.data)
    else:
        yield from _launch(context, entry.suite, plan, (entry.item.nodeid,))


def _launch(context: Context, suite: Suite, placement: Placement, target: tuple[str, ...]) -> Iterator[str]:
    ranks, pool = suite.ranks_on(placement.gpus), ",".join(str(gpu.index) for gpu in placement.eligible)
    warm = "; warm" if suite.preload and not (context.option("cold") or context.slurm) else ""
    gpus = count(placement.gpus) + f" out of {pool}" * bool(pool)
    yield f"{gpus}; {count(ranks, 'rank')} under {suite.launcher}{warm}"
    if suite.kind == "pytest":
        words = [sys.executable, "-m", "pytest", *target, *suite.words]
    else:
        program = program_of(suite)
        words = [*[sys.executable] * program.python, *program.words]
        words += [f"--gtest_filter={suite.filter}"] * (suite.kind == "gtest" and suite.filter is not None)
    try:
        env = {**activated(context.choices.environ), **dict(suite.env)}
        words = LAUNCHERS[suite.launcher].command(Layout(ranks // suite.nodes, _EXAMPLE_PORT), words, env)
    except InputError as error:
        yield str(error)
    yield shlex.join([*(f"{name}={value}" for name, value in suite.env), *words])
    yield f"in {suite.cwd}" + f", on each of {suite.nodes} nodes" * (suite.nodes > 1)
