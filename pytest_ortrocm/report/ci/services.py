"""What differs between CI services: how to recognise each, and the commands that it reads from a log."""

import os
import uuid
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Literal, Protocol

from pytest_ortrocm.errors import InputError
from pytest_ortrocm.files import write_text

MAX_SUMMARY_BYTES = 2**20  # GitHub's limit for all that one step writes; it drops a larger summary whole


@dataclass(frozen=True)
class Annotation:
    """A message that the service shows on the run's page, and beside the line if it has one."""

    level: Literal["error", "warning"]
    title: str
    message: str
    file: str | None = None  # relative to the workspace
    line: int | None = None


class Service(Protocol):
    """One CI service. To add another, write such a class and list it in ``SERVICES``."""

    name: str
    flag: str  # the variable that the service sets to "true"
    workspace: str  # the variable that names the checkout

    def command(self, annotation: Annotation) -> str:
        """The line that makes the annotation."""

    def summary_room(self, environ: Mapping[str, str]) -> int:
        """How many bytes the summary may have."""

    def write_summary(self, markdown: str, environ: Mapping[str, str], folder: Path) -> list[str]:
        """Hand over the summary, and return any lines that must be printed for that. Raises ``InputError``."""


class GitHubActions:
    name = "GitHub Actions"
    flag = "GITHUB_ACTIONS"
    workspace = "GITHUB_WORKSPACE"

    _DATA = str.maketrans({"%": "%25", "\r": "%0D", "\n": "%0A"})
    _PROPERTY = _DATA | str.maketrans({":": "%3A", ",": "%2C"})

    def command(self, annotation: Annotation) -> str:
        values = {"file": annotation.file, "line": annotation.line, "title": annotation.title}
        properties = ",".join(f"{key}={str(value).translate(self._PROPERTY)}" for key, value in values.items() if value)
        return f"::{annotation.level} {properties}::{annotation.message.translate(self._DATA)}"

    def summary_room(self, environ: Mapping[str, str]) -> int:
        path = environ.get("GITHUB_STEP_SUMMARY", "")
        return MAX_SUMMARY_BYTES - os.path.getsize(path) if os.path.isfile(path) else MAX_SUMMARY_BYTES

    def write_summary(self, markdown: str, environ: Mapping[str, str], folder: Path) -> list[str]:
        path = environ.get("GITHUB_STEP_SUMMARY")
        if not path:
            raise InputError("GITHUB_STEP_SUMMARY is not set")
        try:
            with open(path, "a", encoding="utf-8") as file:
                file.write(markdown)
        except OSError as error:
            raise InputError(f"{path}: cannot be written: {error.strerror}") from None
        return []


class AzurePipelines:
    name = "Azure Pipelines"
    flag = "TF_BUILD"
    workspace = "BUILD_SOURCESDIRECTORY"

    _DATA = str.maketrans({"%": "%AZP25", "\r": "%0D", "\n": "%0A"})
    _PROPERTY = _DATA | str.maketrans({";": "%3B", "]": "%5D"})

    def command(self, annotation: Annotation) -> str:
        values = {"type": annotation.level, "sourcepath": annotation.file, "linenumber": annotation.line}
        properties = ";".join(f"{key}={str(value).translate(self._PROPERTY)}" for key, value in values.items() if value)
        message = f"{annotation.title}: {annotation.message}"
        return f"##vso[task.logissue {properties}]{message.translate(self._DATA)}"

    def summary_room(self, environ: Mapping[str, str]) -> int:
        return MAX_SUMMARY_BYTES

    def write_summary(self, markdown: str, environ: Mapping[str, str], folder: Path) -> list[str]:
        # The agent may read the file after pytest has exited. Its own temporary folder lasts as long as the job.
        if os.path.isdir(environ.get("AGENT_TEMPDIRECTORY", "")):
            folder = Path(environ["AGENT_TEMPDIRECTORY"])
        path = folder.absolute() / f"pytest-ortrocm-{uuid.uuid4().hex[:8]}.md"
        write_text(path, markdown)
        return [f"##vso[task.uploadsummary]{str(path).translate(self._DATA)}"]


SERVICES: tuple[Service, ...] = (GitHubActions(), AzurePipelines())
