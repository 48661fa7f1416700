"""What the tests of lost tests, lost options and lost failures share."""

import re

EMULATE = "--rocm-emulate=4"
MARKED = "import os, pytest\npytestmark = pytest.mark.rocm(gpus=1)\n"
TWO_RANKS = {"gpus": 2, "launcher": "mpirun"}
FAILS = "def test_a(): assert 0"


def counts(run):
    """The last line's figures, such as ``1 failed, 3 passed``."""
    figures = re.findall(r"(\d+ \w+)[, ]", run.out.strip().splitlines()[-1])
    return ", ".join(figure for figure in figures if "warning" not in figure)


def lines(project, name):
    return sorted((project.path / name).read_text().splitlines())


def use_installed(project, package, module):
    project.install_plugin(package)
    project.use_plugins(module)
