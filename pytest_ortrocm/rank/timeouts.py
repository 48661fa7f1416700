"""pytest-timeout's marker, which a rank and the controlling pytest both read."""

import pytest


def marked_timeout(item: pytest.Item) -> float | None:
    """The seconds that the item's ``timeout`` marker gives it; 0 turns the limit off."""
    if not (marker := item.get_closest_marker("timeout")):
        return None
    try:
        return float(marker.args[0] if marker.args else marker.kwargs["timeout"])
    except (KeyError, TypeError, ValueError):
        return None
