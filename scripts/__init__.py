"""What the Makefile runs. All but the import contract run before there is an environment, on the standard library."""

import sys

if sys.version_info[:2] < (3, 10):  # noqa: UP036
    sys.exit("This needs Python 3.10 or newer. Name one: make PYTHON=python3.11 ...")
