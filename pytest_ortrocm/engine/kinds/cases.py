"""What the kinds that have cases share: choosing the cases, and judging one from the ranks' verdicts."""

from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass, replace

from pytest_ortrocm.diagnose.ranks import Finding, agreed_outcome, by_value, name_ranks, show_disagreement
from pytest_ortrocm.engine.job import Job
from pytest_ortrocm.engine.step import NO_LIMIT, Limit, Step
from pytest_ortrocm.model.result import Case, Outcome, Problem
from pytest_ortrocm.words import some

NOT_RUN = "never ran, because the suite ended first"


@dataclass(frozen=True)
class Verdict:
    """What one rank made of a case, or of one phase of it."""

    outcome: Outcome
    message: str = ""
    detail: str = ""
    where: str = ""
    when: str = "call"
    duration: float = 0.0
    time: float = 0.0
    error: str = ""

    def tell(self, step: Step, rank: int) -> None:
        if self.outcome == "failed":
            step.fail(Finding(rank, self.time, self.message, self.detail, self.where))
        elif self.outcome in ("skipped", "xfailed"):
            step.differ(rank, self.summary)

    @property
    def summary(self) -> str:
        return f"{self.outcome} ({self.message})" if self.message else self.outcome


def case_limit(start: float, seconds: float | None, key: str = "case_timeout") -> Limit:
    return Limit(start + seconds, f"timed out after {seconds:g} s ({key})") if seconds else NO_LIMIT


def compare_listings(listings: Mapping[int, Collection[str]]) -> Problem | None:
    """How the ranks' cases differ, if they do."""
    groups = by_value({rank: frozenset(names) for rank, names in listings.items()})
    if len(groups) == 1:
        return None
    common, lines = frozenset.intersection(*groups), []
    for names, ranks in groups.items():
        extra = sorted(names - common)
        shown = some(extra)
        lines.append(f"{name_ranks(ranks, len(listings))} found {len(names)}" + f", among them {shown}" * bool(extra))
    return Problem(message := f"the ranks collected different cases: {'; '.join(lines)}", message)


def open_cases(job: Job, found: Sequence[Case]) -> dict[str, Case]:
    """Enter the selected cases into the result, and return those that are to run. ``found`` are all ``notrun``."""
    job.listing = [case.name for case in found]
    chosen = job.select(job.listing)
    for case in found:
        if case.name in chosen:
            reason = chosen[case.name]
            job.result.cases.append(replace(case, outcome="skipped", message=reason) if reason else case)
    return {case.name: case for case in job.result.cases if case.outcome == "notrun"}


def judge(case: Case, step: Step, verdicts: Mapping[int, Verdict], *, finished: bool) -> None:
    """Give ``case`` its outcome. ``finished`` says that every rank came to its end, and so has a verdict."""
    outcome = agreed_outcome([verdict.outcome for verdict in verdicts.values()]) if finished else "failed"
    decisive = [verdict for verdict in verdicts.values() if verdict.outcome == outcome]
    if decisive:
        first = min(decisive, key=lambda verdict: (verdict.when == "teardown", verdict.time))
        case.message, case.when, case.error = first.message, first.when, first.error
    case.outcome = outcome or "failed"
    if outcome is None:
        states = {rank: verdict.summary for rank, verdict in verdicts.items()}
        case.message = case.detail = f"the ranks disagree: {show_disagreement(states, len(verdicts))}"
    elif outcome == "failed":
        problem = step.explain()
        case.message, case.detail = problem.message, problem.detail
    if case.outcome == "failed":
        case.logs = step.launch.record.logs
