"""``ortrocm watch`` runs the tests again on a save: warm, but never with stale code, and leaving nothing behind."""

import json
import os
import signal
import sys

import psutil
import pytest
from harness import alive, wait_for

IDLE = "ortrocm watch: waiting for a file to be saved"
LIBRARY = """
import os, pathlib
IMPORTED_BY = os.getpid()
VERSION = {version}
DATA = pathlib.Path(__file__).with_name("data.txt").read_text()
"""
# Marks go outside the project, where they do not count as saves.
NOTES = """
HERE = pathlib.Path(os.environ["ORTROCM_LOCK_DIR"]).parent
def note(*facts):
    with open(HERE / "notes", "a") as file:
        file.write(json.dumps(facts) + "\\n")
"""


class Watch:
    def __init__(self, project, *args, **options):
        self.project = project
        self.started = project.spawn(sys.executable, "-m", "pytest_ortrocm", "watch", *args, **options)
        self._rests = 0
        self._seen = 0

    def next_notes(self):
        """Wait until it is idle again, and return what the tests have noted since the last time."""
        self._rests += 1
        try:
            wait_for(lambda: self.started.out.count(IDLE) >= self._rests or self.started.process.poll(), "a run", 60)
        finally:
            print(self.started.out)
        notes = self.notes()[self._seen :]
        self._seen += len(notes)
        return notes

    def notes(self):
        path = self.project.private / "notes"
        return [json.loads(line) for line in path.read_text().splitlines()] if path.exists() else []

    def end(self):
        self.started.process.terminate()
        assert self.started.finish().status == 130
        assert "Traceback" not in self.started.out


def save_unseen_by_bytecode(path, old, new):
    """The same size and time, as after two saves within a second."""
    before = path.stat()
    draft = path.with_name(".draft")
    draft.write_text(path.read_text().replace(old, new))
    os.utime(draft, ns=(before.st_atime_ns, before.st_mtime_ns))
    draft.rename(path)


def test_libraries_stay_warm_and_the_projects_code_is_fresh(project):
    project.write("pytest.ini", "[pytest]\nrocm_preload = library")
    project.write("library.py", LIBRARY.format(version=1))
    project.write("data.txt", "a")
    helper = project.write("helper.py", "VALUE = 1")
    test = """
import helper, library, pytest
def look(): note(library.IMPORTED_BY, os.getpid(), helper.VALUE, library.VERSION, library.DATA)
@pytest.mark.rocm(gpus=1)
def test_in_a_rank(): look()
def test_in_pytest(): look()
"""
    project.code("test_it.py", NOTES + test)
    watch = Watch(project, "--rocm-emulate=1")
    (first_parent, *_), _ = watch.next_notes()
    assert project.run("--rocm-emulate=1", "-p", "no:cacheprovider", "-k", "rank").status == 0  # the GPU is free
    watch._seen += 1

    pytest_parents = set()
    for value in (2, 3):
        save_unseen_by_bytecode(helper, str(value - 1), str(value))
        in_rank, in_pytest = watch.next_notes()
        assert (in_rank[0], in_rank[2], in_pytest[2]) == (first_parent, value, value)
        assert in_pytest[0] != in_pytest[1]
        pytest_parents.add(in_pytest[0])
    assert len(pytest_parents) == 1

    helper.write_text("VALUE = (")  # a run that launches nothing keeps the parents too
    assert watch.next_notes() == []
    helper.write_text("VALUE = 4")
    assert {facts[0] for facts in watch.next_notes()} == {first_parent, *pytest_parents}

    save_unseen_by_bytecode(project.path / "library.py", "VERSION = 1", "VERSION = 2")
    in_rank, in_pytest = watch.next_notes()
    assert (in_rank[3], in_pytest[3], alive(first_parent)) == (2, 2, False)
    assert in_rank[0] != in_rank[1]
    project.write("data.txt", "b")
    assert [facts[4] for facts in watch.next_notes()] == ["b", "b"]
    watch.end()


def test_pytest_starts_cold_where_a_preload_would_change_an_outcome(project):
    project.write("pytest.ini", "[pytest]\nrocm_preload = library")
    project.write("library.py", "import os; SETTING = os.environ.get('SETTING')")
    test = "os.environ['SETTING'] = 'late'\nimport library\ndef test_it(): note(library.SETTING)"
    project.code("test_it.py", NOTES + test)
    watch = Watch(project)
    for number in range(3):
        assert watch.next_notes() == [["late"]]
        project.write(f"new/folder{number}/file.txt", "")
    assert watch.started.out.count("starts without library, because library reads SETTING") == 1
    watch.end()


def test_failures_run_first(project):
    tests = """
import pytest
@pytest.mark.rocm(gpus=2, launcher="direct")
def test_wide(): note("wide")
@pytest.mark.rocm(gpus=1)
def test_fails(): note("fails"); assert False
"""
    file = project.code("test_it.py", NOTES + tests)
    watch = Watch(project, "--rocm-emulate=2")
    assert watch.next_notes() == [["wide"], ["fails"]]
    file.write_text(file.read_text())
    assert watch.next_notes() == [["fails"], ["wide"]]
    watch.end()


HANGS = """
import pytest, subprocess
{marker}
def test_it():
    child = subprocess.Popen(["sleep", "600"], start_new_session=True)
    note(os.getpid(), child.pid)
    forever()
"""
MARKERS = {"in a rank": "@pytest.mark.rocm(gpus=1, preload=['json'])", "in pytest": ""}


@pytest.mark.parametrize("where", MARKERS)
def test_a_save_interrupts_a_run(project, where):
    project.code("test_it.py", NOTES + HANGS.format(marker=MARKERS[where]))
    watch = Watch(project, "--rocm-emulate=1")
    (pids,) = wait_for(watch.notes, "the test to start")
    project.code("test_it.py", f"{NOTES}import pytest\n{MARKERS[where]}\ndef test_it(): note('again')")
    assert watch.next_notes() == [pids, ["again"]]
    assert not any(map(alive, pids))
    watch.end()


@pytest.mark.parametrize(
    ("where", "ending"),
    [("in a rank", "SIGKILL"), ("in pytest", "SIGKILL to the watcher"), ("in a rank", "Ctrl-C")],
)
def test_nothing_outlives_it(project, where, ending):
    project.code("test_it.py", NOTES + HANGS.format(marker=MARKERS[where]))
    watch = Watch(project, "--rocm-emulate=1", start_new_session=True)
    wait_for(watch.notes, "the test to start")
    command = psutil.Process(watch.started.process.pid)
    if ending == "Ctrl-C":
        os.killpg(command.pid, signal.SIGINT)
        assert watch.started.finish().status == 130
        assert project.survivors() == []
    elif ending == "SIGKILL":
        command.kill()
    else:
        command.children()[0].kill()
    project.check_nothing_is_left()
    assert "Traceback" not in watch.started.out


def test_what_the_tests_write_causes_no_endless_loop(project):
    writes = """
def test_it():
    note("ran")
    for name in ("old.log", f"new{time.time_ns()}.py", os.environ.get("ALSO", "other.txt")):
        pathlib.Path(name).write_text(f"STAMP = {time.time_ns()}")
"""
    project.write("old.log", "")
    project.write("generated.py", "")
    file = project.code("test_it.py", NOTES + writes)
    watch = Watch(project, "--junitxml=junit.xml")
    assert watch.next_notes() == [["ran"]]
    assert "changed during the run, and taken for its output: junit.xml, new" in watch.started.out
    file.write_text(file.read_text().replace("other.txt", "generated.py"))
    assert len(watch.next_notes()) > 1
    assert "taken for its output: generated.py" in watch.started.out
    file.write_text(file.read_text())
    assert watch.next_notes() == [["ran"]]
    watch.end()


def test_a_wrong_option_ends_it_but_a_broken_conftest_does_not(project):
    run = project.cli("watch", "--no-such-option")
    assert (run.status, "unrecognized arguments: --no-such-option" in run.out) == (4, True)
    project.write("conftest.py", "import missing")
    project.code("test_it.py", NOTES + "def test_it(): note('ran')")
    watch = Watch(project, "-p", "no:cacheprovider")
    assert watch.next_notes() == []
    project.write("conftest.py", "")
    assert watch.next_notes() == [["ran"]]
    watch.end()


def test_a_data_file_that_is_saved_as_the_results_appear_counts(project):
    project.write("data.txt", "old")
    waits = """
def pytest_unconfigure():
    mark("reported")
    await_mark("saved")
"""
    project.code("conftest.py", NOTES + waits)
    project.code("test_it.py", NOTES + "def test_it(): note(open('data.txt').read())")
    watch = Watch(project)
    wait_for(lambda: "1 passed" in watch.started.out and (project.private / "reported.mark").exists(), "the result")
    project.write("data.txt", "new")
    (project.private / "saved.mark").touch()
    assert watch.next_notes() == [["old"], ["new"]]
    watch.end()


def test_the_current_folder_is_no_more_importable_than_under_pytest(project):
    project.write("in_the_root.py", "")
    project.write("tests/test_it.py", "import in_the_root")
    started = project.spawn(os.path.join(os.path.dirname(sys.executable), "ortrocm"), "watch")
    wait_for(lambda: IDLE in started.out)
    started.process.terminate()
    assert "No module named 'in_the_root'" in started.finish().out
