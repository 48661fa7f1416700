"""One process that sees all its GPUs, and is rank 0 of 1."""

from pytest_ortrocm.launch.launchers.base import Launcher


class Direct(Launcher):
    timeout_hint = (
        'If this program starts its own ranks, as Lightning does, use launcher = "self". '
        "Under direct, LOCAL_RANK is set, so it may be waiting for ranks that nobody starts."
    )


LAUNCHER = Direct()
