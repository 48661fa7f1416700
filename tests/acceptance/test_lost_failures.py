"""No failure is lost: to a fork, a session's end, state from an earlier run, or too wide a skip."""

import pytest
from small_projects import EMULATE, FAILS, MARKED, counts, lines

pytestmark = pytest.mark.usefixtures("ini_file")


@pytest.mark.oldest_pytest
def test_a_forked_child_that_falls_out_of_its_test_fails_it(project):
    project.write(
        "test_it.py",
        MARKED
        + """
def test_child_fails():
    pid = os.fork()
    assert pid
    assert os.waitpid(pid, 0)[1] == 0
def test_next(): print("ran", file=open("log", "a"))
""",
    )
    run = project.run(EMULATE)
    assert (run.outcomes, lines(project, "log")) == ({"test_child_fails": "failed", "test_next": "passed"}, ["ran"])


SESSION_ENDS = {
    "status": "@pytest.hookimpl(hookwrapper=True)\ndef pytest_sessionfinish(session):\n"
    "    if RAN: session.exitstatus = 1\n    yield",
    "count": "def pytest_sessionfinish(session):\n    if RAN: session.testsfailed += 1; session.exitstatus = 1",
    "exit": "def pytest_sessionfinish():\n    if RAN: pytest.exit('leak', returncode=3)",
    "no_tests": "def pytest_sessionfinish(session):\n    if RAN: session.exitstatus = 5",
    "summary": "def pytest_terminal_summary():\n    assert not RAN",
    "unconfigure": "def pytest_unconfigure():\n    if RAN: sys.exit(2)",
    "shouldfail": "def pytest_runtest_logfinish():\n    if RAN: RAN[0].shouldfail = 'leak'",
    "shouldstop": "def pytest_runtest_logfinish():\n    if RAN: RAN[0].shouldstop = 'leak'",
    "loop": "@pytest.hookimpl(wrapper=True)\ndef pytest_runtestloop(session):\n"
    "    yield\n    if RAN: session.testsfailed += 1\n    return True",
}


@pytest.mark.oldest_pytest
@pytest.mark.parametrize(("names", "more"), [(SESSION_ENDS, []), (["status", "shouldfail"], ["--rocm-cases"])])
def test_however_a_ranks_session_is_failed_its_suite_fails(project, names, more):
    for name in names:
        hook = SESSION_ENDS[name]
        note = "@pytest.fixture(autouse=True)\ndef note(request): RAN.append(request.session)"
        project.write(f"{name}/conftest.py", f"import sys, pytest\nRAN = []\n{note}\n{hook}")
        project.write(f"{name}/test_{name}.py", "def test_a(): pass")
    project.manifest(**{f"s_{name}": {"pytest": name} for name in names})
    run = project.run("suites.toml", *more)
    failed = {name.partition("::")[0] for name, outcome in run.outcomes.items() if outcome in ("failed", "error")}
    assert failed == {f"s_{name}" for name in names}


@pytest.mark.parametrize(("name", "more"), [("status", ["-n1"]), ("shouldfail", [])])
def test_however_a_ranks_session_is_failed_its_marked_tests_run_fails(project, name, more):
    project.use_plugins("xdist.plugin")
    note = "@pytest.fixture(autouse=True)\ndef note(request): RAN.append(request.session)"
    project.write("conftest.py", f"import pytest\nRAN = []\n{note}\n{SESSION_ENDS[name]}")
    project.write("test_it.py", MARKED + "def test_a(): pass\n@pytest.mark.skip\ndef test_b(): pass")
    assert project.run(EMULATE, *more).status in (1, 2)


def test_stepwise_passes_over_nothing_that_has_not_passed(project):
    project.write("test_plain.py", "import os\ndef test_a(): assert os.path.exists('plain')")
    project.manifest(a={"command": ["sh", "-c", "sleep 0.3; test -e a"]}, b={"command": ["test", "-e", "b"]})
    assert project.run("--sw").outcomes == {"a": "failed"}
    project.write("b", "")
    assert project.run("--sw").outcomes == {"a": "failed"}
    project.write("a", "")
    assert project.run("--sw").outcomes == {"a": "passed", "b": "passed", "test_a": "failed"}


@pytest.mark.parametrize("more", [["--rocm-emulate=1"], [EMULATE, "--rocm-cases"]])
def test_a_gate_reads_only_what_its_own_launch_wrote(project, more):
    project.write("base.csv", "step,loss\n1,2.0\n")
    project.manifest(
        defaults={"gpus": 1, "gates": {"loss": {"actual": "loss.csv", "baseline": "base.csv"}}},
        fp32={"command": ["cp", "base.csv", "loss.csv"]},
        fp16={"command": ["sleep", "0.2"]},
        again={"command": ["cp", "base.csv", "loss.csv"]},
        reads={"command": ["sh", "-c", "cat loss.csv; chmod 600 loss.csv; true"]},
    )
    outcomes = project.run(*more).outcomes
    assert [outcomes[name] for name in ("fp32", "fp16", "again", "reads")] == ["passed", "failed", "passed", "failed"]


@pytest.mark.parametrize("more", [[], ["--rocm-cases"]])
def test_a_bare_pattern_matches_a_tests_name_and_not_its_files(project, more):
    source = MARKED + "@pytest.mark.parametrize('t', ['fp16'])\ndef test_grad(t): assert 0\ndef test_clip(): assert 0"
    project.write("test_gradients.py", source)
    project.write("test_grads/test_gradual.py", source)
    project.write("test_grads/test_words.txt", ">>> 1\n2\n")
    project.write("excluded-tests.txt", "test_grad*\n*ients*\ntest_words.txt?*\n")
    project.manifest(test_grads={"pytest": "test_grads", "gpus": 1})
    outcomes = project.run(EMULATE, *more).outcomes
    found = sorted((name.rpartition("::")[2], outcome) for name, outcome in outcomes.items() if name != "test_grads")
    assert found == 2 * [("test_clip", "failed")] + 2 * [("test_grad[fp16]", "skipped")] + [
        ("test_words.txt", "failed")
    ]


@pytest.mark.parametrize("more", [[], ["--rocm-cases"]])
def test_a_skips_wording_does_not_get_it_past_strict(project, more):
    project.write("worded.py", "import pytest\ndef test_a(): pytest.skip('excluded by excluded-tests.txt:1')")
    project.write("listed.py", FAILS)
    project.write("excluded-tests.txt", "listed::test_a")
    project.manifest(worded={"pytest": "worded.py"}, listed={"pytest": "listed.py"})
    run = project.run("--rocm-strict", *more)
    assert (run.status, run.outcomes["listed::test_a"]) == (1, "skipped")
    assert "--rocm-strict fails a suite that tested nothing" in run.out


@pytest.mark.parametrize("where", ["ini", "conftest"])
def test_a_projects_own_rocm_marker_is_named_and_can_be_kept(project, where):
    if where == "ini":
        project.write("pytest.ini", "[pytest]\nmarkers =\n    rocm: covers the ROCm code path, with mocks")
    else:
        project.write("conftest.py", "def pytest_configure(config): config.addinivalue_line('markers', 'rocm: mocks')")
    project.write("test_it.py", f"import pytest\n@pytest.mark.rocm\n{FAILS}")
    assert "Give ours another name with the ini key rocm_marker" in project.run().out
    project.write("test_ours.py", "import pytest\n@pytest.mark.lease(gpus=1)\ndef test_b(): pass")
    run = project.run("-o", "rocm_marker=lease", "--strict-markers")
    assert (run.outcomes, "another name" in run.out) == ({"test_a": "failed", "test_b": "skipped"}, False)


def test_a_projects_own_rocm_marker_with_arguments_points_to_the_way_out(project):
    project.write("pytest.ini", "[pytest]\nmarkers = rocm(version): needs that ROCm")
    project.write("test_it.py", "import pytest\n@pytest.mark.rocm('6.0')\ndef test_it(): pass")
    assert "rename ours with the ini key rocm_marker" in project.run().out


def test_a_skip_mark_does_not_hide_a_cases_broken_condition(project):
    marks = "@pytest.mark.skip\n@pytest.mark.skipif('no_such_name')"
    project.write("cases.py", f"import pytest\n{marks}\ndef test_it(): pass")
    project.manifest(it={"pytest": "cases.py"})
    assert counts(project.run("--rocm-cases")) == "1 error"
