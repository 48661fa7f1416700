"""Messages between a process that wants a warm child and that child's minder."""

from __future__ import annotations

from pytest_ortrocm.protocol.message import Message


class ChildWanted(Message):
    """What a new interpreter would have inherited. The open files of ``descriptors`` are sent with this."""

    command: list[str]
    environment: dict[str, str]
    folder: str
    umask: int
    blocked_signals: list[int]
    descriptors: list[int]
    traits: dict[str, str]  # see ``child_requests.fixed_traits``


class ChildAnswer(Message):
    pid: int = 0
    refusal: str = ""  # why the child must start cold instead


class ChildEnded(Message):
    status: int  # as ``os.waitpid`` gives it
