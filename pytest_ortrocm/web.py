"""Describing HTTP trouble without the URL, which the libraries' own messages quote along with its tokens."""

import socket
import ssl
from collections.abc import Mapping
from http import HTTPStatus

MAX_RETRY_AFTER = 60


def is_transient(status: int) -> bool:
    return status in (408, 429) or status >= 500


def status_text(status: int) -> str:
    return f"HTTP {status} {next((known.phrase for known in HTTPStatus if known == status), '')}".strip()


def retry_after(headers: Mapping[str, str]) -> float:
    """The seconds that the server asked us to wait, within reason."""
    text = headers.get("Retry-After", "").strip()
    return min(float(text), MAX_RETRY_AFTER) if text.isdecimal() else 0


def cause(error: BaseException) -> str:
    """The first cause of a failed request."""
    chain = [error]
    while (inner := chain[-1].__cause__ or chain[-1].__context__) and inner not in chain:
        chain.append(inner)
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
