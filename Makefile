PYTHON ?= python3
BIN := .venv/bin

# The tests start many processes, and each would compile everything that it imports again.
unexport PYTHONDONTWRITEBYTECODE

.PHONY: demo smoke quick test lint data bench

demo: .venv/.base
	$(BIN)/ranktrace demo
	@echo "To have ranktrace on your PATH: . $(BIN)/activate"

smoke: .venv/.base
	$(BIN)/python -m pip install --quiet pytest hypothesis
	$(BIN)/python -m pytest --quiet @tests/smoke.txt

quick: .venv/.dev
	$(BIN)/pytest --quiet --numprocesses auto --maxprocesses 4 --dist loadfile -m 'not isolated' @tests/quick.txt

test: .venv/.dev
	$(BIN)/pytest --numprocesses auto --maxprocesses 4 --dist loadfile --no-loadscope-reorder -m 'not isolated'
	$(BIN)/python -m tests.isolation $(BIN)/pytest -m isolated

data: .venv/.dev
	$(BIN)/python -m tests.data

lint: .venv/.dev
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

bench: .venv/.dev
	$(BIN)/python -m benchmarks $(ONLY)

$(BIN)/python:
	$(PYTHON) -m venv .venv

.venv/.base: pyproject.toml | $(BIN)/python
	@echo "Installing into .venv, which takes about a minute."
	$(BIN)/python -m pip install --quiet --editable .
	touch $@

.venv/.dev: pyproject.toml | $(BIN)/python
	$(BIN)/python -m pip install --quiet --editable '.[dev]'
	touch $@ .venv/.base
