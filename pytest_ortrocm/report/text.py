"""A result as text: made safe to show, and laid out for a failure."""

from collections import Counter
from collections.abc import Callable, Iterable

from pytest_ortrocm.diagnose.ranks import first_line
from pytest_ortrocm.model.result import Case, Result
from pytest_ortrocm.words import printable

MAX_DETAILED_CASES = 20
_MAX_LISTED_CASES = 200


def make_safe(result: Result, redact: Callable[[str], str]) -> None:
    """Remove secrets and control characters from everything in the result that a rank had a say in."""

    def safe(text: str) -> str:
        return text and printable(redact(text))

    for problem in result.problems:
        problem.message, problem.detail = safe(problem.message), safe(problem.detail)
    for case in result.cases:
        case.name, case.message, case.detail = safe(case.name), safe(case.message), safe(case.detail)
        case.repeat, case.logs, case.file = safe(case.repeat), safe(case.logs), case.file and printable(case.file)
        case.sections = [(safe(title), safe(text)) for title, text in case.sections]
        case.properties = [(safe(name), safe(v) if isinstance(v, str) else v) for name, v in case.properties]
        case.warnings = [(kind, safe(text), printable(file), line) for kind, text, file, line in case.warnings]
    result.notes = [safe(note) for note in result.notes]


def tally(outcomes: Iterable[str]) -> str:
    """For example ``3 passed, 1 failed``."""
    return ", ".join(f"{n} {outcome.replace('notrun', 'not run')}" for outcome, n in Counter(outcomes).most_common())


def headline(result: Result) -> str:
    failed = [case for case in result.cases if case.outcome == "failed"]
    if failed:
        more = f" (and {len(failed) - 1} more)" * (len(failed) > 1)
        return f"{failed[0].name}: {first_line(failed[0].message)}{more}"
    if result.problems:
        return first_line(result.problems[0].message)
    return f"{sum(case.outcome == 'notrun' for case in result.cases)} of {len(result.cases)} cases never ran"


def show_sections(sections: Iterable[tuple[str, str]]) -> list[str]:
    """A paragraph for each of pytest's sections, whose titles read like ``Captured stdout call``."""
    return [f"End of {title.split()[1]}:\n{text.rstrip()}" for title, text in sections if " " in title]


def logs_line(folder: str) -> str:
    return f"Full logs: {folder}"


def case_failure(case: Case, *, output: bool = True) -> str:
    parts = [case.detail or case.message, *show_sections(case.sections if output else [])]
    hints = [logs_line(case.logs)] * bool(case.logs) + [f"Repeat it: {case.repeat}"] * bool(case.repeat)
    return "\n\n".join(filter(None, [*parts, "\n".join(hints)]))


def suite_failure(result: Result, repeat: str) -> str:
    failed = [case for case in result.cases if case.outcome == "failed"]
    parts = [f"Cases: {tally(case.outcome for case in result.cases)}"] if result.cases else []
    for case in failed[:MAX_DETAILED_CASES]:
        parts.append(f"--- {case.name}: {first_line(case.message)}\n\n{case_failure(case)}")
    if rest := failed[MAX_DETAILED_CASES:]:
        parts.append(_listing("Also failed", [f"{case.name}: {first_line(case.message)}" for case in rest]))
    for problem in result.problems:
        title = "" if problem.detail.startswith(problem.message) else f"--- {problem.message}"
        parts.append("\n\n".join(filter(None, [title, problem.detail])))
    if never := [case.name for case in result.cases if case.outcome == "notrun"]:
        parts.append(_listing("Never ran", never))
    text = "\n\n".join(parts)
    return text if failed and not result.problems else f"{text}\nRepeat it: {repeat}"


def _listing(title: str, lines: list[str]) -> str:
    more = len(lines) - _MAX_LISTED_CASES
    return "\n  ".join([f"{title}:", *lines[:_MAX_LISTED_CASES], *[f"and {more} more"] * (more > 0)])
