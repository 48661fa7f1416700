"""``--rocm-report``: report.json, the logs it names, and the page made from both. See docs/report.md."""

import json
import math
import re
from collections import Counter
from collections.abc import Callable, Iterable, Mapping
from functools import partial
from pathlib import Path
from typing import Any, get_args

from pytest_ortrocm import __version__
from pytest_ortrocm.files import write_text
from pytest_ortrocm.model.result import Outcome
from pytest_ortrocm.redaction import redactor
from pytest_ortrocm.report import logcopy
from pytest_ortrocm.report.html import render
from pytest_ortrocm.report.run import Json, complete

FORMAT = "pytest-ortrocm-report"
VERSION = 1

_COLOUR = re.compile(r"\x1b\[[0-9;?]*[A-Za-z]")
_OUR_WORDS = ("outcome", "when", "launcher", "backend")  # fields that readers match on, and that hold no user's text

Clean = Callable[[str], str]


def write_report(folder: Path, run: Json, environ: Mapping[str, str]) -> None:
    """Write the report of ``run`` into ``folder``, without the secrets of ``environ``. ``run`` is left as it is."""
    redact = redactor(environ)

    def clean(text: str) -> str:
        return redact(_COLOUR.sub("", text))

    run = complete(run)
    earlier_logs = _earlier_logs(folder / "report.json")
    launches = _copy_launches(folder, run["items"], clean)
    items = [_item(item, launches, clean) for item in run["items"]]
    document = {
        "format": FORMAT,
        "version": VERSION,
        "plugin_version": __version__,
        **_plain({key: value for key, value in run.items() if key not in ("items", "root")}, clean),
        "counts": {"items": _count(items), "cases": _count(case for item in items for case in item["cases"])},
        "items": items,
    }
    write_text(folder / "report.json", json.dumps(document, ensure_ascii=False, allow_nan=False) + "\n")
    write_text(folder / "report.html", render(document, folder))
    logcopy.remove_logs(folder, earlier_logs - _log_paths(document))


def _copy_launches(folder: Path, items: list[Json], clean: Clean) -> dict[str, Json]:
    """Each launch as the report gives it, by its original log folder. Marked tests can share one."""
    launches: dict[str, Json] = {}
    records = [(launch, item["name"]) for item in items for launch in item["launches"]]
    for launch, name in sorted(records, key=lambda record: record[0]["start"]):
        if launch["logs"] in launches:
            _merge(launches[launch["logs"]], launch)
            continue
        logs = logcopy.folder_name(len(launches) + 1, clean(name))
        files = logcopy.copy_logs(Path(launch["logs"]), folder / logs, clean)
        launches[launch["logs"]] = {**_plain(launch, clean), "logs": logs, "log_files": files}
    return launches


def _merge(launch: Json, later: Json) -> None:
    """Each marked test of a shared launch has a record of it, made when that test ended."""
    launch["end"] = max(launch["end"], later["end"])
    launch["failed"] = launch["failed"] or later["failed"]
    peaks = [record["peak_vram"] for record in (launch, later) if record["peak_vram"]]
    if peaks:
        launch["peak_vram"] = [max(sizes, key=lambda size: size or 0) for sizes in zip(*peaks, strict=True)]


def _item(item: Json, launches: dict[str, Json], clean: Clean) -> Json:
    own = {launch["logs"]: launches[launch["logs"]] for launch in item["launches"]}
    return {**_plain(item, partial(_point_at_copies, own, clean)), "launches": list(own.values())}


def _point_at_copies(launches: dict[str, Json], clean: Clean, text: str) -> str:
    """A message that names a log should name the copy, which outlives the original."""
    for source, launch in launches.items():
        if source in text:
            text = re.sub(re.escape(source) + r"(?=/[\w.-]+\.log|/?(\s|$))", launch["logs"], text)
    return clean(text)


def _plain(value: Any, clean: Clean) -> Any:
    """A copy that strict JSON can hold, with every text cleaned."""
    if isinstance(value, str):
        return clean(value) if value else value
    if isinstance(value, dict):
        return {key: _field(key, entry, clean) for key, entry in value.items()}
    if isinstance(value, list | tuple):
        return [_plain(entry, clean) for entry in value]
    if isinstance(value, float) and not math.isfinite(value):
        return None
    return value


def _field(key: str, value: Any, clean: Clean) -> Any:
    if key in _OUR_WORDS:
        return value
    if key == "properties":  # a test may record any object
        return [[clean(str(name)), entry if _is_scalar(entry) else clean(str(entry))] for name, entry in value]
    return _plain(value, clean)


def _is_scalar(value: object) -> bool:
    return value is None or isinstance(value, int) or (isinstance(value, float) and math.isfinite(value))


def _count(entries: Iterable[Json]) -> dict[str, int]:
    counts = Counter(entry["outcome"] for entry in entries)
    return {outcome: counts[outcome] for outcome in get_args(Outcome)}


def _log_paths(document: Json) -> set[str]:
    launches = [launch for item in document["items"] for launch in item["launches"]]
    return {f"{launch['logs']}/{file['name']}" for launch in launches for file in launch["log_files"]}


def _earlier_logs(path: Path) -> set[str]:
    try:
        document = json.loads(path.read_bytes())
        return _log_paths(document) if document["format"] == FORMAT else set()
    except (OSError, ValueError, LookupError, TypeError):
        return set()  # there is none, or it is not one of ours
