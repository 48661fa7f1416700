"""Running set-up steps, each only while it is not done, with progress."""

import subprocess
import sys
import tempfile
import time
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path

HEARTBEAT_SECONDS = 20
LINES_ON_FAILURE = 30


class SetupError(Exception):
    """Set-up cannot go on. The message says why, and what to do."""


@dataclass(frozen=True)
class Step:
    """One part of a set-up: how to tell that it is done, and how to do it."""

    title: str
    done: Callable[[], bool]
    do: Callable[[], None]


def stamped(title: str, stamp: Path, inputs: str, do: Callable[[], None]) -> Step:
    """A step that is done once it has succeeded with these very inputs."""

    def do_and_stamp() -> None:
        stamp.unlink(missing_ok=True)
        do()
        stamp.write_text(inputs)

    return Step(title, lambda: stamp.exists() and stamp.read_text() == inputs, do_and_stamp)


def perform(steps: Sequence[Step]) -> None:
    for number, step in enumerate(steps, 1):
        if not step.done():
            print(f"[{number}/{len(steps)}] {step.title}", flush=True)
            step.do()


def run_quietly(command: Sequence[str | Path], failure: str, env: Mapping[str, str] | None = None) -> None:
    """Run a command, showing only that it is alive. If it fails, raise with the end of its output."""
    start = time.monotonic()
    with (
        tempfile.TemporaryFile("w+", errors="replace") as log,
        subprocess.Popen(command, env=env, stdout=log, stderr=subprocess.STDOUT) as process,
    ):
        while process.returncode is None:
            try:
                process.wait(HEARTBEAT_SECONDS)
            except subprocess.TimeoutExpired:
                print(f"      {time.monotonic() - start:.0f} s ...", flush=True)
        if process.returncode:
            log.seek(0)
            raise SetupError(f"{failure}\n{''.join(log.readlines()[-LINES_ON_FAILURE:])}")


def exit_on_error(main: Callable[[], None]) -> None:
    try:
        main()
    except SetupError as error:
        sys.exit(f"Set-up stopped: {error}")
    except KeyboardInterrupt:
        sys.exit(130)
