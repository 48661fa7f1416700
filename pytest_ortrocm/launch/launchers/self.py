"""One process that starts its own ranks. It gets its GPUs and a port, and no rank variables."""

from pytest_ortrocm.launch.launchers.base import Launcher


class SelfLaunching(Launcher):
    gives_rank_variables = False


LAUNCHER = SelfLaunching()
