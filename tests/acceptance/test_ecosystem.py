"""Beside the real pytest-xdist, pytest-timeout, pytest-rerunfailures and pytest-cov, and pytest's own options."""

import json
import re

import pytest
from harness import wait_for

OK = {"command": ["true"]}


@pytest.fixture(autouse=True)
def all_plugins(project):
    project.autoload_plugins()


def test_xdist_gives_the_same_results_from_one_capped_pool(project):
    project.code(
        "it.py",
        """
        gpu = HERE / f"gpu-{os.environ['ORTROCM_DEVICES']}"
        gpu.mkdir()
        time.sleep(0.2)
        gpu.rmdir()
        mark(gpu.name)
        """,
    )
    project.write("test_it.py", "def test_a(): pass\ndef test_b(): assert 0")
    suites = {f"s{n}": {"script": "it.py"} for n in range(8)}
    project.manifest(
        defaults={"gpus": 1}, cases={"pytest": "test_it.py"}, wide={**OK, "gpus": 4, "launcher": "direct"}, **suites
    )
    runs = [project.run("--rocm-emulate=8", "--rocm-gpus=2", "-v", *workers) for workers in ([], ["-n4"])]
    assert runs[0].outcomes == runs[1].outcomes
    assert "1 failed, 8 passed, 1 skipped" in runs[1].out
    assert "cases::test_b FAILED" in runs[1].out
    assert len(list(project.path.glob("gpu-*.mark"))) == 2


def test_pytest_timeout_sets_the_default_and_never_counts_the_wait(project):
    project.code("holder.py", "mark('held')\nawait_mark('go')")
    project.code("test_it.py", "def test_a(): forever()\ndef test_b(): pass\nif __name__ == '__main__': forever()")
    project.manifest("other", holder={"script": "../holder.py", "gpus": 1})
    project.manifest(cases={"pytest": "test_it.py"}, script={"script": "test_it.py"}, waits={**OK, "gpus": 1})
    holder = project.start("--rocm-emulate=1", "other")
    project.await_mark("held")
    started = project.start("--rocm-emulate=1", "--timeout=4", "-v", "suites.toml")
    wait_for(lambda: "cases FAILED" in started.out and "script FAILED" in started.out)
    project.mark("go")
    run = started.finish()
    assert run.message("cases::test_a") == "timed out after 4 s (case_timeout)"
    assert run.message("script") == "timed out after 4 s (timeout)"
    assert "in forever" in run.text("script")
    assert run.outcomes["cases::test_b"] == run.outcomes["waits"] == "passed"
    assert run.seconds("waits") < 4
    assert holder.finish().status == 0


def test_last_failed_and_durations(project):
    project.manifest(good={"command": ["sleep", "0.5"]}, bad={"command": ["false"]})
    first = project.run("--durations=1")
    assert first.seconds("good") >= 0.5
    assert "s call     suites.toml::good" in first.out
    assert project.run("--lf").outcomes == {"bad": "failed"}


@pytest.mark.parametrize("option", ["--collect-only", "--setup-plan", "--setup-only", "--rocm-plan"])
def test_options_that_only_look_launch_nothing(project, option):
    project.code("test_marked.py", "import pytest\n@pytest.mark.rocm(gpus=0)\ndef test_a(rank): mark('ran')")
    project.manifest(it={"command": ["touch", "ran.mark"]})
    run = project.run(option)
    assert (run.status, "test_a" in run.out, (project.path / "ran.mark").exists()) == (0, True, False)


def test_skip_and_xfail_marks_apply_before_anything_starts(project):
    project.write(
        "conftest.py",
        """
        import pytest
        from pytest import mark
        MARKS = {"a": mark.skipif("1", reason="no"), "b": mark.xfail(run=False), "d": mark.xfail(strict=True)}
        def pytest_collection_modifyitems(items):
            for item in items:
                item.add_marker(MARKS.get(item.name, pytest.mark.xfail))
        """,
    )
    touch = {"command": ["touch", "ran.mark"]}
    project.manifest(a=touch, b=touch, c={"command": ["false"]}, d=OK)
    assert "1 failed, 1 skipped, 2 xfailed" in project.run().out
    assert not (project.path / "ran.mark").exists()


@pytest.mark.parametrize("more", [[], ["-x"], ["-n2"]])
def test_a_rerun_is_a_new_launch(project, more):
    flaky = """
        import pytest
        def flaky(name):
            with open(HERE / name, "a+") as tries:
                print(os.getpid(), file=tries, flush=True)
                assert len(set((HERE / name).read_text().split())) == 2
        """
    project.code("test_it.py", flaky + "def test_a(): flaky('suite')")
    project.code(
        "test_marked.py",
        flaky + "pytestmark = pytest.mark.rocm\n        def test_b(): flaky('marked')\n        def test_c(): pass",
    )
    project.manifest(it={"pytest": "test_it.py", "gpus": 1})
    run = project.run("--rocm-emulate=1", "--reruns=2", *more)
    assert "3 passed, 2 rerun" in run.out
    assert run.outcomes == dict.fromkeys(["it", "it::test_a", "test_b", "test_c"], "passed")


@pytest.mark.parametrize("more", [[], ["--rocm-cold"], ["-n2"]])
def test_coverage_is_combined_over_the_ranks(project, more):
    project.write(
        "lib/__init__.py",
        """
        def pick(rank):
            if rank:
                return 1
            return 0
        def other():
            return 2
        def unused():
            return 3
        """,
    )
    project.write("test_it.py", "import lib\ndef test_a(rank): assert lib.pick(rank) == rank")
    project.write("it.py", "import lib; lib.other()")
    project.manifest(
        defaults={"preload": ["lib"]},
        cases={"pytest": "test_it.py", "launcher": "mpirun", "ranks": 2},
        script={"script": "it.py"},
    )
    run = project.run("--cov=lib", "--cov-report=json", *more)
    assert (run.status, "ran cold" in run.out) == (0, False)
    assert json.loads((project.path / "coverage.json").read_text())["files"]["lib/__init__.py"]["missing_lines"] == [9]


def test_every_item_runs_in_exactly_one_shard(project):
    project.write("test_plain.py", "def test_a(): pass\ndef test_b(): pass")
    project.manifest(defaults={"gpus": 1}, long={"command": ["sleep", "1.5"]}, **{f"s{n}": OK for n in range(4)})

    def shards(*args):
        runs = [project.run("--rocm-emulate=2", f"--rocm-shard={n}/2", *args) for n in (1, 2)]
        assert sorted(name for run in runs for name in run.outcomes) == [
            "long",
            "s0",
            "s1",
            "s2",
            "s3",
            "test_a",
            "test_b",
        ]
        return [list(run.outcomes) for run in runs]

    assert [len(shard) for shard in shards("--rocm-durations=d.json", "--rocm-write-durations=new.json")] == [4, 3]
    assert not (project.path / "d.json").exists()
    assert shards("--rocm-durations=new.json")[0] == ["long"]
    assert project.run("--rocm-shard=9/9", "--rocm-durations=d.json").status == 0
    project.run("--rocm-durations=d.json", "-k", "test_a")
    assert list(json.loads((project.path / "d.json").read_text())["items"]) == ["test_plain.py::test_a"]


@pytest.mark.parametrize(("option", "outcome"), [("--only-rerun", "2 passed, 2 rerun"), ("--rerun-except", "2 failed")])
def test_filters_of_reruns_see_the_ranks_exception(project, option, outcome):
    code = "def test_a():\n    again = os.path.exists(f'{__name__}.mark')\n    mark(__name__)\n    assert again"
    project.code("test_it.py", code)
    project.code("test_marked.py", f"import pytest\n@pytest.mark.rocm(gpus=0)\n{code}")
    project.manifest(it={"pytest": "test_it.py"})
    run = project.run("--reruns=1", f"{option}=^AssertionError")
    assert (f"= {outcome} in" in run.out, "direct cause" in run.out) == (True, False)


def test_rerunning_the_last_test_does_not_clear_a_crash_that_an_earlier_one_caused(project):
    project.code(
        "test_it.py",
        """
        import atexit, pytest
        pytestmark = pytest.mark.rocm(gpus=0)
        def test_a(): atexit.register(os.abort)
        def test_b(): pass
        """,
    )
    run = project.run("--reruns=1")
    assert "1 failed, 1 passed" in run.out
    assert "The launch ran 1 earlier test, and any may be the cause" in run.out


def test_a_suites_own_coverage_limit_fails_it(project):
    project.write("test_it.py", "def test_a(): pass\ndef unused():\n    pass")
    suites = {f"over{n}": {"args": ["--cov=.", f"--cov-fail-under={n}"]} for n in (1, 100)}
    project.manifest(defaults={"pytest": "test_it.py"}, **suites)
    run = project.run("--rocm-jobs=1")
    assert (run.outcomes["over1"], "a plugin failed the session" in run.message("over100")) == ("passed", True)


def test_one_passing_case_does_not_take_its_suite_off_the_last_failed(project):
    project.write("test_it.py", "def test_good(): pass\ndef test_bad(): assert 0")
    project.manifest(it={"pytest": "test_it.py"}, other={"command": ["false"]})
    assert [project.run(*args).status for args in ([], ["suites.toml::it::test_good"])] == [1, 0]
    assert "= 2 failed" in project.run("--lf").out


@pytest.mark.parametrize("option", ["--rocm-durations", "--rocm-write-durations"])
def test_a_file_that_holds_no_durations_is_left_alone(project, option):
    project.manifest(it=OK)
    other = project.write("package.json", '{"mine": 1}')
    run = project.run(f"{option}=package.json")
    assert (run.status, "It was left as it is" in run.out, other.read_text()) == (0, True, '{"mine": 1}')


@pytest.mark.parametrize("workers", ["-n0", "-n2"])
def test_secrets_of_manifests_and_markers_reach_no_output(project, workers):
    project.write(
        "test_it.py",
        """
        import os, pytest
        @pytest.mark.parametrize("name", [os.environ["DB_PASSWORD"]])
        def test_a(name): print(os.environ["HUB_KEY"]); assert 0
        """,
    )
    marker = "@pytest.mark.rocm(gpus=0, env={'MY_TOKEN': 'marked' + 'hush'})"
    project.write("test_marked.py", f"import os, pytest\n{marker}\ndef test_b(): print(os.environ['MY_TOKEN']); 1 / 0")
    project.manifest(
        it={"pytest": "test_it.py", "env": {"HUB_KEY": "{hub}", "DB_PASSWORD": "literalhush"}},
        other={"command": ["sh", "-c", "echo $0; false", "{token}"]},
        tables='[vars]\nhub = ""\ntoken = "defaulthush"',
    )
    run = project.run(workers, "--rocm-var=hub=givenhush", "--rocm-report=report")
    files = [run.junit, *(path for path in (project.path / "report").rglob("*") if path.is_file())]
    assert "= 3 failed" in run.out
    assert re.findall(r"\w+hush", run.out + "".join(path.read_text() for path in files)) == []
