"""``python -m pytest_ortrocm`` is the ``ortrocm`` command."""

from pytest_ortrocm.cli import main

raise SystemExit(main())
