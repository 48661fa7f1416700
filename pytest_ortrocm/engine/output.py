"""The part of the ranks' output that goes with a result."""

from collections.abc import Mapping

from pytest_ortrocm.diagnose.ranks import by_value, name_ranks
from pytest_ortrocm.launch import logs
from pytest_ortrocm.launch.launch import Launch
from pytest_ortrocm.model.result import Problem
from pytest_ortrocm.report.text import logs_line, show_sections

TAIL_BYTES = 4000


def output_sections(launch: Launch, limit: int, starts: Mapping[tuple[int, str], int]) -> list[tuple[str, str]]:
    """The end of each rank's streams from ``starts`` on, as pytest's report sections. Equal outputs show once."""
    sections, world = [], len(launch.ranks)
    for stream in logs.STREAMS:
        tails = {n: logs.tail(launch.log(n, stream), limit, starts.get((n, stream), 0)) for n in range(world)}
        if text := label_by_rank(tails, world):
            sections.append((f"Captured {stream} call", text))
    return sections


def label_by_rank(texts: dict[int, str], world: int) -> str:
    if world == 1:
        return "".join(texts.values())
    groups = sorted(by_value({rank: text for rank, text in texts.items() if text}).items(), key=lambda group: group[1])
    return "".join(f"[{name_ranks(ranks, world)}]\n{text.removesuffix(chr(10))}\n" for text, ranks in groups)


def with_output(launch: Launch, problem: Problem) -> Problem:
    """A problem of the whole launch, with the end of the ranks' output and the place of their logs."""
    sections = [] if launch.setup.passthrough else output_sections(launch, TAIL_BYTES, {})
    parts = [problem.detail or problem.message, *show_sections(sections), logs_line(launch.record.logs)]
    return Problem(problem.message, "\n\n".join(parts))
