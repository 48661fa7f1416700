"""What is shown while suites run, in a log and on a real pseudo-terminal."""

import fcntl
import os
import pty
import re
import struct
import termios

import pytest
from harness import wait_for


@pytest.fixture
def slow(project):
    project.code("it.py", "await_mark('go')")
    wide = {"script": "it.py", "gpus": 2, "launcher": "direct"}
    project.manifest(first_suite_with_quite_a_long_name=wide, second=wide)
    return project


def test_a_log_gets_a_line_at_the_start_and_a_heartbeat(slow):
    started = slow.start("--rocm-emulate=2", "--rocm-heartbeat=1")
    wait_for(lambda: re.search(r"still running: first\w+ on GPUs 0,1 for 0:0\d; 1 waiting", started.out))
    slow.mark("go")
    out = started.finish().out
    assert "ortrocm: second started on GPUs 0,1 (direct, 1 rank)\n" in out
    assert re.search(
        r"2 launches took [\d.]+ s, against [\d.]+ s in series \([\d.]+ s saved\); GPU utilisation \d+%", out
    )
    assert "\x1b" not in out
    assert "started on" not in slow.run("--rocm-emulate=2", "-q").out


def on_terminal(project, until, *args):
    ours, theirs = pty.openpty()
    fcntl.ioctl(theirs, termios.TIOCSWINSZ, struct.pack("HHHH", 24, 40, 0, 0))
    project.setenv("COLUMNS", "")
    project.setenv("TERM", "xterm")
    project.setenv("PY_COLORS", "")  # pytester turns them off
    started = project.start("--rocm-emulate=2", *args, stdout=theirs)
    os.close(theirs)
    shown = b""
    with open(ours, "rb", buffering=0) as terminal, pytest.raises(OSError, match="Input/output"):
        while True:
            shown += terminal.read(4096)
            if until in shown:
                project.mark("go")
    assert started.finish().status == 0
    return shown.decode()


def test_a_terminal_shows_what_runs_and_what_waits_within_its_width(slow):
    shown = on_terminal(slow, b"waiting: second")
    rows = re.findall(r"\x1b\[2m(.*?)\x1b\[0m", shown)
    assert re.fullmatch(r" +0:0\d  first_suite\w+  GPUs 0,1", next(row for row in rows if "GPUs" in row))
    assert max(map(len, rows)) < 40
    assert "started on" not in shown


def test_no_color_gets_plain_lines_on_a_terminal_too(slow):
    slow.setenv("NO_COLOR", "1")
    assert "\x1b" not in on_terminal(slow, b"started on")
