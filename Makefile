# PYTHON is the interpreter to set up from, and on a GPU machine to run with. ARGS are passed on.
PYTHON ?= python3
BIN := .venv/bin

.PHONY: run nightly test bench lint setup

run:
	@$(PYTHON) -m scripts.run_suites -m "not nightly" $(ARGS)

nightly:
	@$(PYTHON) -m scripts.run_suites -m nightly $(ARGS)

test:
	@$(PYTHON) -m scripts.setup_venv test
	$(BIN)/python -m pytest -n 4 --dist loadgroup tests $(ARGS)

bench:
	@$(PYTHON) -m scripts.setup_venv test
	$(BIN)/python -m benchmarks $(ARGS)

lint:
	@$(PYTHON) -m scripts.setup_venv packages
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy

setup:
	@$(PYTHON) -m scripts.setup_venv stack
