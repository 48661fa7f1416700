"""The manual's examples run, and it names what exists."""

import re

import pytest
from harness import ROOT, need_modules

from pytest_ortrocm.cli import COMMANDS
from pytest_ortrocm.plugin import options
from pytest_ortrocm.spec.suite import REQUIREMENT_KEYS, SUITE_KEYS

PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]


@pytest.mark.parametrize(("page", "passed"), [("README.md", 2), ("docs/manifest.md", 1), ("docs/markers.md", 2)])
def test_the_examples_that_start_with_a_file_name_pass(project, page, passed):
    need_modules("torch", "mpi4py")
    for name, body in re.findall(r"^```\w+\n# (\S+\.\w+)\n(.*?)^```", (ROOT / page).read_text(), re.M | re.S):
        project.write(name, body)
    assert f"= {passed} passed in" in project.run("--rocm-emulate=4", "--rocm-strict").out


@pytest.mark.parametrize(
    ("page", "names"),
    [
        ("options", [f"`{options.flag(name)}" for name in options.OPTIONS if options.OPTIONS[name].flag]),
        ("options", [f"`rocm_{name}`" for name, option in options.OPTIONS.items() if option.ini]),
        ("options", [f"`ortrocm {name}" for name in COMMANDS]),
        ("manifest", [f"`{key}`" for key in SUITE_KEYS]),
        ("markers", [f"`{key}`" for key in REQUIREMENT_KEYS]),
    ],
)
def test_everything_is_documented(page, names):
    text = (ROOT / f"docs/{page}.md").read_text()
    assert [name for name in names if name not in text] == []


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links_and_options_exist(page):
    text = page.read_text()
    assert set(re.findall(r"--rocm-[a-z-]+", text)) <= set(map(options.flag, options.OPTIONS))
    for file, anchor in re.findall(r"\]\((?!https?:)([^)#]*)#?([^)]*)\)", text):
        target = page.parent / file if file else page
        assert target.exists()
        if anchor:
            headings = re.findall(r"^#+ (.*)", target.read_text(), re.M)
            assert anchor in [re.sub(r"[^\w -]", "", heading).lower().replace(" ", "-") for heading in headings]
