PYTHON ?= python3
VENV ?= .venv
BIN := $(VENV)/bin

.PHONY: demo test lint bench soak

demo: $(VENV)/ready
	$(BIN)/deadlockguard demo

test: $(VENV)/ready
	$(BIN)/pytest

lint: $(VENV)/ready
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy

bench: $(VENV)/ready
	$(BIN)/python benchmarks/core.py
	$(BIN)/python benchmarks/nodes.py
	$(BIN)/python benchmarks/validation.py
	$(BIN)/python benchmarks/tasks.py

soak: $(VENV)/ready
	$(BIN)/python benchmarks/soak.py

$(VENV)/ready: pyproject.toml
	$(PYTHON) -m venv $(VENV)
	$(BIN)/pip install --quiet --editable ".[dev]"
	touch $@
