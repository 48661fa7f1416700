"""report.html: one file that needs no network, and no script except to filter."""

import base64
import hashlib
from collections import Counter
from dataclasses import asdict, dataclass, field
from datetime import datetime, timezone
from pathlib import Path
from typing import Any

from pytest_ortrocm.model.result import Case
from pytest_ortrocm.report import charts

PAGE = Path(__file__).with_name("page")
WORST_FIRST = ("failed", "notrun", "xpassed", "passed", "xfailed", "skipped")
MAX_FAILURES = 50  # shown at the top; the others are under their suites
MAX_TEXT = 32_000  # characters of one traceback, captured output or log
MAX_TOTAL_TEXT = 6_000_000  # of the cases' texts, and again of the logs

Json = dict[str, Any]


@dataclass
class Group:
    """A suite, or the marked tests of one file."""

    name: str
    anchor: str
    items: list[Json] = field(default_factory=list)
    cases: list[Json] = field(default_factory=list)
    launches: dict[str, Json] = field(default_factory=dict)

    @property
    def outcome(self) -> str:
        return min((str(item["outcome"]) for item in self.items), key=WORST_FIRST.index)

    @property
    def duration(self) -> float:
        return float(sum(launch["end"] - launch["start"] for launch in self.launches.values()))

    @property
    def counts(self) -> Counter[str]:
        return Counter(case["outcome"] for case in self.cases)


class Excerpts:
    """Cuts texts so that the page stays small. It is drawn failures first, so they get the room."""

    def __init__(self) -> None:
        self.left = MAX_TOTAL_TEXT

    def __call__(self, text: str) -> str:
        room = MAX_TEXT if self.left > 0 else 200
        self.left -= min(len(text), room)
        if len(text) <= room:
            return text
        return f"{text[: room // 4]}\n[... {len(text) - room:,} characters left out ...]\n{text[-room * 3 // 4 :]}"


def render(document: Json, folder: Path) -> str:
    """The page for a report.json whose logs are in ``folder``."""
    import jinja2

    environment = jinja2.Environment(
        loader=jinja2.FileSystemLoader(PAGE),
        autoescape=True,
        undefined=jinja2.StrictUndefined,
        trim_blocks=True,
        lstrip_blocks=True,
    )
    log_excerpts = Excerpts()
    environment.filters.update(seconds=_seconds, excerpt=Excerpts(), plot=charts.plot)
    environment.filters["log"] = lambda path: log_excerpts((folder / path).read_text(encoding="utf-8"))
    groups = _groups(document["items"])
    cases = [(group, case) for group in groups for case in group.cases]
    bars = _bars(groups)
    script = (PAGE / "report.js").read_text(encoding="utf-8")
    return environment.get_template("report.html").render(
        run=document,
        started=datetime.fromtimestamp(document["started"], timezone.utc),
        outcomes=WORST_FIRST,
        groups=groups,
        counts=Counter(case["outcome"] for _, case in cases),
        failures=[(group, case) for group, case in cases if case["outcome"] == "failed"],
        max_failures=MAX_FAILURES,
        skips=_skips(cases),
        curves=[(group, case, curve) for group, case in cases for curve in case["curves"]],
        timeline=charts.timeline(document["machine"]["gpus"], bars) if bars else None,
        script=script,
        script_digest=base64.b64encode(hashlib.sha256(script.encode()).digest()).decode(),
    )


def _groups(items: list[Json]) -> list[Group]:
    groups: dict[str, Group] = {}
    for item in items:
        file, _, inside = item["id"].partition("::")
        key, name = (item["id"], item["name"]) if file.endswith(".toml") else (file, file)
        group = groups.setdefault(key, Group(name, f"suite-{len(groups) + 1}"))
        group.items.append(item)
        rows = _rows(item)
        group.cases += rows if key == item["id"] else [{**row, "name": inside} for row in rows]
        group.launches.update((launch["logs"], launch) for launch in item["launches"])
    for group in groups.values():
        group.cases.sort(key=lambda case: case["outcome"] != "failed")
    return sorted(groups.values(), key=lambda group: WORST_FIRST.index(group.outcome))


def _rows(item: Json) -> list[Json]:
    """An item's cases, and a row of the same shape for whatever went wrong, or was skipped, outside them."""
    rows = [asdict(Case(item["name"], "failed", p["message"], p["detail"])) for p in item["problems"]]
    rows += item["cases"]
    unexplained = item["outcome"] == "failed" and not any(row["outcome"] == "failed" for row in rows)
    if unexplained or not rows:
        message = item["message"].strip()
        detail = message if "\n" in message else ""
        rows.insert(0, asdict(Case(item["name"], item["outcome"], message.partition("\n")[0], detail)))
    return rows


def _bars(groups: list[Group]) -> list[charts.Bar]:
    bars: dict[str, charts.Bar] = {}
    for group in groups:
        for item in group.items:
            for launch in item["launches"]:
                bar = bars.setdefault(launch["logs"], charts.Bar(group.name, group.anchor, False, launch))
                bar.failed |= item["outcome"] == "failed"
    return list(bars.values())


def _skips(cases: list[tuple[Group, Json]]) -> dict[str, list[str]]:
    """The names of what did not run, by reason."""
    skips: dict[str, list[str]] = {}
    for group, case in cases:
        if case["outcome"] in ("skipped", "notrun"):
            reason = case["message"] or ("not run" if case["outcome"] == "notrun" else "no reason given")
            name = group.name if case["name"] == group.name else f"{group.name}::{case['name']}"
            skips.setdefault(reason, []).append(name)
    return skips


def _seconds(value: float) -> str:
    if value < 59.95:
        return f"{value:.2f} s" if 0 < value < 1 else f"{round(value, 1):g} s"
    minutes, seconds = divmod(round(value), 60)
    if minutes < 60:
        return f"{minutes} min" + f" {seconds} s" * bool(seconds)
    return f"{minutes // 60} h" + f" {minutes % 60} min" * bool(minutes % 60)
