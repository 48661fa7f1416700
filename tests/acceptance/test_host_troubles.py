"""When the machine or its user gets in the way: killed helpers, cleaners, Ctrl-Z, a hang-up, a full disk."""

import contextlib
import os
import resource
import shlex
import shutil
import signal
import subprocess
import sys
import time

import psutil
import pytest
from harness import ROOT, alive, require, wait_for
from terminal import Terminal

RELEASED = "a71bff8"
# Each daemon has a session of its own, ignores SIGTERM, and has none of the lease's descriptors.
DAEMON = """
import subprocess
daemon = subprocess.Popen(["sh", "-c", "trap '' TERM; exec sleep 600"], start_new_session=True)
"""
ENDS_EARLY = f"""
if RANK == 0:
    exec({DAEMON!r})
    mark("daemon", daemon.pid)
    mark("ended")
else:
    mark("rank")
    forever()
"""
AT_ONCE = """
(trap '' TERM; for n in $(seq 3 99); do eval "exec $n>&-"; done; setsid sleep 600 & echo $! > daemon.mark)
echo $$ > draft; mv draft rank.mark; exec sleep 600
"""
LEAVERS = {
    "cold": {"script": "it.py", "launcher": "mpirun"},
    "warm": {"script": "it.py", "launcher": "mpirun", "preload": ["json"]},
    "at_once": {"command": ["bash", "at_once.sh"], "launcher": "direct"},
}


@pytest.mark.parametrize(
    ("leaver", "victims"),
    [
        ("cold", "keeper"),
        ("at_once", "keeper"),
        ("warm", "keeper server"),
        ("at_once", "keeper server"),
        ("cold", "keeper server pytest"),
    ],
)
def test_a_daemon_never_outlives_the_lock(project, leaver, victims):
    project.code("it.py", ENDS_EARLY)
    project.write("at_once.sh", AT_ONCE)
    project.manifest(it={**LEAVERS[leaver], "gpus": 2})
    started = project.start("--rocm-emulate=2")
    rank = project.await_mark("rank")
    daemon = project.await_mark("daemon")
    if leaver != "at_once":
        ended = project.await_mark("ended")
        wait_for(lambda: not alive(ended))
    ancestors = [process.pid for process in psutil.Process(rank).parents()]
    place = ancestors.index(started.process.pid)
    pids = {"pytest": ancestors[place], "server": ancestors[place - 1], "keeper": ancestors[place - 2]}
    for number in (signal.SIGSTOP, signal.SIGKILL):  # so that none of them sees another die
        for victim in victims.split():
            os.kill(pids[victim], number)

    lock = project.private / "locks/emulated0.lock"
    subprocess.run(["flock", "--timeout=60", lock, "true"], check=True)
    assert not alive(daemon)
    assert not alive(rank)
    run = started.finish()
    if "pytest" not in victims:
        assert run.message("it") == "its keeper process was killed"


WAITS = """
import pytest
@pytest.mark.rocm(gpus=1)
def test_waits():
    mark("waits")
    await_mark("go")
def test_later(): pass
test_later = pytest.mark.rocm(gpus=1)(test_later)
if __name__ == "__main__":
    test_waits()
"""


@pytest.mark.parametrize("ends_at_once", [False, True])
def test_a_run_whose_lock_was_deleted_fails_and_one_that_waited_goes_on(project, ends_at_once):
    project.code("test_it.py", WAITS)
    project.manifest("other", other={"command": ["true"], "gpus": 1})
    first = project.start("--rocm-emulate=1", "test_it.py")
    project.await_mark("waits")
    second = project.start("--rocm-emulate=1", cwd="other")
    wait_for(lambda: "other is waiting" in second.out)
    (project.private / "locks").rename(project.private / "deleted")
    if ends_at_once:
        project.mark("go")
    run = first.finish()
    assert run.outcomes["test_waits"] == "failed"
    assert "emulated0.lock was deleted, so another run may have used the same GPUs" in run.message("test_waits")
    assert "ORTROCM_LOCK_DIR" in run.text("test_waits")
    assert second.finish().outcomes == {"other": "passed"}


def test_time_between_ctrl_z_and_fg_does_not_count(project):
    project.code("it.py", "mark(sys.argv[1])\nawait_mark('go')")
    project.code("test_it.py", WAITS.replace("gpus=1)\ndef", "gpus=1, timeout=4)\ndef"))
    project.manifest(script={"script": "it.py", "args": ["script"], "timeout": 7})
    with contextlib.closing(Terminal(project)) as terminal:
        shell = project.spawn("bash", "--norc", "-i", **terminal.options)
        terminal.type(f"{shlex.quote(sys.executable)} -m pytest --rocm-emulate=1\n")
        project.await_mark("script")
        project.await_mark("waits")
        terminal.type("\x1a")
        terminal.expect("Stopped")
        time.sleep(7)
        terminal.type("fg\n")
        terminal.expect("0 of 2 jobs done")
        terminal.read(0.5)
        project.mark("go")
        assert terminal.expect(r"= (\d+ \w+.*) in ")[1] == "3 passed"
        terminal.type("exit\n")
        terminal.finish(shell)


@pytest.mark.parametrize("how", ["signal", "closed terminal"])
def test_a_hang_up_reports_as_sigterm_does(project, how):
    project.code("test_it.py", WAITS)
    with contextlib.closing(Terminal(project)) as terminal:
        options = terminal.options if how == "closed terminal" else {}
        without_nohup = ["env", "--default-signal=HUP"]
        started = project.start("--rocm-emulate=1", "--rocm-report=report", before=without_nohup, **options)
        rank = project.await_mark("waits")
        if options:
            terminal.hang_up()
        else:
            started.process.send_signal(signal.SIGHUP)
        run = started.finish()
    assert not alive(rank)
    assert run.message("test_waits") == "interrupted"
    assert '"interrupted": true' in (project.path / "report/report.json").read_text()
    assert run.status == pytest.ExitCode.INTERRUPTED


@pytest.mark.parametrize("what", ["", "control"])
def test_a_deleted_log_folder_is_named(project, what):
    project.code("test_it.py", WAITS)
    project.code("it.py", "mark('script')\nawait_mark('go')")
    project.manifest(script={"script": "it.py"})
    started = project.start("--rocm-emulate=1")
    project.await_mark("waits")
    project.await_mark("script")
    for folder in list(project.private.glob("pytest-*/ortrocm-*/*/launch-1")):
        shutil.rmtree(folder / what)
    project.mark("go")
    run = started.finish()
    for name in ("test_waits", "script"):
        assert "was deleted while it was in use" in run.message(name)
    assert "Traceback" not in run.out


FILLS = """
import pytest
pytestmark = pytest.mark.rocm(gpus=1)
def test_innocent():
    os.system(f"cat /dev/zero > {os.environ['SMALL']}/filler 2> /dev/null")
    print("x" * 2**16)
def test_later(): print("x" * 2**16)
"""


@pytest.mark.parametrize(("holds", "when"), [("logs", "midway"), ("logs", "before"), ("locks", "before")])
def test_a_full_disk_is_named(project, holds, when):
    small = project.private / "small"
    small.mkdir()
    mount = f"mount -t tmpfs -o size=1m small {small}"
    if subprocess.run(["unshare", "-rm", "sh", "-c", mount], check=False).returncode:
        pytest.skip("needs user namespaces, for a small disk of its own")
    project.setenv("SMALL", str(small))
    project.code("test_it.py", FILLS)
    fill = f"cat /dev/zero > {small}/filler 2> /dev/null" if when == "before" else ":"
    before = ["unshare", "-rm", "sh", "-c", f'{mount}; {fill}; exec "$@"', "sh"]
    if holds == "locks":
        before += ["env", f"ORTROCM_LOCK_DIR={small}/locks"]
    run = project.run("--rocm-emulate=1", *([f"--basetemp={small}/logs"] if holds == "logs" else []), before=before)
    assert run.status == pytest.ExitCode.TESTS_FAILED
    for name in ("test_innocent", "test_later"):
        assert "is full" in run.message(name)
    assert "needs to write" not in run.out


@pytest.mark.parametrize("limit", [16, 24, 40])
def test_too_few_descriptors_are_named(project, limit):
    project.manifest(
        defaults={"command": ["sleep", "0.5"], "gpus": 2, "launcher": "direct"}, **{f"s{n}": {} for n in range(8)}
    )

    def lower_the_limit():
        resource.setrlimit(resource.RLIMIT_NOFILE, (limit, limit))

    run = project.run("--rocm-emulate=16", preexec_fn=lower_the_limit)
    failed = [name for name, outcome in run.outcomes.items() if outcome != "passed"]
    assert failed
    assert len(run.outcomes) == 8
    for name in failed:
        assert "ulimit -n" in run.message(name)


def test_the_released_version_and_this_one_keep_each_other_from_a_gpu(project, tmp_path):
    archive = subprocess.run(["git", "archive", RELEASED, "pytest_ortrocm"], cwd=ROOT, capture_output=True, check=False)
    if archive.returncode:
        pytest.skip("needs the repository's history")
    require(shutil.which("tar"), "tar")
    subprocess.run(["tar", "-x", "-C", tmp_path], input=archive.stdout, check=True)
    project.code("it.py", "name = sys.argv[1]\nmark(name, os.environ['PYTHONPATH'])\nawait_mark(f'{name}-go')")
    project.manifest(defaults={"script": "it.py", "gpus": 1}, **{name: {"args": [name]} for name in ("a", "b", "c")})
    released = ["env", f"PYTHONPATH={tmp_path}"]

    holder = project.start("--rocm-emulate=1", "suites.toml::a")
    project.await_mark("a")
    for held, name, before in [("a", "b", released), ("b", "c", [])]:
        waiter = project.start("--rocm-emulate=1", f"suites.toml::{name}", before=before)
        wait_for(lambda waiter=waiter, held=held: f"GPU 0 held by {held} (user" in waiter.out)
        assert not project.marked(name)
        project.mark(f"{held}-go")
        assert holder.finish().status == 0
        assert ("inspection" in project.await_mark(name)) != bool(before)  # only this version adds to the path
        holder = waiter
    project.mark("c-go")
    assert holder.finish().status == 0
