"""Running one project in several ways, with plain pytest as the oracle.

``corpus`` has projects that were written by hand, and ``generator`` makes one from a seed.
"""

import json
import shutil
import textwrap
import xml.etree.ElementTree as ET
from collections import Counter, defaultdict
from dataclasses import dataclass, field
from pathlib import Path


@dataclass
class Sample:
    """A project whose tests are in the folder ``cases``. Each test calls ``probe.ran()``."""

    files: dict[str, str]
    ini: list[str] = field(default_factory=list)
    args: list[str] = field(default_factory=list)
    selection: list[str] = field(default_factory=list)  # -k and -m, which a whole suite has in its own args
    workers: int = 2  # 1 if its tests depend on each other
    stops: bool = False  # its session ends early, so which tests ran depends on their order


@dataclass(frozen=True)
class Way:
    form: str  # plain, marked, suite or cases
    warm: bool = False
    xdist: bool = False
    ranks: int = 1

    def __str__(self):
        heat = "warm" if self.warm else "cold"
        return f"{self.form}-{heat}-{self.ranks}-{'xdist' if self.xdist else 'alone'}"


PLAIN = Way("plain")
FORMS = ("marked", "suite", "cases")


@dataclass
class Seen:
    """What a run made of a sample."""

    status: int
    phases: dict[str, set[str]]  # by test: such as "passed" and "teardown failed"
    outcomes: dict[str, str]  # by test: its worst in the JUnit file
    shared_errors: set[str]  # the fixtures of several tests whose teardown failed; "tolerated" if an xfail hid one
    runs: Counter  # how often each test's body ran
    leased: set[bool]


def compare(project, sample, ways):
    """Returns what plain pytest made of the sample."""
    plain = _run(project, sample, PLAIN)
    assert plain.status in (0, 1, 2, 5), "the sample itself is broken"
    ended_early = sample.stops or plain.status > 1
    for way in ways:
        expected = _comparable(plain, way, ended_early)
        seen = _run(project, sample, way)
        found = _comparable(seen, way, ended_early)
        keys = sorted(key for key in {*expected, *found} if expected.get(key) != found.get(key))
        differences = [f"{key}: {found.get(key)}, but plain pytest has {expected.get(key)}" for key in keys]
        assert not differences, "\n".join([str(way), *differences])
        if "tolerated" not in plain.shared_errors | seen.shared_errors and not ended_early and way.form != "suite":
            assert seen.shared_errors == plain.shared_errors, f"{way}: {seen.shared_errors ^ plain.shared_errors}"
        assert seen.leased <= {True}, f"{way}: a test ran without a lease"
    return plain


def _comparable(seen, way, ended_early):
    if ended_early:
        return {"passed": seen.status == 0}
    facts = {"exit status": seen.status, **{f"runs of {name}": number for name, number in seen.runs.items()}}
    if way.form == "suite":
        return facts | seen.outcomes
    return facts | seen.phases


def _run(project, sample, way):
    folder = project.path / str(way)
    args = _write(project, sample, way)
    project.use_plugins("xdist.plugin") if way.xdist else project.use_plugins()
    if way == PLAIN:
        project.setenv("PYTEST_PLUGINS", "")
    run = project.run("-p", "probe", *args, cwd=folder)
    assert "ran cold" not in run.out
    phases, shared_errors = _phases(_records(folder / "reports.log"))
    runs = _records(folder / "runs.log")
    counted = Counter(name for name, _ in runs)
    return Seen(run.status, phases, _outcomes(run.junit), shared_errors, counted, {leased for _, leased in runs})


def _write(project, sample, way):
    """Write the project as this way wants it, and return pytest's arguments."""
    needs = {
        "gpus": way.ranks,
        "launcher": "mpirun" if way.ranks > 1 else "direct",
        "preload": ["decimal"] if way.warm else [],
    }
    keys = ", ".join(f"{key}={value!r}" for key, value in needs.items())
    for name, text in sample.files.items():
        source = textwrap.dedent(text)
        if way.form == "marked" and Path(name).match("test_*.py"):
            source += f"\nimport pytest\npytestmark = [*globals().get('pytestmark', []), pytest.mark.rocm({keys})]\n"
        project.write(f"{way}/{name}", source)
    project.write(f"{way}/pytest.ini", "\n".join(["[pytest]", *sample.ini, ""]))
    shutil.copy(Path(__file__).with_name("probe.py"), project.path / str(way))

    args = [*sample.args]
    if way.form == "suite":
        project.manifest(str(way), it={"pytest": "cases", "args": sample.selection, **needs})
    else:
        args += sample.selection
    if way.form == "cases":
        project.manifest(str(way), it={"pytest": "cases", **needs})
        args.append("--rocm-cases")
    if way.form == "marked":
        args.append(f"--rocm-default={keys}")  # for doctests and the like, which can have no marker
    if way.xdist:
        args.append(f"-n{sample.workers}")
    return args if way == PLAIN else [*args, "--rocm-emulate=4"]


def _records(path):
    return [json.loads(line) for line in path.read_text().splitlines()] if path.exists() else []


def _phases(reports):
    phases = defaultdict(set)
    shared_errors = set()
    for nodeid, what, errors in reports:
        name = nodeid.removeprefix("cases/").removeprefix("suites.toml::it::")
        shared_errors.update(errors)
        if what:
            phases[name].add(what)
    for seen in phases.values():
        if "subtest failed" in seen:  # we report a test with its subtests as one
            seen -= {"subtest failed", "passed", "skipped", "xfailed", "xpassed"}
            seen.add("call failed")
    return dict(phases), shared_errors


def _outcomes(junit):
    found = defaultdict(set)
    for case in ET.parse(junit).iter("testcase") if junit.exists() else ():
        name = f"{case.get('classname')}.{case.get('name')}".lstrip(".")
        if name == "suites.toml.it":
            continue
        name = name.removeprefix("cases.").removeprefix("suites.toml.it.").replace("/", ".").replace(".py", "")
        for child in case:
            if child.tag in ("failure", "error"):
                found[name].add("failed")
            elif child.tag == "skipped":
                found[name].add("xfailed" if child.get("type") == "pytest.xfail" else "skipped")
        found[name].add("passed")
    return {name: next(word for word in _WORST_FIRST if word in words) for name, words in found.items()}


_WORST_FIRST = ("failed", "xfailed", "skipped", "passed")
