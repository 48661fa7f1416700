"""A warm parent imports this for ranks that run pytest. It has what each would import, whatever the project.

The modules that pytest loads as plugins are left out, because it must find them not yet imported.
"""

import email.parser  # noqa: F401 - reads the metadata of installed plugins
import runpy  # noqa: F401

from pytest_ortrocm.internals.default_plugins import import_default_plugins
from pytest_ortrocm.rank import cases, listing, options, seeds  # noqa: F401

import_default_plugins()
