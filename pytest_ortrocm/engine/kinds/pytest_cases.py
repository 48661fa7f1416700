"""Suites of pytest cases, and batches of marked tests. The ranks' side is ``rank.plugin``."""

from __future__ import annotations

import time
from collections.abc import Callable, Iterator
from dataclasses import fields, replace
from typing import TYPE_CHECKING

from pytest_ortrocm.engine.job import Job, Lease, Turn
from pytest_ortrocm.engine.kinds.cases import NOT_RUN, Verdict, case_limit, compare_listings, judge, open_cases
from pytest_ortrocm.engine.output import TAIL_BYTES, label_by_rank, output_sections, with_output
from pytest_ortrocm.engine.step import Limit, Step, await_exit, wind_down_patience
from pytest_ortrocm.launch import logs
from pytest_ortrocm.launch.launch import Launch, Program
from pytest_ortrocm.model.result import Case, Problem
from pytest_ortrocm.words import count

if TYPE_CHECKING:
    from pytest_ortrocm.protocol.channel import Message

START_LIMIT = 120.0  # the least that a batch gets to start and collect, which no test's time-out covers
CAPTURE_BYTES = 2**15  # of each rank's stream, for a marked test
_VERDICT_FIELDS = [field.name for field in fields(Verdict)]


def program_of(job: Job) -> Program:
    args = job.batch.args if job.batch else [*job.suite.target, *job.suite.words]
    flags = ["-P"] if job.batch and not job.batch.imports_from_cwd else []
    return Program([*flags, "-m", "pytest", "-p", "pytest_ortrocm.rank.plugin", *args], python=True)


def run(lease: Lease) -> None:
    job = lease.job
    settings = {
        **lease.settings.rank_pytest,
        "paths": job.suite.target,
        "base": None if job.batch else job.suite.target[0],
        "own_args": job.suite.words,
        "warning_options": job.batch.warning_options if job.batch else [],
    }
    turns: Iterator[tuple[Turn, Case]] | None = None
    relaunch = True
    while relaunch and not lease.spent:
        with lease.launch(program_of(job), {"pytest": settings}) as launch:
            if (listing := _collect(lease, launch)) is None:
                return
            if listing["shadowed"]:
                job.cold = True
                job.note_cold(listing["shadowed"])
                continue
            turns = turns or (_batch_turns(job) if job.batch else _suite_turns(job, listing))
            relaunch = _run_turns(lease, launch, listing, turns)


def _collect(lease: Lease, launch: Launch) -> Message | None:
    """What the ranks collected, if they all did and they agree."""
    job, step, listings = lease.job, Step(launch, "starting pytest or collecting"), {}
    seconds = max(job.suite.case_timeout or 0, START_LIMIT)

    def read() -> None:
        for rank in launch.ranks:
            if rank.inbox and rank.number not in listings:
                listings[rank.number] = listing = rank.inbox.popleft()
                step.done.add(rank.number)
                for entry in listing["uncollected"]:
                    replace(_verdict(entry), time=listing["time"]).tell(step, rank.number)

    def limit() -> Limit:
        if not (job.batch and launch.began):
            return lease.limit()
        return Limit(launch.began + seconds, f"the ranks did not start and collect within {seconds:g} s")

    if not step.wait(read, limit):
        job.fail(with_output(launch, step.explain()))
        return None
    if shadowed := next((listing for listing in listings.values() if listing["shadowed"]), None):
        return shadowed
    disagreement = compare_listings({rank: listing["cases"] for rank, listing in listings.items()})
    error = step.explain() if step.findings else None
    error = error and with_output(launch, Problem(f"collection failed: {error.message}", error.detail))
    if disagreement or not job.batch:
        job.fail(error or (disagreement and with_output(launch, disagreement)))
    return None if disagreement else {**listings[0], "error": error}


def _verdict(event: Message) -> Verdict:
    return Verdict(**{name: event[name] for name in _VERDICT_FIELDS if name in event})


def _suite_turns(job: Job, listing: Message) -> Iterator[tuple[Turn, Case]]:
    found = [
        Case(name, "notrun", NOT_RUN, file=file, line=None if line is None else line + 1)
        for name, (file, line, _) in listing["cases"].items()
    ]
    skipped = [entry for entry in listing["uncollected"] if entry["outcome"] == "skipped"]
    found += [Case(entry["name"], "skipped", entry["message"]) for entry in skipped]
    if not found and not listing["error"]:
        job.fail(Problem(f"no case was found in {job.suite.target[0]}"))
    cases = open_cases(job, found) if found else {}
    following = [*list(cases)[1:], None]
    return iter([(Turn(name, after), case) for (name, case), after in zip(cases.items(), following, strict=False)])


def _batch_turns(job: Job) -> Iterator[tuple[Turn, Case]]:
    while job.batch and (turn := job.batch.turns.get()) and not job.cancelled.is_set():
        yield turn, Case(turn.name, "notrun")


def _run_turns(lease: Lease, launch: Launch, listing: Message, turns: Iterator[tuple[Turn, Case]]) -> bool:
    """Run cases for as long as the ranks are sound, and say whether the rest need a fresh launch."""
    job = lease.job
    for earlier, (turn, case) in enumerate(turns):
        sound, stop = True, False
        if turn.name in listing["cases"]:
            sound, stop = _run_case(lease, launch, turn, case, listing["cases"][turn.name][2])
        else:
            _report_absent(launch, listing, case)
        last = turn.following is None or stop
        problem = _wind_down(lease, launch) if sound and last else None
        if not sound:
            launch.stop()
        if job.batch:
            shared = _charge(case, problem or (launch.faults[0] if launch.held_on else None), earlier)
            job.batch.deliver(job, case, shared)
        else:
            job.fail(problem)
        if last or not sound:
            return not last
    if not job.cancelled.is_set():
        job.fail(_wind_down(lease, launch))
    return False


def _report_absent(launch: Launch, listing: Message, case: Case) -> None:
    message = "the ranks did not collect it; does its id or its existence depend on the process?"
    problem = listing["error"] or with_output(launch, Problem(message))
    case.outcome, case.message, case.detail = "failed", problem.message, problem.detail
    for entry in listing["uncollected"]:
        if entry["outcome"] == "skipped" and case.name.startswith(f"{entry['name']}::"):
            case.outcome, case.message, case.detail = "skipped", entry["message"], ""


def _charge(case: Case, problem: Problem | None, earlier: int) -> Problem | None:
    """A batch has no item, so its last test answers for how the launch ended. Returns what others may have caused."""
    if not problem:
        return None
    if case.outcome != "failed":
        case.outcome, case.message, case.when = "failed", problem.message, "call"
    doubt = f"The launch ran {count(earlier, 'earlier test')}, and any may be the cause; isolate=True tells them apart."
    case.detail = "\n\n".join(filter(None, [case.detail, doubt * bool(earlier), problem.detail or problem.message]))
    return Problem(problem.message, doubt) if earlier else None


def _wind_down(lease: Lease, launch: Launch) -> Problem | None:
    launch.order(case=None)
    patience = wind_down_patience(launch)
    deadline = min(time.monotonic() + patience, lease.limit().deadline)
    limit = Limit(deadline, f"hung at exit, for {deadline - time.monotonic():.0f} s after the last case had finished")
    return await_exit(launch, lambda: limit, "exiting, after the last case had finished")


def _run_case(lease: Lease, launch: Launch, turn: Turn, case: Case, marked: float | None) -> tuple[bool, bool]:
    """Returns whether the ranks are still in step, and whether their pytest wants to stop (its own ``-x``)."""
    job, step, start = lease.job, Step(launch, "running this case"), time.monotonic()
    starts = {
        (rank.number, name): logs.size(launch.log(rank.number, name)) for rank in launch.ranks for name in logs.STREAMS
    }
    phases: dict[int, list[Verdict]] = {rank.number: [] for rank in launch.ranks}
    ends: dict[int, Message] = {}
    seconds = turn.timeout if job.batch else job.suite.case_timeout if marked is None else marked
    own_limit = case_limit(start, seconds, "timeout" if job.batch else "case_timeout")
    launch.order(case=turn.name, following=turn.following)
    finished = step.wait(_case_reader(step, phases, ends), lambda: own_limit.sooner(lease.limit()))
    verdicts = {rank: _overall(seen) for rank, seen in phases.items() if seen or rank in ends}
    for rank in ends:
        verdicts[rank].tell(step, rank)
    if finished and any(verdict.outcome == "xfailed" for verdict in verdicts.values()):
        # A strict xfail is met if any rank fails.
        lucky = [rank for rank, verdict in verdicts.items() if verdict.message.startswith("[XPASS(strict)]")]
        verdicts.update(dict.fromkeys(lucky, Verdict("xpassed")))
    judge(case, step, verdicts, finished=finished)
    if not finished and case.when == "teardown":
        case.when = "call"
    case.duration = time.monotonic() - start
    if job.batch or case.outcome == "failed":
        case.sections = output_sections(launch, CAPTURE_BYTES if job.batch else TAIL_BYTES, starts)
        for title in dict.fromkeys(title for end in ends.values() for title, _ in end["sections"]):
            texts = {rank: dict(end["sections"]).get(title, "") for rank, end in ends.items()}
            case.sections.append((title, label_by_rank(texts, len(launch.ranks))))
    in_order = [end for _, end in sorted(ends.items())]
    case.properties = list(dict.fromkeys(pair for end in in_order for pair in end["properties"]))
    case.warnings = list(dict.fromkeys(warning for end in in_order for warning in end["warnings"]))
    # Ranks that took different paths may have left messages in flight, which a later case would receive.
    in_step = len({(verdict.outcome, verdict.where) for verdict in verdicts.values()}) == 1
    return finished and in_step, not job.batch and any(end["stop"] for end in in_order)


def _case_reader(step: Step, phases: dict[int, list[Verdict]], ends: dict[int, Message]) -> Callable[[], None]:
    def read() -> None:
        for rank in step.launch.ranks:
            while rank.inbox:
                event = rank.inbox.popleft()
                if event["event"] == "done":
                    ends[rank.number] = event
                    step.done.add(rank.number)
                    if not event["blind"]:
                        continue
                    event = {"outcome": "failed", "message": event["blind"], "time": event["time"]}
                phases[rank.number].append(verdict := _verdict(event))
                verdict.tell(step, rank.number)

    return read


def _overall(phases: list[Verdict]) -> Verdict:
    """One rank's verdict on a case: its first failure, or else the first phase that did not simply pass."""
    failed = [phase for phase in phases if phase.outcome == "failed"]
    unusual = [phase for phase in phases if phase.outcome != "passed"]
    if not unusual and not any(phase.when == "call" for phase in phases):
        return Verdict("failed", "pytest set it up, but reported no call of it")
    return next(iter(failed or unusual), Verdict("passed"))
