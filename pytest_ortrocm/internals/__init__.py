"""Every private name of pytest, xdist and other plugins that we rely on. Where one has gone, we say so and stop."""

from typing import Any

import pytest


def private(owner: object, name: str, whose: str) -> Any:
    """An attribute that ``whose`` does not promise to keep."""
    try:
        return getattr(owner, name)
    except AttributeError:
        raise gone(name, whose) from None


def gone(what: str, whose: str) -> Exception:
    return pytest.UsageError(
        f"pytest-ortrocm relies on {what}, which this version of {whose} does not have. "
        f"Use an earlier {whose} or a later pytest-ortrocm, and please report this"
    )
