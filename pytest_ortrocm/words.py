"""Counts and lists in messages."""

from collections.abc import Iterable


def count(number: int, noun: str = "GPU") -> str:
    return f"{number} {noun}{'s' * (number != 1)}"


def some(items: Iterable[object], most: int = 10) -> str:
    words = [str(item) for item in items]
    return ", ".join(words[:most]) + f" and {len(words) - most} more" * (len(words) > most)
