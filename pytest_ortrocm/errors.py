"""The one error that stands for bad input."""

from collections.abc import Iterable
from difflib import get_close_matches

MAX_CHOICES = 30


class InputError(Exception):
    """Something the user gave us is wrong. The message says where and why, and is shown without a traceback."""


def suggest(word: str, choices: Iterable[str]) -> str:
    """The end of a message about a wrong name: the near miss, or else the first few right names."""
    known = sorted(choices)
    if not known:
        return ""
    close = get_close_matches(word, known, n=1)
    if close:
        return f"; did you mean {close[0]!r}?"
    if len(known) > MAX_CHOICES:
        known = [*known[:MAX_CHOICES], "..."]
    return f"; choose from {', '.join(known)}"
