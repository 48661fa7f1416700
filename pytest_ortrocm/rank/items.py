"""What a rank and the controlling pytest must read alike from an item."""

from pathlib import Path

import pytest


def full_name(nodeid: str, path: Path) -> str:
    """A marked test's name in every process. Outside the root directory, its node id depends on the arguments."""
    return "".join([str(path), *nodeid.partition("::")[1:]])


def rocm_marks(item: pytest.Item) -> list[pytest.Mark]:
    """From the module's to the parameter's: the closest, which has the last word, comes last."""
    return [mark for node in item.listchain() for mark in node.own_markers if mark.name == "rocm"]


def marked_timeout(item: pytest.Item) -> float | None:
    """The seconds that the item's ``timeout`` marker gives it; 0 turns the limit off."""
    if not (marker := item.get_closest_marker("timeout")):
        return None
    try:
        return float(marker.args[0] if marker.args else marker.kwargs["timeout"])
    except (KeyError, TypeError, ValueError):
        return None
