"""What a real run hands to the gates, to the report's page and to a CI service."""

import re

import chromium
import pytest

MIXED = """
import pytest

@pytest.mark.rocm(gpus=1)
def test_marked():
    pass

def test_plain():
    assert 1 == 2
"""


@pytest.fixture(scope="module")
def browser(tmp_path_factory):
    yield from chromium.started(tmp_path_factory.mktemp("profile"))


@pytest.mark.parametrize("gpus", [1, 2])
def test_a_gate_does_not_pass_on_another_suites_file(project, gpus):
    project.write("base.csv", "step,loss\n1,2.0\n")
    defaults = {"gpus": 1, "gates": {"convergence": {"actual": "loss.csv", "baseline": "base.csv"}}}
    project.manifest(defaults=defaults, fp32={"command": ["cp", "base.csv", "loss.csv"]}, fp16={"command": ["true"]})
    outcomes = project.run(f"--rocm-emulate={gpus}").outcomes
    assert (outcomes["fp32::convergence"], outcomes["fp16::convergence"]) == ("passed", "failed")


def test_an_unmarked_failure_makes_the_page_red(project, browser):
    project.write("test_a.py", MIXED)
    project.run("--rocm-emulate=1", "--rocm-report=report")
    browser.open(project.path / "report")
    assert (browser.each(".verdict"), browser.each("#failures .name")) == (["failed"], ["test_a.py::test_plain"])


@pytest.mark.parametrize(
    ("file", "text", "cause"),
    [("suites.toml", "[suites.a]\ncommand = ['true']\ngpu = 1\n", "'gpu'"), ("test_a.py", "import nowhere", "nowhere")],
)
def test_an_error_in_collection_is_on_the_page(project, browser, file, text, cause):
    project.write(file, text)
    project.run("--rocm-report=report")
    browser.open(project.path / "report")
    assert browser.each(".verdict") == ["failed"]
    assert cause in browser.each("#failures")[0]


def test_github_gets_our_commands_and_none_from_a_rank(project):
    summary = project.path / "summary.md"
    project.setenv("GITHUB_ACTIONS", "true")
    project.setenv("GITHUB_WORKSPACE", str(project.path))
    project.setenv("GITHUB_STEP_SUMMARY", str(summary))
    project.write("loud.py", "print('::add-mask::a\\n##[group]b')\nraise SystemExit(1)\n")
    project.manifest(loud={"script": "loud.py"}, big={"script": "loud.py", "gpus": 8, "launcher": "mpirun"})

    def commands(*options):
        return re.findall(r"^\s*::[a-z-]+|##\[", project.run("--rocm-emulate=1", *options).out, re.M)

    assert commands("--rocm-no-ci-summary") == []
    assert not summary.exists()
    assert [command.strip() for command in commands()] == ["::error"]
    assert "Skipped for want of GPUs" in summary.read_text()
