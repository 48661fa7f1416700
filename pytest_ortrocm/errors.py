"""The one error that stands for bad input."""

from collections.abc import Iterable
from difflib import get_close_matches


class InputError(Exception):
    """Something the user gave us is wrong. The message says where and why, and is shown without a traceback."""


def suggest(word: str, choices: Iterable[str]) -> str:
    """The end of a message about a wrong name: the near miss, or else the first few right names."""
    known = sorted(choices)
    if close := get_close_matches(word, known, n=1):
        return f"; did you mean {close[0]!r}?"
    return f"; choose from {', '.join(known[:30])}{', ...' * (len(known) > 30)}" if known else ""
