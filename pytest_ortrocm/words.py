"""Counts, lists and other people's text in messages."""

import re
from collections.abc import Iterable

_ESCAPE_SEQUENCE = re.compile(r"\x1b\[[0-9;?]*[A-Za-z]")
_ADDRESS = re.compile(r"0x[0-9a-f]{6,}")
_UNPRINTABLE = re.compile("[\x00-\x08\x0b-\x1f\x7f-\x9f\ud800-\udfff\ufffe\uffff]")


def without_addresses(text: str) -> str:
    """So that equal objects read the same in different processes."""
    return _ADDRESS.sub("0x...", text)


def without_colours(text: str) -> str:
    return _ESCAPE_SEQUENCE.sub("", text)


def printable(text: str) -> str:
    """Text that a terminal, XML and UTF-8 all take as text."""
    text = without_colours(text).replace("\r\n", "\n").replace("\r", "\n")
    return _UNPRINTABLE.sub(lambda found: ascii(found[0])[1:-1], text)


def first_line(text: str) -> str:
    return text.strip().partition("\n")[0][:300]


def count(number: int, noun: str = "GPU", plural: str = "") -> str:
    if number == 1:
        return f"1 {noun}"
    return f"{number} {plural or noun + 's'}"


def some(items: Iterable[object], most: int = 10) -> str:
    words = [str(item) for item in items]
    shown = ", ".join(words[:most])
    if len(words) > most:
        return f"{shown} and {len(words) - most} more"
    return shown


def size(number: float) -> str:
    """Bytes, as in ``1.5 GiB``."""
    if number >= 2**30:
        return f"{round(number / 2**30, 1):g} GiB"
    return f"{number / 2**20:.0f} MiB"


def paragraphs(*texts: str) -> str:
    """The texts that are not empty, with a blank line between them."""
    return "\n\n".join(text for text in texts if text)
