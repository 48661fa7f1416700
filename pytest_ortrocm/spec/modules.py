"""Whether a module is installed, found out without importing it or its packages."""

import sys
from collections.abc import Sequence
from importlib.machinery import PathFinder
from importlib.util import find_spec


def is_installed(name: str, folders: Sequence[str] = ()) -> bool:
    """``folders`` are searched besides this interpreter's own path."""
    top, *parts = name.split(".")
    if name in sys.modules:
        return True
    try:
        spec = find_spec(top) or PathFinder.find_spec(top, list(folders))
    except (ImportError, ValueError):
        return False
    for part in parts:
        if spec is None:
            break
        spec = PathFinder.find_spec(part, list(spec.submodule_search_locations or ()))
    return spec is not None
