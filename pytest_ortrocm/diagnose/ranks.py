"""Merging what the ranks said into one outcome and one explanation."""

import re
import signal
from collections import defaultdict
from collections.abc import Collection, Hashable, Iterable, Mapping, Sequence
from dataclasses import dataclass
from typing import TypeVar

from pytest_ortrocm.model.result import Outcome

T = TypeVar("T", bound=Hashable)

# What gloo, NCCL, MPI and torch's store say when a peer has gone away.
_LOST_PEER = re.compile(
    r"Connection (closed|reset) by peer|Broken pipe|ncclRemoteError|remote process exited|Connection was likely closed"
    r"|failed to recv|Socket closed|MPI_ERR_PROC_(FAILED|ABORTED)|NCCL communicator was aborted|Application timeout",
    re.I,
)
_OUT_OF_MEMORY = re.compile(
    r"OutOfMemory|(HIP|CUDA)( error:| failure \d+:)? out of memory|\bMemoryError|std::bad_alloc|ErrorMemoryAllocation"
    r"|Failed to allocate memory|can't allocate memory|_STATUS_ALLOC_FAILED|smaller than requested bytes"
)
_ADDRESS = re.compile(r"0x[0-9a-f]{6,}")


@dataclass(frozen=True)
class Finding:
    """One thing that went wrong in one rank."""

    rank: int
    time: float
    message: str
    detail: str = ""
    where: str = ""  # the file and line that raised
    died: bool = False  # the message says how the process ended


def name_ranks(ranks: Collection[int], world: int) -> str:
    if len(ranks) == 1:
        return f"rank {next(iter(ranks))}"
    return f"all {world} ranks" if len(ranks) == world else f"ranks {', '.join(map(str, sorted(ranks)))}"


def by_value(values: Mapping[int, T]) -> dict[T, list[int]]:
    """The ranks that have each value, the smallest group first: the odd rank out is the one to look at."""
    groups: dict[T, list[int]] = defaultdict(list)
    for rank, value in sorted(values.items()):
        groups[value].append(rank)
    return dict(sorted(groups.items(), key=lambda group: len(group[1])))


def describe_status(status: int) -> str:
    if status >= 0:
        return f"exited with code {status}"
    try:
        return f"killed by {signal.Signals(-status).name}"
    except ValueError:
        return f"killed by signal {-status}"


def first_line(text: str) -> str:
    return text.strip().partition("\n")[0][:300]


def ran_out_of_memory(texts: Iterable[str]) -> bool:
    return any(map(_OUT_OF_MEMORY.search, texts))


def explain_findings(findings: Sequence[Finding], world: int) -> tuple[str, list[str]]:
    """A headline and a paragraph for each distinct error: the first cause first, and one traceback for each place."""
    groups: dict[tuple[str, str, bool], list[Finding]] = defaultdict(list)
    for finding in sorted(findings, key=lambda finding: (bool(_LOST_PEER.search(finding.message)), finding.time)):
        kind = finding.message.partition(":")[0].partition(" ")[0] if finding.where else finding.message
        groups[finding.where or finding.detail, kind, finding.died].append(finding)
    headline, paragraphs = "", []
    cause = next(iter(groups.values()))
    for group in groups.values():
        first, ranks = group[0], {finding.rank for finding in group}
        title = name_ranks(ranks, world)
        messages = by_value({finding.rank: _ADDRESS.sub("0x...", finding.message) for finding in group})
        if group is cause:
            alike = next(alike for alike in messages.values() if first.rank in alike)
            who = "" if world == 1 and not first.died else f"{name_ranks(alike, world)}: "
            headline = f"{who}{first_line(first.message)}"
        elif _LOST_PEER.search(first.message) and not _LOST_PEER.search(cause[0].message):
            paragraphs.append(
                f"{title}, a follow-on error after rank {cause[0].rank} failed: {first_line(first.message)}"
            )
            continue
        elif ranks - {finding.rank for finding in cause}:
            title += f", {max(first.time - cause[0].time, 0):.1f} s after rank {cause[0].rank} (possibly a follow-on)"
        if first.died or not first.detail:
            paragraphs.append(f"{title}: {first.message}\n{first.detail}".rstrip())
        else:
            shown = f" (as rank {first.rank} shows it)" if len(ranks) > 1 else ""
            paragraphs.append(f"{title}{shown}:\n{first.detail.rstrip()}")
        others = [(text, alike) for text, alike in messages.items() if first.rank not in alike]
        paragraphs += [f"{name_ranks(alike, world)}, in the same place: {text}" for text, alike in others]
    return headline, paragraphs


def agreed_outcome(outcomes: Collection[Outcome]) -> Outcome | None:
    """The outcome of a case that every rank finished; None if the ranks contradict each other."""
    kinds = set(outcomes)
    if "failed" in kinds:
        return "failed"
    if kinds == {"xfailed", "xpassed"}:
        return "xfailed"  # a test fails if one rank does
    return kinds.pop() if len(kinds) == 1 else None


def show_disagreement(states: Mapping[int, str], world: int) -> str:
    return "; ".join(f"{name_ranks(ranks, world)} {state}" for state, ranks in by_value(states).items())
