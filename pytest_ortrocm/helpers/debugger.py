"""Letting pdb prompt on pytest's terminal, in whichever rank stops.

Every pdb, also pytest's and torch.distributed's, prompts inside ``Pdb.interaction``. We wrap that method: the rank
asks pytest for the terminal, uses it as its standard streams, and gives it back.
"""

from __future__ import annotations

import itertools
import os
import sys
import time
from collections.abc import Iterator
from contextlib import contextmanager
from types import ModuleType, TracebackType
from typing import Any

from pytest_ortrocm.helpers.this_rank import Rank
from pytest_ortrocm.helpers.when_imported import when_imported
from pytest_ortrocm.protocol import channel, events

_GRANT_POLL = 0.02
_requests = itertools.count()


def install(rank: Rank) -> None:
    when_imported("pdb", lambda pdb: _wrap_interaction(pdb, rank))


def post_mortem_if_first(rank: Rank, occasion: str, failure: str, traceback: TracebackType) -> None:
    """Open the debugger on a failure, unless another rank has failed on the same occasion."""
    import pdb

    try:
        os.close(os.open(f"{rank.plan.control}/post-mortem-{occasion}", os.O_CREAT | os.O_EXCL))
    except FileExistsError:
        return
    debugger: Any = pdb.Pdb()
    debugger.ortrocm_preface = failure
    debugger.reset()
    debugger.interaction(None, traceback)


def _wrap_interaction(pdb: ModuleType, rank: Rank) -> None:
    interaction = pdb.Pdb.interaction

    def on_the_terminal(debugger: Any, *args: object) -> None:
        if getattr(debugger, "ortrocm_prompting", False) or debugger.prompt.startswith("(("):  # pdb's `debug` command
            interaction(debugger, *args)
            return
        with _terminal(rank, debugger):
            debugger.prompt = f"(Pdb rank {rank.number}) "
            debugger.stdin = sys.stdin
            debugger.stdout = sys.stdout
            debugger.use_rawinput = True
            debugger.nosigint = True
            preface = vars(debugger).pop("ortrocm_preface", "")
            if preface:
                print(preface.rstrip())
            interaction(debugger, *args)

    pdb.Pdb.interaction = on_the_terminal


@contextmanager
def _terminal(rank: Rank, debugger: Any) -> Iterator[None]:
    # Through the channel itself, so that a fork that the test made can prompt too.
    control = rank.plan.control
    source = f"rank-{rank.number}"
    grant = f"{control}/debugger-{rank.number}-{os.getpid()}-{next(_requests)}"
    channel.report(control, source, events.DebuggerWanted(grant=grant))
    while not os.path.exists(grant):
        time.sleep(_GRANT_POLL)
    try:
        with _standard_streams_on(rank.plan.options.terminal):
            yield
    finally:
        channel.report(control, source, events.DebuggerClosed(quit=bool(getattr(debugger, "quitting", False))))


@contextmanager
def _standard_streams_on(device: str) -> Iterator[None]:
    """The terminal is not this process's controlling one, so job control does not stop us from reading it."""
    streams = (sys.stdin, sys.stdout, sys.stderr)
    saved = [os.dup(standard) for standard in range(3)]
    terminal = os.open(device, os.O_RDWR | os.O_NOCTTY)
    for standard in range(3):
        os.dup2(terminal, standard)
    os.close(terminal)
    sys.stdin = open(0, encoding="utf-8", errors="replace", closefd=False)  # noqa: SIM115
    sys.stdout = sys.stderr = open(1, "w", 1, encoding="utf-8", errors="replace", closefd=False)  # noqa: SIM115
    try:
        yield
    finally:
        sys.stdout.flush()
        sys.stdin, sys.stdout, sys.stderr = streams
        for standard, fd in enumerate(saved):
            os.dup2(fd, standard)
            os.close(fd)
