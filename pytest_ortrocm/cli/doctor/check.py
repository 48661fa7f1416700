"""One finding of the doctor."""

import textwrap
from dataclasses import dataclass
from typing import Literal

_STATUS_WIDTH = 8
_NAME_WIDTH = 21


@dataclass(frozen=True)
class Check:
    name: str
    status: Literal["ok", "note", "problem"]  # a note is for what only some suites need
    detail: str
    fix: str = ""

    def __str__(self) -> str:
        """Three columns. Every line after the first stays in the third."""
        text = f"{self.detail}\nfix: {self.fix}" if self.fix else self.detail
        first, newline, rest = text.partition("\n")
        rest = textwrap.indent(rest, " " * (_STATUS_WIDTH + _NAME_WIDTH + 1))
        return f"{self.status:<{_STATUS_WIDTH}}{self.name:<{_NAME_WIDTH}} {first}{newline}{rest}"
