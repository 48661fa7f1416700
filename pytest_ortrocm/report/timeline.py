"""Which launch held which GPU, and when. The page's template draws it."""

from dataclasses import dataclass, field

from pytest_ortrocm.report.axis import Axis
from pytest_ortrocm.report.outline import Group
from pytest_ortrocm.report.run import Json

CLOCK_UNITS = (15, 30, 60, 120, 300, 600, 900, 1800, 3600, 7200, 14400)  # seconds


@dataclass
class Bar:
    """One launch."""

    label: str
    anchor: str
    launch: Json


@dataclass
class Track:
    """A GPU, a cluster node or the CPU. Launches that overlap get a lane each."""

    name: str
    lanes: list[list[Bar]] = field(default_factory=list)

    def add(self, bar: Bar) -> None:
        for lane in self.lanes:
            if lane[-1].launch["end"] <= bar.launch["start"]:
                lane.append(bar)
                return
        self.lanes.append([bar])


@dataclass
class Timeline:
    origin: float  # seconds since the epoch
    axis: Axis  # seconds from the origin
    ticks: list[float]
    tracks: list[Track]
    bars: list[Bar]  # by their start


@dataclass
class GpuUse:
    """What a run did with one of this machine's GPUs."""

    index: int
    gpu: Json | None = None  # None if it was set aside before the run listed it
    set_aside: str = ""  # the reason
    launches: int = 0
    failed: int = 0
    peak: int | None = None  # bytes, the most that any one launch used


def bars_of(groups: list[Group]) -> list[Bar]:
    """Each launch once, though the marked tests of several files can share one."""
    users: dict[str, list[Group]] = {}
    for group in groups:
        for logs in group.launches:
            users.setdefault(logs, []).append(group)
    bars = []
    for logs, (group, *others) in users.items():
        label = group.name
        if len(group.launches) > 1:
            label += f" #{group.launch_number(logs)}"
        if others:
            label += f" and {len(others)} more"
        bars.append(Bar(label, group.launch_anchor(logs), group.launches[logs]))
    return sorted(bars, key=lambda bar: bar.launch["start"])


def timeline(gpus: list[Json], bars: list[Bar]) -> Timeline:
    tracks = {name: Track(name) for name in (f"GPU {gpu['index']}" for gpu in gpus)}
    for bar in bars:
        names = bar.launch["nodes"] or [f"GPU {index}" for index in bar.launch["devices"]] or ["CPU"]
        for name in names:
            tracks.setdefault(name, Track(name)).add(bar)
    origin = bars[0].launch["start"]
    axis = Axis(0, max(0.1, *(bar.launch["end"] - origin for bar in bars)))
    ticks = axis.ticks(CLOCK_UNITS if axis.high > 60 else ())
    return Timeline(origin, axis, ticks, list(tracks.values()), bars)


def gpu_uses(run: Json, bars: list[Bar]) -> list[GpuUse]:
    """Each of this machine's GPUs, or none if they are emulated and so have no state to show."""
    if run["machine"]["emulated"] and not run["set_aside"]:
        return []
    uses = {gpu["index"]: GpuUse(gpu["index"], gpu) for gpu in run["machine"]["gpus"]}
    for entry in run["set_aside"]:
        uses.setdefault(entry["index"], GpuUse(entry["index"])).set_aside = entry["reason"]
    for launch in (bar.launch for bar in bars if not bar.launch["nodes"]):
        peaks = dict(zip(launch["devices"], launch["peak_vram"] or (), strict=False))
        for index in launch["devices"]:
            use = uses.setdefault(index, GpuUse(index))
            use.launches += 1
            if launch["failed"]:
                use.failed += 1
            if peaks.get(index) is not None:
                use.peak = max(use.peak or 0, peaks[index])
    return [uses[index] for index in sorted(uses)]
