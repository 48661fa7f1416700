"""The ways in which a test, an option or a failure could get lost between this pytest and the ranks'."""

import re
import shlex

import pytest
from harness import need_modules

EMULATE = "--rocm-emulate=4"
MARKED = "import os, pytest\npytestmark = pytest.mark.rocm(gpus=1)\n"
TWO_RANKS = {"gpus": 2, "launcher": "mpirun"}
FAILS = "def test_a(): assert 0"


@pytest.fixture(autouse=True)
def ini_file(project):
    project.write("pytest.ini", "[pytest]")


def counts(run):
    """The last line's figures, such as ``1 failed, 3 passed``."""
    figures = re.findall(r"(\d+ \w+)[, ]", run.out.strip().splitlines()[-1])
    return ", ".join(figure for figure in figures if "warning" not in figure)


def lines(project, name):
    return sorted((project.path / name).read_text().splitlines())


def use_installed(project, package, module):
    project.install_plugin(package)
    project.use_plugins(module)


@pytest.mark.oldest_pytest
def test_a_suite_outside_the_collected_paths_is_named(project):
    project.use_plugins("xdist.plugin")
    project.write("pytest.ini", "[pytest]\ntestpaths = tests\npython_files = test_*.py check/*.py")
    project.write("tests/test_unit.py", "def test_unit(): pass")
    project.write("tests/test_dist.py", FAILS)
    project.write("tests/many/test_deep.py", FAILS)
    project.write("tests/check/odd.py", FAILS)
    project.write("tests/notes/test_words.txt", ">>> 1\n2\n")
    project.manifest(
        dist={"pytest": "tests/test_dist.py"},
        many={"pytest": "tests/many"},
        odd={"pytest": "tests/check/odd.py"},
        notes={"pytest": "tests/notes"},
    )
    project.manifest("ci", beside={"pytest": "../tests/test_unit.py"})
    for args, status in (([], 0), (["--rocm-strict", "-n1"], 1)):
        run = project.run(*args)
        named = re.findall(r"did not run: the suite suites.toml::(\w+)", run.out)
        assert (run.status, sorted(named)) == (status, ["dist", "many", "notes", "odd"])


def test_a_suites_file_that_is_named_outright_gets_a_warning(project):
    project.write("tests/test_dist.py", FAILS)
    project.manifest(dist={"pytest": "tests/test_dist.py", **TWO_RANKS})
    run = project.run(EMULATE, "tests/test_dist.py::test_a")
    assert (run.status, "To give it those, run: pytest suites.toml::dist" in run.out) == (1, True)


def test_only_what_a_suite_runs_is_hidden(project):
    visible = ["linted", "argument", "data", "ignored", "value", "spare/test_left", "spare/helper_test"]
    for name in visible:
        project.write(f"{name}.py" if "/" in name else f"test_{name}.py", f"def test_{name.replace('/', '_')}(): 1 / 0")
    project.write("test_run.py", "assert __name__ == '__main__'")
    project.write("test_more.py", "import os\ndef test_more(): assert os.environ['IN_SUITE']")
    project.write("tool.py", "")
    project.write("cases.py", "def test_a(): pass")
    project.write("spare/test_kept.py", "def test_a(): pass")
    project.manifest(
        lint={"command": ["python", "-m", "py_compile", "test_linted.py"]},
        tool={"script": "tool.py", "args": ["test_argument.py"]},
        run={"command": ["python", "test_run.py", "test_data.py"]},
        cases={"pytest": "cases.py", "args": ["--ignore", "test_ignored.py", "--junit-prefix", "test_value.py"]},
        more={"command": ["python", "-m", "pytest", "-x", "test_more.py"], "env": {"IN_SUITE": "1"}},
        spare={"pytest": "spare", "args": ["--ignore=spare/test_left.py", "--ignore-glob", "*_test.py"]},
    )
    run = project.run()
    failed = {name for name, outcome in run.outcomes.items() if outcome != "passed"}
    assert failed == {f"test_{name.replace('/', '_')}" for name in visible}


EQUAL_IDS = """
@pytest.mark.parametrize("variant", ["uncased", "base-uncased"])
@pytest.mark.parametrize("model", ["bert-base", "bert"])
def test_model(model, variant):
    print(model, variant, file=open("log", "a"))
    assert (model, variant) != ("bert-base", "uncased")
"""


@pytest.mark.oldest_pytest
def test_items_with_equal_ids_each_run_and_last_failed_forgets_none(project):
    project.write("test_it.py", MARKED + EQUAL_IDS)
    assert counts(project.run(EMULATE)) == "1 failed, 3 passed"
    assert len(set(lines(project, "log"))) == len(lines(project, "log")) == 4
    project.manifest(it={"pytest": "test_it.py", "gpus": 1})
    assert [project.run(EMULATE, *args).status for args in ([], ["--lf"])] == [1, 1]


def test_an_item_that_a_hook_adds_under_an_equal_id_runs_too(project):
    project.write(
        "cases/conftest.py",
        """
        import pytest
        def pytest_collection_modifyitems(items):
            items.insert(0, pytest.Function.from_parent(items[0].parent, name="test_a", callobj=lambda: 1 / 0))
        """,
    )
    project.write("cases/test_it.py", "def test_a(): pass")
    project.manifest(it={"pytest": "cases"})
    assert counts(project.run("--rocm-cases")) == "1 failed, 1 passed"


@pytest.mark.parametrize(
    ("source", "args", "name"),
    [
        ("@pytest.mark.parametrize('root', range(WORLD))\ndef test_b(root): pass", ["-n1", "-k_b"], "test_b[1]"),
        ("if WORLD > 1:\n    class TestMore:\n        def test_b(self): pass", [], "TestMore::test_b"),
        ("@pytest.mark.parametrize('peer', range(1, WORLD))\ndef test_b(peer): pass", [], "test_b[1]"),
    ],
)
def test_a_marked_test_that_only_the_ranks_collect_is_a_failure(project, source, args, name):
    project.use_plugins("xdist.plugin")
    head = "import os, pytest\npytestmark = pytest.mark.rocm(gpus=2, launcher='mpirun')\ndef test_a(): pass\n"
    project.write("test_it.py", f"{head}WORLD = int(os.environ.get('WORLD_SIZE', 1))\n{source}")
    run = project.run(EMULATE, *args)
    assert (run.status, f"the ranks collected test_it.py::{name}, which this pytest did not" in run.out) == (1, True)


def test_all_launches_order_a_set_alike_and_the_repeat_command_does_too(project, monkeypatch):
    monkeypatch.delenv("PYTHONHASHSEED", raising=False)
    project.write(
        "test_it.py",
        """
        import pytest
        @pytest.mark.rocm(isolate=True)
        @pytest.mark.parametrize("cfg", {(name, 1) for name in "abcd"})
        def test_a(cfg):
            print(cfg[0], file=open("log", "a"))
            assert cfg[0] != "c"
        """,
    )
    run = project.run(EMULATE)
    assert (counts(run), lines(project, "log")) == ("1 failed, 3 passed", list("abcd"))
    repeat = shlex.split(re.search(r"pytest ('?test_it.py::.*)", run.out)[1])
    assert counts(project.run(*repeat)) == "1 failed"


def test_marks_of_parameters_from_a_set_stay_with_their_values(project):
    project.write(
        "test_it.py",
        """
        import pytest
        pytestmark = pytest.mark.rocm(gpus=1)
        CASES = {(name, 1) for name in "abcdefghijkl"}
        PARAMETERS = [pytest.param(cfg, marks=pytest.mark.skipif(cfg[0] < "g", reason="no")) for cfg in CASES]
        @pytest.mark.parametrize("cfg", PARAMETERS)
        def test_a(cfg):
            print(cfg[0], file=open("log", "a"))
        """,
    )
    project.setenv("PYTHONHASHSEED", "random")
    run = project.run(EMULATE)
    assert (counts(run), lines(project, "log")) == ("6 passed, 6 skipped", list("ghijkl"))


def test_ranks_draw_the_same_tests_but_not_the_same_numbers(project):
    project.setenv("PYTHONHASHSEED", "77")
    source = """
        import os, random, pytest
        pytestmark = pytest.mark.rocm(gpus=2, launcher="mpirun")
        @pytest.mark.parametrize("n", [random.randrange(10**9)])
        def test_a(n):
            print(random.random(), file=open("log", "a"))
            assert os.environ["PYTHONHASHSEED"] != "77"
        """
    project.write("test_marked.py", source)
    project.write("cases.py", source)
    project.manifest(it={"pytest": "cases.py", **TWO_RANKS})
    run = project.run(EMULATE, "--rocm-cases")
    assert (counts(run), len(set(lines(project, "log")))) == ("2 failed", 4)
    assert "PYTHONHASHSEED=77 pytest 'test_marked.py::test_a[" in run.out


def test_hypothesis_and_pytest_randomly_do_the_same_in_every_rank(project):
    project.install_plugin("hypothesis")
    project.install_plugin("pytest-randomly")
    project.use_plugins("_hypothesis_pytestplugin", "pytest_randomly")
    project.write("conftest.py", "import pytest_randomly\npytest_randomly.entrypoint_reseeds = []  # DeepSpeed is slow")
    source = """
        import os, pytest
        from hypothesis import given, settings, strategies
        pytestmark = pytest.mark.rocm(gpus=2, launcher="mpirun")
        @pytest.mark.parametrize("n", range(3))
        @settings(deadline=None, max_examples=8)
        @given(x=strategies.integers())
        def test_a(n, x):
            print(n, x, file=open(f"{__name__}-{os.environ['RANK']}", "a"))
        """
    project.write("test_marked.py", source)
    project.write("cases.py", source)
    project.manifest(it={"pytest": "cases.py", **TWO_RANKS})
    assert counts(project.run(EMULATE)) == "4 passed"
    for name in ("test_marked", "cases"):
        assert (project.path / f"{name}-0").read_text() == (project.path / f"{name}-1").read_text()


@pytest.mark.oldest_pytest
@pytest.mark.parametrize("more", [[], ["--rocm-cases", "-n1"]])
def test_typed_options_reach_suites(project, more):
    project.use_plugins("xdist.plugin")
    project.write(
        "conftest.py",
        """
        def pytest_addoption(parser):
            parser.addoption("--experimental", action="store_true")
            parser.addoption("--offset", type=int)
            parser.addoption("--sizes", nargs="+")
            parser.addoption("--config-path")
            parser.addoption("--title", default="unset")
            parser.addoption("-E", action="append")
            parser.getgroup("reporting").addoption("--grouped", action="store_true")
        """,
    )
    project.write("data.json", "{}")
    project.write(
        "deep/cases.py",
        """
        import os, warnings, pytest
        def test_options(pytestconfig):
            option = pytestconfig.getoption
            assert (option("experimental"), option("offset"), option("sizes")) == (True, -1, ["1", "2"])
            assert (option("title"), option("-E"), option("grouped")) == ("", ["a=b", "c d"], True)
            assert os.path.exists(option("config_path"))
            assert pytestconfig.getini("xfail_strict")
        def test_warning(): warnings.warn("old", FutureWarning)
        @pytest.mark.xfail
        def test_expected(): assert 0
        """,
    )
    project.write("apart/pytest.ini", "[pytest]")
    project.write("apart/cases.py", "def test_a(): pass")
    project.manifest(it={"pytest": "deep/cases.py", "cwd": "deep"}, apart={"pytest": "apart/cases.py"})
    own = ["--experimental", "--offset", "-1", "--sizes", "1", "2", "--config-path", "data.json", "--title", ""]
    pytests = ["-Werror::FutureWarning", "--runxfail", "-o", "xfail_strict=true"]
    run = project.run(*own, "-E", "a=b", "-vv", "-E", "c d", "--grouped", *pytests, *more)
    cases = {name: outcome for name, outcome in run.outcomes.items() if "::" in name}
    assert cases == {
        "it::test_options": "passed",
        "it::test_warning": "failed",
        "it::test_expected": "failed",
        "apart::test_a": "passed",
    }


@pytest.mark.oldest_pytest
def test_phase_hooks_run_only_in_the_ranks_and_reporting_hooks_here_too(project):
    project.write(
        "conftest.py",
        """
        import os, pytest
        def note(what):
            print(what, "rank" if "ORTROCM_DEVICES" in os.environ else "controller", file=open("log", "a"))
        def pytest_runtest_setup(item):
            note("setup")
            if "ORTROCM_DEVICES" not in os.environ:
                pytest.skip("not under a launcher")
        @pytest.hookimpl(tryfirst=True)
        def pytest_runtest_call(item):
            if getattr(item.cls, "spawns", False):
                getattr(item.cls(), item.name)()
                item.runtest = lambda: None
        @pytest.hookimpl(hookwrapper=True)
        def pytest_runtest_teardown(item):
            yield
            note("teardown")
        def pytest_runtest_logreport(report):
            if report.failed and "ORTROCM_DEVICES" not in os.environ:
                note("reported")
        """,
    )
    source = (
        MARKED + "class TestA:\n    spawns = True\n    def test_a(self): print('ran', file=open('log', 'a')); 1 / 0"
    )
    project.write("test_it.py", source)
    project.write("cases.py", source)
    project.manifest(it={"pytest": "cases.py", "gpus": 1})
    assert counts(project.run(EMULATE)) == "2 failed"
    assert lines(project, "log") == sorted(2 * ["setup rank", "ran", "teardown rank", "reported controller"])


def test_a_protocol_hook_that_runs_the_test_itself_does_so_in_the_rank(project):
    project.write(
        "conftest.py",
        """
        from _pytest.runner import runtestprotocol
        def pytest_runtest_protocol(item, nextitem):
            item.ihook.pytest_runtest_logstart(nodeid=item.nodeid, location=item.location)
            runtestprotocol(item, nextitem=nextitem)
            item.ihook.pytest_runtest_logfinish(nodeid=item.nodeid, location=item.location)
            return True
        """,
    )
    project.write("test_it.py", MARKED + "def test_a(): print(os.environ['RANK'], file=open('log', 'a')); 1 / 0")
    assert (counts(project.run(EMULATE)), lines(project, "log")) == ("1 failed", ["0"])


def test_pytest_mpi_does_not_skip_in_the_controller(project):
    need_modules("mpi4py")
    use_installed(project, "pytest-mpi", "pytest_mpi")
    project.write(
        "test_it.py",
        """
        import pytest
        pytestmark = [pytest.mark.rocm(gpus=0, ranks=2, launcher="mpirun"), pytest.mark.mpi(min_size=2)]
        def test_passes(): pass
        def test_fails(): assert False
        """,
    )
    assert project.run("--with-mpi").outcomes == {"test_passes": "passed", "test_fails": "failed"}


@pytest.mark.parametrize("more", [[], ["--rocm-cases"]])
def test_hooks_may_take_every_item_for_a_function(project, more):
    project.write(
        "conftest.py",
        """
        import inspect, pytest
        def look(item):
            item.cls, item.instance, item.module.__name__, item.module.__file__, item.function.__doc__, item.obj
            item.originalname, item.funcargs, "db" in item.fixturenames, item.fixturenames + ["db"]
            item._fixtureinfo.argnames, item._fixtureinfo.name2fixturedefs, inspect.signature(item.function)
        def pytest_collection_modifyitems(items):
            for item in items:
                look(item)
                item.fixturenames.append("tmp_path")
        pytest_runtest_setup = pytest_runtest_teardown = lambda item: look(item)
        """,
    )
    project.write("cases.py", FAILS)
    project.manifest(cases={"pytest": "cases.py"}, command={"command": ["true"]})
    assert counts(project.run(*more)) == "1 failed, 1 passed"


FLAKY = """
import os, pytest
def test_flaky():
    print("try", file=open(__name__, "a"))
    assert len(open(__name__).readlines()) > 1
@pytest.fixture
def only_once():
    open(f"{__name__}.used", "x")
def test_broken(only_once): assert 0
"""


@pytest.mark.parametrize("more", [[], ["--rocm-cases"]])
def test_pytest_retry_retries_with_a_new_launch(project, more):
    use_installed(project, "pytest-retry", "pytest_retry.retry_plugin")
    project.write("test_marked.py", FLAKY + "pytestmark = pytest.mark.rocm(gpus=0)")
    project.write("cases.py", FLAKY)
    project.manifest(it={"pytest": "cases.py"}, command={"command": ["false"]})
    run = project.run("--retries=1", *more)
    assert counts(run).startswith("3 failed, 2 passed" if more else "3 failed, 1 passed")
    assert lines(project, "test_marked") == lines(project, "cases") == ["try", "try"]


@pytest.mark.parametrize("more", [[], ["--rocm-cases"]])
def test_pytest_flakefinder_repeats_each_test_as_often_as_asked(project, more):
    use_installed(project, "pytest-flakefinder", "pytest_flakefinder")
    source = """
        import pytest, unittest
        pytestmark = pytest.mark.rocm(gpus=0)
        def test_a(): print(__name__, "a", file=open("log", "a"))
        class TestB(unittest.TestCase):
            def test_b(self): print(__name__, "b", file=open("log", "a"))
        """
    project.write("test_marked.py", source)
    project.write("cases.py", source)
    project.manifest(it={"pytest": "cases.py"}, command={"command": ["sh", "-c", "echo command >> log"]})
    assert project.run("--flake-finder", "--flake-runs=2", *more).status == 0
    assert lines(project, "log") == sorted(2 * ["cases a", "cases b", "test_marked a", "test_marked b", "command"])


def test_pytest_forked_and_pytest_repeat(project):
    project.install_plugin("pytest-forked")
    project.install_plugin("pytest-repeat")
    project.use_plugins("pytest_forked", "pytest_repeat")
    source = """
        import pytest
        pytestmark = pytest.mark.rocm(gpus=0)
        SEEN = []
        def test_a():
            SEEN.append(1)
            print(__name__, len(SEEN), file=open("log", "a"))
        """
    project.write("test_marked.py", source)
    project.write("cases.py", source)
    project.manifest(it={"pytest": "cases.py"})
    assert counts(project.run("--forked", "--count=2")) == "3 passed"
    assert lines(project, "log") == sorted(2 * ["cases 1", "test_marked 1"])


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
