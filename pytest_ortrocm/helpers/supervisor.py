"""What the launcher starts for each rank: a supervisor, which forks the rank and reports how it ended.

A cold stub is that supervisor itself. A warm one hands its environment and descriptors to the keeper, whose fork
stands in for it. Like ``channel``, this must be quick to import.
"""

from __future__ import annotations

import os
import sys

from pytest_ortrocm.helpers import processes, program
from pytest_ortrocm.protocol import channel

TYPE_CHECKING = False
if TYPE_CHECKING:
    from typing import NoReturn

    from pytest_ortrocm.helpers.preload import Warmth
    from pytest_ortrocm.protocol.channel import Message

_OTHER_NODES_LAG = 120.0  # mpirun starts from the first node, and may be quicker than this node's keeper


def main(control: str) -> NoReturn:
    plan = _read_plan(control)
    numbers = [os.environ[name] for name in plan["rank_variables"] if name in os.environ]
    if not numbers and plan["ranks"] > 1:
        sys.exit(f"the launcher set none of {', '.join(plan['rank_variables'])}, so this rank has no number")
    rank = int(numbers[0]) if numbers else 0
    door = f"{plan['tmp']}-{rank // (plan['ranks'] // plan['nodes'])}/keeper"
    keeper = channel.connect(door, _OTHER_NODES_LAG * (plan["nodes"] > 1))
    if plan["warm"]:
        # MPICH's ranks talk to their launcher through an inherited socket.
        fds = [0, 1, 2, *([int(os.environ["PMI_FD"])] if "PMI_FD" in os.environ else [])]
        channel.send(keeper, {"control": control, "rank": rank, "env": dict(os.environ)}, fds)
        os._exit((channel.read_some(keeper) or b"\1")[0])
    channel.send(keeper, {})
    env, holds = channel.receive(keeper)
    for fd in holds:
        os.set_inheritable(fd, True)  # so that the lease outlasts the ranks even if the keeper is killed
    _supervise(plan, rank, env, keeper, None, None)


def stand_in(hello: Message, fds: list[int], env: Message, stub: int, keeper: int, warmth: Warmth) -> NoReturn:
    """Become, in a fork of the warm keeper, what the stub that said ``hello`` would have been."""
    processes.replace_environment(hello["env"])
    for standard, fd in enumerate(fds[:3]):
        os.dup2(fd, standard)
        os.close(fd)
    for fd in fds[3:]:
        os.set_inheritable(fd, True)
        os.environ["PMI_FD"] = str(fd)
    _supervise(_read_plan(hello["control"]), hello["rank"], env, keeper, stub, warmth)


def _read_plan(control: str) -> Message:
    return channel.Reader(f"{control}/plan").read()[0]


def _supervise(plan: Message, rank: int, env: Message, keeper: int, stub: int | None, warm: Warmth | None) -> NoReturn:
    family = processes.Family()
    channel.report(plan["control"], f"rank-{rank}", "started")
    if not (pid := family.fork()):
        for fd in (keeper, stub):
            if fd is not None:
                os.close(fd)
        program.run(plan, rank, env, warm)
    status, released = None, False
    adopted = False
    # After a failure, stay until the keeper ends the launch: the launcher would kill the other ranks at once,
    # before they could report their own errors or stacks.
    while status is None or (status and not released and not family.told_to_end):
        if family.wait([keeper], None if adopted else 0.1):
            commands = channel.read_some(keeper)
            released |= not commands or processes.STOP in commands
            if not commands:  # the keeper was killed, so its duty falls to us
                family.end(plan["grace"])
            elif processes.DUMP in commands and status is None and processes.catches(pid, processes.DUMP_SIGNAL):
                processes.send_signal(pid, processes.DUMP_SIGNAL)
        if status is None and (status := family.statuses.get(pid)) is not None:
            channel.report(plan["control"], f"rank-{rank}", "exited", status=status)
        elif not adopted:
            processes.adopt_orphans()  # not sooner, because it costs an import; until now the keeper would adopt them
            adopted = True
    code = status if status >= 0 else 128 - status
    if stub is not None:
        channel.tell(stub, bytes([code]))
    os._exit(code)
