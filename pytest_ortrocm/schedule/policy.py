"""Packing launches onto GPUs: the widest and longest first, with narrow ones in the gaps.

The first request that cannot start reserves what it needs. Those behind it may use a reserved GPU only if they are
expected to be done before the reservation can be met, so a wide launch is never starved.
"""

import math
from collections import Counter, defaultdict
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field

from pytest_ortrocm.devices.gpu import Gpu


@dataclass(eq=False)
class Request:
    label: str
    gpus: int
    eligible: Sequence[Gpu] = ()
    keys: tuple[str, ...] = ()  # needed besides: named locks, or every GPU for a suite that wants to be alone
    seconds: float = 60.0  # how long it is expected to take
    alone: bool = False  # no other launch of this run may be active
    since: float = math.inf  # when it first had to reserve

    @property
    def priority(self) -> tuple[bool, int, float]:
        return self.since == math.inf, -(len(self.keys) if self.alone else self.gpus), -self.seconds


@dataclass(frozen=True)
class Start:
    request: Request
    gpus: tuple[Gpu, ...]

    @property
    def keys(self) -> list[str]:
        return list(dict.fromkeys([*(gpu.key for gpu in self.gpus), *self.request.keys]))


@dataclass
class Decision:
    starts: list[Start] = field(default_factory=list)
    reservation: Start | None = None


@dataclass(frozen=True)
class Limits:
    launches: float = math.inf
    cpu_launches: float = math.inf  # those without GPUs, which nothing else would bound


def decide(
    queue: Iterable[Request],
    running: Mapping[Start, float],
    foreign: Mapping[str, float],
    limits: Limits,
) -> Decision:
    """What to start now, and what to reserve.

    ``queue`` is in order of priority. ``running`` gives the seconds that each of our launches is expected to need
    still. ``foreign`` gives, for each key that another run holds or waits for, the time since which it has waited;
    minus infinity if it holds it.
    """
    decision = Decision()
    active = dict(running)
    own = {key: max(left, 1e-3) for start, left in running.items() for key in start.keys}
    cpu_launches = sum(not start.gpus for start in active)
    reserved: set[str] = set()
    due = math.inf  # when the reservation can be met
    for request in queue:
        if len(active) >= limits.launches or any(start.request.alone for start in active):
            break
        if not request.gpus and cpu_launches >= limits.cpu_launches:
            continue
        busy = {**own, **{key: math.inf for key, since in foreign.items() if since < request.since}}
        if request.seconds > due:
            if decision.reservation and decision.reservation.request.alone:
                continue
            busy.update(dict.fromkeys(reserved, math.inf))
        free = [gpu for gpu in request.eligible if gpu.key not in busy]
        if len(free) >= request.gpus and busy.keys().isdisjoint(request.keys) and not (request.alone and active):
            start = Start(request, choose(free, request.gpus))
            decision.starts.append(start)
            active[start] = request.seconds
            own.update(dict.fromkeys(start.keys, max(request.seconds, 1e-3)))
            cpu_launches += not request.gpus
        elif decision.reservation is None:
            decision.reservation, due = _reserve(request, busy, list(active.values()) if request.alone else [])
            reserved = set(decision.reservation.keys)
    return decision


def _reserve(request: Request, busy: Mapping[str, float], others: Sequence[float]) -> tuple[Start, float]:
    def free_in(gpu: Gpu) -> float:
        return busy.get(gpu.key, 0.0)

    soonest = sorted(request.eligible, key=free_in)
    due = max([0.0, *map(free_in, soonest[: request.gpus]), *(busy.get(key, 0.0) for key in request.keys), *others])
    if due < math.inf:
        # Of the GPUs that will be free by then, take the last to come free, and leave the idle ones to others.
        soonest = [gpu for gpu in reversed(soonest) if free_in(gpu) <= due]
    return Start(request, tuple(soonest[: request.gpus])), due


def choose(free: Sequence[Gpu], wanted: int) -> tuple[Gpu, ...]:
    """Take GPUs from the fullest XGMI group that has enough, or else from as few groups as can be."""
    groups: dict[str, list[Gpu]] = defaultdict(list)
    for gpu in free:
        groups[gpu.group].append(gpu)
    sizes = Counter({name: len(members) for name, members in groups.items()})
    chosen: set[Gpu] = set()
    while len(chosen) < wanted:
        missing = wanted - len(chosen)
        fitting = [name for name, size in sizes.items() if size >= missing]
        # GPUs outside any group come last for a launch that has peers to talk to.
        name = min(fitting, key=lambda n: (missing > 1 and not n, sizes[n])) if fitting else sizes.most_common(1)[0][0]
        chosen.update(groups[name][:missing])
        del sizes[name]
    return tuple(gpu for gpu in free if gpu in chosen)
