"""``--rocm-report``: report.json, the copied logs, and the secrets in them."""

import copy
import json
import math
import os
import re
from pathlib import Path

import pytest
from runs import T0, case, curve, item, launch, problem, run_of, write

from pytest_ortrocm.errors import InputError
from pytest_ortrocm.report import logcopy
from pytest_ortrocm.report.document import write_report

SECRET = "s3cr3t-Value/42"


@pytest.fixture
def out(tmp_path):
    return tmp_path / "report"


def test_no_file_holds_a_secret(tmp_path, out):
    coloured = f"{SECRET[:5]}\x1b[31m{SECRET[5:]}"
    one = case(SECRET, "failed", SECRET, coloured, sections=[("out", SECRET)], properties=[("p", {SECRET: SECRET})])
    record = launch(tmp_path / "a", 0, 1, logs={"launcher.log": f"token {SECRET}"})
    failed = item(SECRET, "failed", SECRET, cases=[one], launches=[record])
    document = write(out, failed, environ={"A_TOKEN": SECRET, "B_TOKEN": "failed"})
    files = [path for path in out.rglob("*") if path.is_file()]
    assert len(files) == 3
    for path in files:
        assert "***" in path.read_text()
        assert "s3cr3" not in path.read_text() + str(path)
    assert document["counts"]["cases"]["failed"] == 1


def test_json_is_versioned_counted_and_strict(tmp_path, out):
    cases = [
        case("a\udc80", "passed", properties=[("loss", math.nan), ("n", 3), ("at", Path("x"))]),
        case("b", "notrun"),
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
    one = case("a", "passed", curves=[curve("loss", [], [], [])])
    record = launch(tmp_path / "a", 0, 1, logs={"launcher.log": "x"})
    failure = {"id": "a.py::b", "message": "m", "detail": "", "file": None, "line": None, "repeat": ""}
    fields = {"other_failures": [failure], "set_aside": [{"index": 0, "reason": "r"}]}
    write(out, item("one", cases=[one], problems=[problem("p")], launches=[record]), **fields)
    fields = set(re.findall(r'"(\w+)":', (out / "report.json").read_text()))
    manual = (Path(__file__).parents[2] / "docs/report.md").read_text()
    assert fields - set(re.findall(r"`(\w+)`", manual)) == set()


def test_a_shared_launch_is_copied_once_and_only_its_logs(tmp_path, out):
    source = tmp_path / "a"
    logs = {"rank-10.stdout.log": b"caf\xe9", "rank-2.stdout.log": "two", "events.jsonl": "{}"}
    late, early = launch(source, 0, 5, logs=logs), launch(source, 0, 2)
    (source / "link.log").symlink_to(source / "events.jsonl")
    os.mkfifo(source / "pipe.log")
    gone = launch(tmp_path / "gone", 6, 7)
    (tmp_path / "gone").rmdir()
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


def test_a_shared_launch_failed_if_any_record_says_so_and_keeps_each_gpus_peak(tmp_path, out):
    records = [(False, None), (True, [5, 1]), (False, [2, 3])]
    launches = [launch(tmp_path / "a", 0, 1, [0, 1], failed=failed, peak_vram=peak) for failed, peak in records]
    document = write(out, *(item(f"t{n}", launches=[record]) for n, record in enumerate(launches)), root="/project")
    assert [(e["launches"][0]["failed"], e["launches"][0]["peak_vram"]) for e in document["items"]] == [
        (True, [5, 3])
    ] * 3
    assert "root" not in document
