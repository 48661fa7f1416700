"""One finding of the doctor."""

from dataclasses import dataclass
from typing import Literal


@dataclass(frozen=True)
class Check:
    name: str
    status: Literal["ok", "note", "problem"]  # a note is for what only some suites need
    detail: str
    fix: str = ""

    def __str__(self) -> str:
        line = f"{self.status:<8}{self.name:<19} {self.detail}"
        return f"{line}\n{'':<28}fix: {self.fix}" if self.fix else line
