PYTHON ?= python3
BIN := .venv/bin
# Tests and benchmarks start hundreds of processes, each of which would compile the package again.
unexport PYTHONDONTWRITEBYTECODE

.PHONY: demo test lint bench calibrate simulate trino

demo: .venv/has-package
	$(BIN)/quantab demo

test: .venv/has-test
	OPENBLAS_NUM_THREADS=1 $(BIN)/pytest -n auto --dist worksteal

lint: .venv/has-lint
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

bench: .venv/has-test
	$(BIN)/python -m tests.benchmarks $(ARGS)

calibrate: .venv/has-test
	$(BIN)/python -m tests.calibration $(ARGS)

simulate: .venv/has-test
	$(BIN)/python -m tests.simulation $(ARGS)

trino: .venv/has-test .venv/has-trino
	$(BIN)/python -m tests.trino $(ARGS)

$(BIN)/python:
	$(PYTHON) -m venv .venv

.venv/has-package: pyproject.toml | $(BIN)/python
	$(BIN)/python -m pip install --quiet --editable .
	touch $@

.venv/has-%: pyproject.toml | $(BIN)/python
	$(BIN)/python -m pip install --quiet --editable '.[$*]'
	touch $@
