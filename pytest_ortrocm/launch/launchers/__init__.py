"""The launchers, by their names in a manifest."""

from pytest_ortrocm.launch.launchers.base import Launcher
from pytest_ortrocm.launch.launchers.deepspeed import DeepSpeed
from pytest_ortrocm.launch.launchers.mpirun import Mpirun
from pytest_ortrocm.launch.launchers.torchrun import Torchrun

LAUNCHERS = {"direct": Launcher(), "mpirun": Mpirun(), "deepspeed": DeepSpeed(), "torchrun": Torchrun()}
