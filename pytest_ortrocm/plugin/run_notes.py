"""What is to be said of a run as a whole."""

from dataclasses import dataclass, field


@dataclass
class RunNotes:
    """An xdist worker sends its notes to the controller as plain data, and there they are merged."""

    errors: list[str] = field(default_factory=list)  # each fails the run
    warnings: list[str] = field(default_factory=list)
    set_aside: list[tuple[int, str]] = field(default_factory=list)  # a GPU's index, and why
    used_exclusions: list[str] = field(default_factory=list)
    ended_early: list[str] = field(default_factory=list)  # the jobs that -x ended
    partial: bool = False  # some item was left out
    empty_shard: bool = False

    def merge(self, other: "RunNotes") -> None:
        for name, value in vars(other).items():
            own = getattr(self, name)
            if isinstance(value, list):
                own += [entry for entry in value if entry not in own]
            else:
                setattr(self, name, own or value)
