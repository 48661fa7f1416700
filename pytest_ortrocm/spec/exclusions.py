"""Exclusion files: the cases and suites that are known not to work."""

import re
from collections.abc import Collection, Sequence
from dataclasses import dataclass
from fnmatch import fnmatchcase, translate
from pathlib import Path

from pytest_ortrocm.errors import InputError
from pytest_ortrocm.files import read_text
from pytest_ortrocm.words import without_colours

DEFAULT_FILE = "excluded-tests.txt"


@dataclass(frozen=True)
class Exclusion:
    pattern: str
    reason: str
    arch: str
    file: Path
    line: int

    @property
    def place(self) -> str:
        return f"{self.file}:{self.line}"

    @property
    def message(self) -> str:
        message = f"excluded by {self.file.name}:{self.line}"
        return f"{message}: {self.reason}" if self.reason else message

    @property
    def is_bare(self) -> bool:
        """Whether the pattern names no file, folder or suite."""
        before_parameters = self.pattern.partition("[")[0]
        return not any(sign in before_parameters for sign in ("::", "/", ".py"))

    def applies_on(self, archs: Collection[str]) -> bool:
        return self.arch == "*" or any(fnmatchcase(arch, self.arch) for arch in archs)


class Exclusions:
    """The entries of a run's exclusion files, and which of them have matched."""

    def __init__(self, entries: Sequence[Exclusion] = ()) -> None:
        self.entries = entries
        self.used: set[str] = set()  # the places of the entries that have matched, on any architecture
        self._sections = {entry.arch for entry in entries} - {"*"}
        self._exact: dict[str, list[Exclusion]] = {}
        self._wild: list[tuple[re.Pattern[str], Exclusion]] = []
        for entry in entries:
            self._exact.setdefault(entry.pattern, []).append(entry)
            if "*" in entry.pattern or "?" in entry.pattern:
                self._wild.append((re.compile(translate(entry.pattern.replace("[", "[[]"))), entry))

    def depend_on(self, archs: Collection[str]) -> bool:
        """Whether it matters which of these architectures a suite gets."""
        return any(fnmatchcase(arch, section) for arch in archs for section in self._sections)

    def of_suite(self, suite: str, archs: Collection[str]) -> str | None:
        """Why the whole suite is excluded, if it is."""
        return self._choose([*self._exact.get(suite, ()), *self._exact.get(f"{suite}::*", ())], archs)

    def of_case(self, name: str, longer_names: Collection[str], archs: Collection[str]) -> str | None:
        """Why a case is excluded, if it is. ``longer_names`` have its file or suite in front."""
        names = [name, *longer_names]
        matches = [entry for spelling in names for entry in self._exact.get(spelling, ())]
        for regex, entry in self._wild:
            candidates = [name] if entry.is_bare else names
            if any(regex.match(candidate) for candidate in candidates):
                matches.append(entry)
        return self._choose(matches, archs)

    def _choose(self, matches: list[Exclusion], archs: Collection[str]) -> str | None:
        self.used.update(entry.place for entry in matches)
        return next((entry.message for entry in matches if entry.applies_on(archs)), None)


def read_exclusions(paths: Sequence[Path]) -> Exclusions:
    entries = []
    for path in paths:
        text = without_colours(read_text(path, fallback="cp1252"))  # ids are often pasted from a CI log
        arch = "*"
        for number, line in enumerate(text.split("\n"), 1):
            pattern, *comment = (part.strip() for part in re.split(r"(?:^|\s)#", line.lstrip("\ufeff"), maxsplit=1))
            if pattern.startswith("["):
                section = re.fullmatch(r"\[\s*([\w*?]+)\s*\]", pattern)
                if not section:
                    raise InputError(f"{path}: line {number}: expected one architecture, like [gfx90a]: {pattern:.80}")
                arch = section[1].lower()
            elif pattern:
                entries.append(Exclusion(pattern, "".join(comment), arch, path, number))
    return Exclusions(entries)
