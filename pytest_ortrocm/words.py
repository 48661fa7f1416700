"""Counts, lists and other people's text in messages."""

import re
from collections.abc import Iterable

_ESCAPE_SEQUENCE = re.compile(r"\x1b\[[0-9;?]*[A-Za-z]")
_UNPRINTABLE = re.compile("[\x00-\x08\x0b-\x1f\x7f-\x9f\ud800-\udfff\ufffe\uffff]")


def printable(text: str) -> str:
    """Text that a terminal, XML and UTF-8 all take as text."""
    text = _ESCAPE_SEQUENCE.sub("", text).replace("\r\n", "\n").replace("\r", "\n")
    return _UNPRINTABLE.sub(lambda found: ascii(found[0])[1:-1], text)


def count(number: int, noun: str = "GPU") -> str:
    return f"{number} {noun}{'s' * (number != 1)}"


def some(items: Iterable[object], most: int = 10) -> str:
    words = [str(item) for item in items]
    return ", ".join(words[:most]) + f" and {len(words) - most} more" * (len(words) > most)
