"""Pieces of a failure's text."""

from collections.abc import Iterable


def show_sections(sections: Iterable[tuple[str, str]]) -> list[str]:
    """A paragraph for each of pytest's sections, whose titles read like ``Captured stdout call``."""
    return [f"End of {title.split()[1]}:\n{text.rstrip()}" for title, text in sections if " " in title]


def logs_line(folder: str) -> str:
    return f"Full logs: {folder}"
