"""Retrying HTTP requests, and describing their failures without the URL, which may hold a token."""

import math
import socket
import ssl
import time
from collections.abc import Callable, Mapping, Sequence
from http import HTTPStatus

from pytest_ortrocm.errors import InputError

MAX_RETRY_AFTER = 60


class Transient(InputError):
    """The server gave no answer, or one that says to try later. ``wait`` is the seconds that it asked for."""

    def __init__(self, cause: str, wait: float = 0) -> None:
        super().__init__(cause)
        self.wait = wait


def retry(
    action: Callable[[], None],
    pauses: Sequence[float],
    say: Callable[[str], None],
    *,
    sleep: Callable[[float], None] = time.sleep,
    deadline: float = math.inf,
) -> None:
    """Call ``action``, and again after each of ``pauses`` while it raises ``Transient``.

    The last error is raised when the pauses are used up, or the next would pass ``deadline`` (``time.monotonic``).
    """
    import tenacity  # here, because a run whose data is cached needs this module but no retries

    def failure(state: tenacity.RetryCallState) -> Transient:
        error = state.outcome.exception() if state.outcome else None
        assert isinstance(error, Transient)
        return error

    def pause(state: tenacity.RetryCallState) -> float:
        planned = pauses[min(state.attempt_number, len(pauses)) - 1]
        return max(planned, failure(state).wait)

    def give_up(state: tenacity.RetryCallState) -> bool:
        return state.attempt_number > len(pauses) or time.monotonic() + pause(state) >= deadline

    tenacity.Retrying(
        retry=tenacity.retry_if_exception_type(Transient),
        wait=pause,
        stop=give_up,
        before_sleep=lambda state: say(f"{failure(state)}; trying again in {pause(state):g} s"),
        sleep=sleep,
        reraise=True,
    )(action)


def is_transient(status: int) -> bool:
    return status in (408, 429) or status >= 500


def status_text(status: int) -> str:
    try:
        return f"HTTP {status} {HTTPStatus(status).phrase}"
    except ValueError:
        return f"HTTP {status}"


def retry_after(headers: Mapping[str, str]) -> float:
    """The seconds that the server asked us to wait, within reason."""
    text = headers.get("Retry-After", "").strip()
    return min(float(text), MAX_RETRY_AFTER) if text.isdecimal() else 0


def cause(error: BaseException) -> str:
    """The first cause of a failed request."""
    chain: list[BaseException] = []
    inner: BaseException | None = error
    while inner is not None and inner not in chain:
        chain.append(inner)
        inner = inner.__cause__ or inner.__context__
    for each in reversed(chain):
        if isinstance(each, TimeoutError):
            return "timed out"
        if isinstance(each, ssl.SSLError):
            return f"TLS failed: {getattr(each, 'verify_message', None) or getattr(each, 'reason', 'no reason')}"
        if isinstance(each, socket.gaierror):
            return "the host name was not found"
        if isinstance(each, OSError) and each.errno and each.strerror:
            return each.strerror
        if type(each).__name__ in ("IncompleteRead", "InvalidChunkLength", "RemoteDisconnected"):
            return "the connection closed early"
    return type(error).__name__
