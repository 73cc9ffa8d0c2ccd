PYTHON ?= python3
BIN := .venv/bin

.PHONY: test lint demo bench torture

test: lint
	$(BIN)/python -m pytest -q -n 3 --dist loadfile

lint: .venv/.dev
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

demo: .venv/.examples
	$(BIN)/python -m examples.trips.demo
	$(BIN)/python -m examples.restaurant.demo

torture: .venv/.dev
	$(BIN)/python -m tests.torture

bench: .venv/.dev .venv/.bench
	$(BIN)/python -m benchmarks $(ONLY)

$(BIN)/python:
	$(PYTHON) -m venv .venv

# One stamp for each extra, so that a target installs only what it needs.
.venv/.%: pyproject.toml | $(BIN)/python
	$(BIN)/python -m pip install --quiet --disable-pip-version-check --editable '.[$*]'
	touch $@
