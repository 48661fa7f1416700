"""A rank's supervisor: it forks the rank, and reports the rank's own exit status, which launchers lose.

The launcher starts ``main`` for each rank. In a cold launch that process is the supervisor. In a warm one it is only
a stub: it hands its environment and streams to the keeper, whose fork becomes the supervisor, and exits as the rank
does. Every rank waits for this file to be imported, so it imports little.
"""

from __future__ import annotations

import os
import sys

from pytest_ortrocm.helpers import processes
from pytest_ortrocm.protocol import channel, events
from pytest_ortrocm.protocol.orders import STOP, Hello, LaunchPlan, RankSetup

TYPE_CHECKING = False
if TYPE_CHECKING:
    from typing import NoReturn

    from pytest_ortrocm.helpers.preload import Preloaded

_OTHER_NODES_LAG = 120.0  # mpirun starts from the first node, and may be quicker than this node's keeper
_ADOPTION_DELAY = 0.1  # adopting orphans costs an import, and until then the keeper adopts them


def main(control: str) -> NoReturn:
    plan = channel.read_first(f"{control}/plan", LaunchPlan)
    number = _rank_number(plan)
    node = number // (plan.ranks // plan.nodes)
    keeper = channel.connect(f"{plan.tmp}-{node}/keeper", _OTHER_NODES_LAG if plan.nodes > 1 else 0)
    if plan.warm:
        _be_stub(keeper, number)
    channel.send(keeper, Hello(rank=number, env={}))
    setup, holds = channel.receive(keeper, RankSetup)
    if setup.takes_input:
        processes.take_standard_streams([holds.pop(0)])
    for fd in holds:
        os.set_inheritable(fd, True)  # so that the lease outlasts the ranks even if our processes are killed
    _supervise(plan, number, setup, keeper, None, None)


def _rank_number(plan: LaunchPlan) -> int:
    for name in plan.rank_number_variables:
        if name in os.environ:
            return int(os.environ[name])
    if plan.ranks > 1:
        sys.exit(f"the launcher set none of {', '.join(plan.rank_number_variables)}, so this rank has no number")
    return 0


def _be_stub(keeper: int, number: int) -> NoReturn:
    fds = [0, 1, 2]
    if "PMI_FD" in os.environ:  # MPICH's ranks talk to their launcher through an inherited socket
        fds.append(int(os.environ["PMI_FD"]))
    channel.send(keeper, Hello(rank=number, env=dict(os.environ)), fds)
    code = channel.read_some(keeper)
    os._exit(code[0] if code else 1)


def supervise_warm(
    control: str, hello: Hello, fds: list[int], setup: RankSetup, stub: int, keeper: int, preloaded: Preloaded
) -> NoReturn:
    """Take the stub's environment and descriptors, and supervise its rank. This runs in a fork of the keeper."""
    processes.replace_environment(hello.env)
    processes.take_standard_streams(fds[:3])
    for fd in fds[3:]:
        os.set_inheritable(fd, True)
        os.environ["PMI_FD"] = str(fd)
    _supervise(channel.read_first(f"{control}/plan", LaunchPlan), hello.rank, setup, keeper, stub, preloaded)


def _supervise(
    plan: LaunchPlan, number: int, setup: RankSetup, keeper: int, stub: int | None, preloaded: Preloaded | None
) -> NoReturn:
    from pytest_ortrocm.helpers import inspection, program

    tree = processes.ProcessTree()
    channel.report(plan.control, f"rank-{number}", events.RankStarted())
    children = preloaded.serve_children(inspection.install_in_descendant) if preloaded else None
    pid = tree.fork()
    if pid == 0:
        os.close(keeper)
        if stub is not None:
            os.close(stub)
        program.run(plan, number, setup, preloaded)

    status = None
    released = False
    adopting = False
    # After a failure, stay until the keeper ends the launch. The launcher would kill the other ranks at once,
    # before they could report their own errors or stacks.
    while status is None or (status and not released and not tree.told_to_end):
        ready = tree.wait([keeper, children.fileno()] if children else [keeper], None if adopting else _ADOPTION_DELAY)
        if children and children.fileno() in ready:
            children.admit(tree.fork)
        if keeper in ready:
            commands = channel.read_some(keeper)
            released = released or not commands or STOP in commands
            if not commands:  # the keeper was killed, and the fork server may be gone too
                tree.end(plan.options.grace)
        if status is None and pid in tree.statuses:
            status = tree.statuses[pid]
            channel.report(plan.control, f"rank-{number}", events.RankExited(status=status, time=channel.now()))
        elif not adopting:
            processes.adopt_orphans()
            adopting = True

    code = status if status >= 0 else 128 - status
    if stub is not None:
        channel.tell(stub, bytes([code]))
    os._exit(code)
