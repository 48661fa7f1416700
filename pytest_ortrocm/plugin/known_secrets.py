"""Making what ranks say safe to show."""

import os
from collections.abc import Iterable, Mapping

from pytest_ortrocm.redaction import redactor
from pytest_ortrocm.report import ci
from pytest_ortrocm.words import printable


class KnownSecrets:
    """The secrets of the environment and of the vars, and those that manifests and markers add as they are read."""

    def __init__(self, variables: Mapping[str, str]) -> None:
        self.learnt: list[tuple[str, str]] = []
        self._given = {**os.environ, **variables}
        self._examined: set[tuple[str, str]] = set()
        self._redact = redactor(self._given)
        self._on_ci = ci.service(os.environ) is not None

    @property
    def variables(self) -> dict[str, str]:
        """Those that may be secret. Two suites may give one name different values, hence the numbers."""
        return self._given | {f"{number}_{name}": value for number, (name, value) in enumerate(self.learnt)}

    def learn(self, variables: Iterable[tuple[str, str]]) -> None:
        new = set(variables) - self._examined
        self._examined |= new
        secret = [(name, value) for name, value in new if redactor({name: value})(value) != value]
        if secret:
            self.learnt += secret
            self._redact = redactor(self.variables)

    def redact(self, text: str) -> str:
        return self._redact(text)

    def safe(self, text: str) -> str:
        """Without secrets, control characters, or anything that a CI service would take for a command."""
        if not text:
            return text
        text = printable(self._redact(text))
        return ci.defuse(text, os.environ) if self._on_ci else text
