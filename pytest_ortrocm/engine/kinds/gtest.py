"""GoogleTest binaries: one process runs all the tests, and after a crash or hang another runs the rest."""

import re
import time
from dataclasses import replace
from pathlib import Path

from pytest_ortrocm.engine.job import Lease
from pytest_ortrocm.engine.kinds.cases import NOT_RUN, Verdict, case_limit, compare_listings, judge, open_cases
from pytest_ortrocm.engine.kinds.gtest_output import Progress, is_disabled, read_report, reported_verdict
from pytest_ortrocm.engine.output import TAIL_BYTES, output_sections, with_output
from pytest_ortrocm.engine.step import Limit, Step, await_exit, await_launcher
from pytest_ortrocm.launch.launch import FOLLOW_INTERVAL, Launch, Program
from pytest_ortrocm.model.result import Case, Problem
from pytest_ortrocm.words import count

# Inherited settings that would silently drop tests, or hide their progress.
_NEUTRAL = {"GTEST_TOTAL_SHARDS": "1", "GTEST_SHARD_INDEX": "0", "GTEST_BRIEF": "0", "GTEST_FILTER": "*"}


def _report(folder: Path, rank: int) -> Path:
    return folder / f"rank-{rank}.gtest.json"


def _program(lease: Lease, *flags: str) -> Program:
    suite = lease.job.suite
    words = [*suite.target, *suite.words, "--gtest_color=no", "--gtest_print_time=1", *flags]
    return Program(words, False, rank_words=lambda folder, rank: [f"--gtest_output=json:{_report(folder, rank)}"])


def run(lease: Lease) -> None:
    job = lease.job
    job.suite = replace(job.suite, env=tuple({**_NEUTRAL, **dict(job.suite.env)}.items()))
    found = _list_tests(lease)
    pending = open_cases(job, found) if found else {}
    while pending and not lease.spent:
        # In a file, because thousands of names do not fit into one argument. ':' and '-' would be operators.
        flags = job.folder / "gtest.flags"
        flags.write_text(
            f"--gtest_filter={':'.join(re.sub('[:-]', '?', name) for name in pending)}\n", encoding="utf-8"
        )
        before = len(pending)
        with lease.launch(_program(lease, f"--gtest_flagfile={flags}")) as launch:
            crashed = _Run(lease, launch, pending).follow()
        if not crashed or len(pending) == before:
            break
    for name in filter(is_disabled, pending):  # the binary was offered them, and knows whether it was told to run them
        pending[name].outcome, pending[name].message = "skipped", "disabled"


def _list_tests(lease: Lease) -> list[Case]:
    job, selection = lease.job, lease.job.suite.filter
    flags = [] if selection is None else [f"--gtest_filter={selection}"]
    with lease.launch(_program(lease, "--gtest_list_tests", *flags)) as launch:
        problem = await_exit(launch, lease.limit, "listing its tests")
        reports = [read_report(_report(launch.setup.folder, rank.number)) for rank in launch.ranks]
        listings = {rank: dict(report) for rank, report in enumerate(reports) if report is not None}
        if not problem and len(listings) < len(reports):
            problem = with_output(launch, Problem(f"{job.suite.target[0]} listed no tests; is it a GoogleTest binary?"))
    problem = problem or compare_listings(listings)
    if not problem and not listings[0]:
        problem = Problem(f"the filter {selection!r} selects no test" if flags else "no case was found in the binary")
    job.fail(problem)
    tests = {} if problem else listings[0]
    return [Case(name, "notrun", NOT_RUN, file=test.get("file"), line=test.get("line")) for name, test in tests.items()]


class _Run:
    """One launch. Cases leave ``pending`` as they get their outcomes."""

    def __init__(self, lease: Lease, launch: Launch, pending: dict[str, Case]) -> None:
        self.lease = lease
        self.launch = launch
        self.pending = pending
        self.cases = dict(pending)
        self.step = Step(launch, "")
        self.ranks = [Progress(launch.log(rank.number, "stdout"), self.cases) for rank in launch.ranks]
        self.reports: dict[int, dict[str, Verdict]] = {}
        self._order: list[str] = []  # the tests that some rank has finished, as they came
        self._judged = 0

    def follow(self) -> bool:
        """Returns whether the launch broke off, so that another may get further."""
        job = self.lease.job
        if not self.step.wait(self._read, self._limit, FOLLOW_INTERVAL):
            self._blame()
            return True
        self._apply_reports()
        if any(rank.status for rank in self.launch.ranks):
            self.launch.stop()
            outside = [
                verdict.detail
                for report in self.reports.values()
                for name, verdict in report.items()
                if name.endswith(".")
            ]
            if outside or not any(case.outcome == "failed" for case in self.cases.values()):
                message = "failed outside any test, as in SetUpTestSuite or a global environment"
                job.fail(with_output(self.launch, Problem(message, "\n\n".join([message, *dict.fromkeys(outside)]))))
        else:
            job.fail(await_launcher(self.launch))
            if left := sum(not is_disabled(name) for name in self.pending):
                cause = "as when a global environment skips, or main() sets a filter"
                job.fail(with_output(self.launch, Problem(f"the binary left out {count(left, 'test')}, {cause}")))
        return False

    def _limit(self) -> Limit:
        starts = [rank.since for rank in self.ranks if rank.running]
        limit = self.lease.limit()
        return limit.sooner(case_limit(min(starts), self.lease.job.suite.case_timeout)) if starts else limit

    def _read(self) -> None:
        for progress in self.ranks:
            progress.read()
        self._order = list(max(self.ranks, key=lambda rank: len(rank.verdicts)).verdicts)
        while self._judged < len(self._order) and all(
            self._order[self._judged] in rank.verdicts for rank in self.ranks
        ):
            self._judge(self._order[self._judged])
            self._judged += 1
            self.step.forget()
        if name := self._frontier():
            for rank, verdict in self._verdicts(name).items():
                verdict.tell(self.step, rank)
        self.step.doing = "running this case" if name else "no test was running"
        for state in self.launch.ranks:
            # GoogleTest exits with 1 if a test failed. Only its report shows that it came to its end.
            ended = state.status in (0, 1) and state.number not in self.reports
            if ended and (report := read_report(_report(self.launch.setup.folder, state.number))) is not None:
                verdicts = {name: reported_verdict(entry) for name, entry in report}
                self.reports[state.number] = {name: verdict for name, verdict in verdicts.items() if verdict}
                self.step.done.add(state.number)

    def _frontier(self) -> str | None:
        """The first test that some rank has begun and not all have finished."""
        if self._judged < len(self._order):
            return self._order[self._judged]
        return next((rank.running for rank in self.ranks if rank.running), None)

    def _verdicts(self, name: str) -> dict[int, Verdict]:
        return {number: rank.verdicts[name] for number, rank in enumerate(self.ranks) if name in rank.verdicts}

    def _judge(self, name: str) -> None:
        verdicts, case, step = self._verdicts(name), self.cases[name], Step(self.launch, "")
        for rank, verdict in verdicts.items():
            verdict.tell(step, rank)
        judge(case, step, verdicts, finished=True)
        case.duration = max(verdict.duration for verdict in verdicts.values())
        self.pending.pop(name, None)

    def _apply_reports(self) -> None:
        """The reports have the last word: a binary may print its progress in a way of its own, or not at all."""
        for name, case in self.cases.items():
            reported = {rank: report[name] for rank, report in self.reports.items() if name in report}
            failed = case.outcome != "failed" and any(verdict.outcome == "failed" for verdict in reported.values())
            if failed or (name in self.pending and len(reported) == len(self.ranks)):
                for rank, verdict in reported.items():
                    self.ranks[rank].verdicts[name] = verdict
                self._judge(name)
            elif any(rank.verdicts[name].outcome == "failed" for rank in self.ranks if name in rank.verdicts):
                self._judge(name)  # it failed when it was repeated

    def _blame(self) -> None:
        """Charge the crash or hang to the test that was running, or else to the suite."""
        launch = self.launch
        if name := self._frontier():
            case = self.cases[name]
            self.pending.pop(name, None)
            judge(case, self.step, {}, finished=False)
            case.duration = time.monotonic() - min(rank.since for rank in self.ranks if rank.since)
            starts = {(number, "stdout"): rank.offset for number, rank in enumerate(self.ranks)}
            case.sections = output_sections(launch, TAIL_BYTES, starts)
            return
        self.lease.job.fail(with_output(launch, self.step.explain()))
        for group in {rank.entered for rank in self.ranks if rank.entered}:
            for name in [name for name in self.pending if name.startswith(f"{group}.")]:
                self.pending.pop(name).message = f"never ran, because the set-up of {group} did not finish"
