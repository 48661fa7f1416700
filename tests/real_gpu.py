"""What the tests that need a real GPU share. They run wherever torch can use one, and need it to be idle."""

import os

import pytest

from pytest_ortrocm.devices.inventory import discover

MACHINE = discover(os.environ)
needs_real_gpu = [
    pytest.mark.skipif(not MACHINE.visible, reason="needs a real GPU"),
    pytest.mark.xdist_group("gpu"),
    pytest.mark.usefixtures("real_machine"),
]
