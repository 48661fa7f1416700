"""``--rocm-report``: the JSON, the copied logs, the secrets, and the page in headless Chromium."""

import copy
import json
import math
import os
import re
import shutil
from dataclasses import asdict
from pathlib import Path

import pytest
from chromium import Browser

from pytest_ortrocm.errors import InputError
from pytest_ortrocm.model.curve import Curve
from pytest_ortrocm.model.result import Case, LaunchRecord, Problem, Result
from pytest_ortrocm.report import logcopy
from pytest_ortrocm.report.document import write_report

T0 = 1_700_000_000.0
SECRET = "s3cr3t-Value/42"


def launch(folder, start, end, devices=(), nodes=(), logs=None):
    folder.mkdir(exist_ok=True)
    for name, content in (logs or {}).items():
        (folder / name).write_bytes(content if isinstance(content, bytes) else content.encode())
    return LaunchRecord(T0 + start, T0 + end, list(devices), False, str(folder), list(nodes))


def item(name, outcome="passed", message="", file="suites.toml", **result):
    facts = {"id": f"{file}::{name}", "name": name, "outcome": outcome, "message": message}
    return {**facts, "launcher": "mpirun", "gpus": 2, "ranks": 2, **asdict(Result(**result))}


def run_of(*items, interrupted=False):
    gpus = [{"index": n, "arch": "gfx90a", "sku": "MI210_64G", "vram": None, "group": "0"} for n in range(3)]
    return {
        "started": T0,
        "duration": 10.0,
        "interrupted": interrupted,
        "machine": {"host": "box", "backend": "rocm", "emulated": False, "sku": "MI210_64G", "gpus": gpus},
        "summary": {"gpu_utilisation": 0.5, "wall_seconds": 10.0, "serial_seconds": 16.0},
        "items": list(items),
    }


def write(folder, *items, environ=None, **changes):
    write_report(folder, run_of(*items, **changes), environ or {})
    return json.loads((folder / "report.json").read_text(), parse_constant=pytest.fail)


@pytest.fixture
def out(tmp_path):
    return tmp_path / "report"


def test_no_file_holds_a_secret(tmp_path, out):
    coloured = f"{SECRET[:5]}\x1b[31m{SECRET[5:]}"
    case = Case(SECRET, "failed", SECRET, coloured, sections=[("out", SECRET)], properties=[("p", {SECRET: SECRET})])
    record = launch(tmp_path / "a", 0, 1, logs={"launcher.log": f"token {SECRET}"})
    failed = item(SECRET, "failed", SECRET, cases=[case], launches=[record])
    document = write(out, failed, environ={"A_TOKEN": SECRET, "B_TOKEN": "failed"})
    files = [path for path in out.rglob("*") if path.is_file()]
    assert len(files) == 3
    for path in files:
        assert "***" in path.read_text()
        assert "s3cr3" not in path.read_text() + str(path)
    assert document["counts"]["cases"]["failed"] == 1


def test_json_is_versioned_counted_and_strict(tmp_path, out):
    cases = [
        Case("a\udc80", "passed", properties=[("loss", math.nan), ("n", 3), ("at", Path("x"))]),
        Case("b", "notrun"),
    ]
    run = run_of(item("one", "failed", cases=cases), item("two", "skipped"), interrupted=True)
    before = copy.deepcopy(run)
    write_report(out, run, {})
    document = json.loads((out / "report.json").read_text(), parse_constant=pytest.fail)
    assert (document["format"], document["version"], document["interrupted"]) == ("pytest-ortrocm-report", 1, True)
    assert {k: n for k, n in document["counts"]["items"].items() if n} == {"failed": 1, "skipped": 1}
    assert {k: n for k, n in document["counts"]["cases"].items() if n} == {"passed": 1, "notrun": 1}
    assert document["items"][0]["cases"][0]["properties"] == [["loss", "nan"], ["n", 3], ["at", "x"]]
    assert run == before


def test_every_field_is_documented(tmp_path, out):
    case = Case("a", "passed", curves=[Curve("loss", [], [], [])])
    record = launch(tmp_path / "a", 0, 1, logs={"launcher.log": "x"})
    write(out, item("one", cases=[case], problems=[Problem("p")], launches=[record]))
    fields = set(re.findall(r'"(\w+)":', (out / "report.json").read_text()))
    manual = (Path(__file__).parents[2] / "docs/report.md").read_text()
    assert fields - set(re.findall(r"`(\w+)`", manual)) == set()


def test_a_shared_launch_is_copied_once_and_only_its_logs(tmp_path, out):
    source = tmp_path / "a"
    logs = {"rank-10.stdout.log": b"caf\xe9", "rank-2.stdout.log": "two", "events.jsonl": "{}"}
    late, early = launch(source, 0, 5, logs=logs), launch(source, 0, 2)
    (source / "link.log").symlink_to(source / "events.jsonl")
    os.mkfifo(source / "pipe.log")
    gone = LaunchRecord(T0 + 6, T0 + 7, [], False, str(tmp_path / "gone"))
    document = write(
        out,
        item("test_a[../x]", message=f"see {source}/rank-2.stdout.log", launches=[early]),
        item("test_b", launches=[late, gone]),
    )
    [first], [second, third] = (entry["launches"] for entry in document["items"])
    assert first == second
    assert (first["logs"], first["end"], third["log_files"]) == ("logs/001-test_a-x", T0 + 5, [])
    assert [file["name"] for file in first["log_files"]] == ["rank-2.stdout.log", "rank-10.stdout.log"]
    assert [path.read_text() for path in sorted(out.glob("logs/*/*"))] == ["caf\ufffd", "two"]
    assert document["items"][0]["message"] == "see logs/001-test_a-x/rank-2.stdout.log"


def test_a_huge_log_keeps_its_ends_and_no_half_of_a_secret(tmp_path, out):
    record = launch(tmp_path / "a", 0, 1)
    with (tmp_path / "a/launcher.log").open("wb") as file:
        cuts = (logcopy.HEAD_BYTES, 2**30 - logcopy.TAIL_BYTES)
        for offset, text in [(0, "first"), *((cut - 7, SECRET) for cut in cuts), (2**30 - 4, "last")]:
            file.seek(offset)
            file.write(text.encode())
    document = write(out, item("big", launches=[record]), environ={"TOKEN": SECRET})
    assert document["items"][0]["launches"][0]["log_files"] == [
        {"name": "launcher.log", "bytes": 2**30, "truncated": True}
    ]
    text = (out / "logs/001-big/launcher.log").read_text()
    assert len(text) <= 4 * 2**20
    assert re.fullmatch(r"first\n\[.* left out \.\.\.\]\nlast", text.replace("\0", ""))
    assert (out / "report.html").stat().st_size < 100_000


def test_a_second_report_removes_only_the_logs_of_the_first(tmp_path, out):
    records = [launch(tmp_path / name, 0, 1, logs={"launcher.log": name}) for name in "abc"]
    document = write(out, item("a", launches=records[:1]), item("b", launches=records[1:2]))
    for mine in ("mine.log", "logs/001-a/mine.log"):
        (out / mine).write_text("mine")
    document["items"][0]["launches"][0]["log_files"].append({"name": "../../mine.log"})
    (out / "report.json").write_text(json.dumps(document))
    write(out, item("c", launches=records[2:]))
    left = {str(path.relative_to(out)) for path in out.rglob("*.log")}
    assert left == {"mine.log", "logs/001-a/mine.log", "logs/001-c/launcher.log"}
    assert not (out / "logs/002-b").exists()


def test_a_folder_that_cannot_be_written_is_bad_input(out):
    out.write_text("a file")
    with pytest.raises(InputError, match="cannot be written"):
        write(out)


@pytest.fixture(scope="module")
def browser(tmp_path_factory):
    program = next(filter(None, map(shutil.which, ("chromium", "chromium-browser", "google-chrome"))), None)
    if not program:
        (pytest.fail if os.environ.get("CI") else pytest.skip)("Chromium is not on PATH")
    browser = Browser(program, tmp_path_factory.mktemp("profile"))
    yield browser
    browser.close()


def test_page_shows_failures_timeline_curves_logs_and_skips(browser, tmp_path, out):
    curve = Curve("loss", [(0, 3.0), (5, 2.5), (10, None)], [(0, 3.0), (5, 2.0), (10, 1.0)], [5, 10])
    cases = [Case("test_ok", "passed"), Case("convergence", "failed", "2 steps differ", "step 5", curves=[curve])]
    shared = launch(tmp_path / "m", 1, 3)
    write(
        out,
        item("good", cases=[Case("test_x", "passed")], launches=[launch(tmp_path / "g", 0, 5, [0])]),
        item("bad", "failed", cases=cases, launches=[launch(tmp_path / "b", 5, 10, [0, 1], logs={"rank-1.log": "hi"})]),
        item("far", "failed", problems=[Problem("timed out")], launches=[launch(tmp_path / "f", 0, 1, nodes=["n1"])]),
        item("strict", "failed", "needs deepspeed"),
        item("big", "skipped", "needs 8 GPUs"),
        item("cpu", launches=[launch(tmp_path / "c", 0, 2)]),
        *(
            item(name, file="test_m.py", cases=[Case(name, "passed")], launches=[shared])
            for name in ("test_1", "test_2")
        ),
    )
    browser.open(out)
    assert browser.each("section", "e.id") == ["failures", "timeline", "curves", "suites", "skips"]
    assert browser.each("#failures .message") == ["2 steps differ", "timed out", "needs deepspeed"]
    assert browser.each(".suite", "e.dataset.name") == ["bad", "far", "strict", "good", "cpu", "test_m.py", "big"]
    rows = browser.each(".row", "[e.dataset.name, [...e.querySelectorAll('.lane')].map(l => l.innerText.split('\\n'))]")
    assert dict(rows) == {
        "GPU 0": [["good", "✕ bad"]],
        "GPU 1": [["✕ bad"]],
        "GPU 2": [[""]],
        "n1": [["✕ far"]],
        "CPU": [["cpu"], ["test_m.py"]],
    }
    [place] = browser.each(
        "[data-name='GPU 1'] .bar", "[e.offsetLeft, e.offsetWidth].map(x => x / e.parentNode.offsetWidth)"
    )
    assert place == pytest.approx([0.5, 0.5], abs=0.01)
    assert browser.each("polyline", "[e.classList[0], e.points.length]") == [["baseline", 3], ["actual", 2]]
    assert browser.each(".plot .miss", "e.tagName") == ["circle", "line"]
    assert browser.each(".skip summary span") == ["needs 8 GPUs", "big"]
    browser.choose("#words", "good")
    browser.each("[data-name='GPU 1'] .bar", "e.click()")
    assert browser.each(".suite[open]:not([hidden]) .log pre") == ["hi"]


def test_page_shows_markup_as_text_and_loads_nothing(browser, tmp_path, out):
    text = """"'></pre></script><img src=x.png><script>document.title = 'ran'</script>{{ 7 * 7 }}"""
    curves = [Curve(text, [(0, 1.0)], [], [])]
    case = Case(
        text, "failed", f"!{text}", text, 1.0, "call", text, 1, text, [(text, text)], [(text, text)], curves=curves
    )
    record = launch(tmp_path / "a", 0, 1, nodes=[text], logs={"<img src=x>.log": text})
    write(out, item(text, "failed", cases=[case], launches=[record], notes=[text]), item("s", "skipped", text))
    browser.open(out)
    assert browser.each("img, script", "e.tagName") == ["SCRIPT"]
    assert browser.each("#failures pre, .log pre") == [text, text, f"{text} = {text}", text, text]
    assert len(browser.seen("Network.requestWillBeSent")) == 1


@pytest.mark.parametrize("values", [[], [None], [0.0, 0.0], [1e308, -1e308], [5e-324, 0.0], [1.0, 1.0 + 1e-15]])
def test_page_draws_degenerate_curves(browser, out, values):
    write(out, item("a", cases=[Case("g", "passed", curves=[Curve("loss", list(enumerate(values)), [], [])])]))
    browser.open(out)
    assert not re.search("nan|inf", browser.each(".plot", "e.innerHTML")[0])


def test_a_long_curve_is_thinned_and_keeps_its_spike(browser, out):
    points = [(step, 9.0 if step == 12_345 else 1.0) for step in range(50_000)]
    write(out, item("a", cases=[Case("g", "passed", curves=[Curve("loss", points, [], [])])]))
    browser.open(out)
    [heights] = browser.each("polyline", "[...e.points].map(p => p.y)")
    assert len(heights) < 1000
    assert min(heights) < 10 < 90 < max(heights)


@pytest.mark.parametrize(("interrupted", "verdict"), [(False, "nothing ran"), (True, "interrupted")])
def test_an_empty_run_is_not_called_a_pass(browser, out, interrupted, verdict):
    write(out, interrupted=interrupted)
    browser.open(out)
    assert browser.each(".verdict") == [verdict]


@pytest.mark.parametrize("marked", [False, True])
def test_page_stays_usable_with_ten_thousand_cases(browser, tmp_path, out, marked):
    cases = [
        Case(f"test_op[{n}]", "passed") if n % 10 else Case(f"test_op[{n}]", "failed", "wrong", "trace\n" * 3000)
        for n in range(10_000)
    ]
    launches = [launch(tmp_path / "a", 0, 9, [0])]
    if marked:
        write(out, *(item(c.name, c.outcome, file="test_ops.py", cases=[c], launches=launches) for c in cases))
    else:
        write(out, item("ops", "failed", cases=cases, launches=launches))
    assert (out / "report.html").stat().st_size < 10e6
    browser.open(out)
    assert len(browser.each("#failures .case", "1")) == 50
    for field, value, matches in [("#outcome", "passed", "9,000"), ("#words", "OP[9999]", "1")]:
        browser.choose(field, value)
        assert browser.each("#matches") == [f"{matches} matching"]
    assert browser.each(".suite[open] .case:not([hidden]) .name") == ["test_op[9999]"]
    browser.evaluate("new Promise(done => requestAnimationFrame(() => setTimeout(done)))")
    assert browser.evaluate("performance.now()") < 20_000  # loading and both filters, with room for a busy machine
