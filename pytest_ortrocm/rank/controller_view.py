"""Showing a rank's conftests what they would have seen in the controller, although it collects only some files."""

from pathlib import Path

import pytest

from pytest_ortrocm.internals import of_pytest
from pytest_ortrocm.protocol.orders import PytestPlan


class ControllerView:
    def __init__(self, plan: PytestPlan) -> None:
        self._plan = plan

    @pytest.hookimpl(tryfirst=True)
    def pytest_configure(self, config: pytest.Config) -> None:
        """A conftest may skip tests unless ``-m`` or ``-k`` is given. The selecting itself has been done."""
        has_own_selection = config.option.keyword or config.option.markexpr
        if any(self._plan.selection.values()) and not has_own_selection:
            vars(config.option).update(self._plan.selection)
            of_pytest.stop_selecting(config)

    @pytest.hookimpl(tryfirst=True)
    def pytest_collection(self, session: pytest.Session) -> None:
        """``pytest_collection_modifyitems`` reaches every test, from whichever folder it comes."""
        for conftest in self._plan.conftests:
            folder = Path(conftest).parent
            if not any(Path(path).is_relative_to(folder) for path in self._plan.paths):
                of_pytest.load_conftests(session, folder)
