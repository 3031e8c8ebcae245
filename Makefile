PYTHON ?= python3
VENV ?= .venv
BIN := $(VENV)/bin

.PHONY: demo test lint bench soak

demo: $(VENV)/ready
	$(BIN)/deadlockguard demo

test: $(VENV)/ready
	PATH="$(abspath $(BIN)):$$PATH" $(BIN)/pytest --numprocesses auto --maxprocesses 4 --dist worksteal

lint: $(VENV)/ready
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

bench: $(VENV)/ready
	$(BIN)/python benchmarks/core.py
	$(BIN)/python benchmarks/outage.py
	$(BIN)/python benchmarks/waiting.py
	$(BIN)/python benchmarks/model_requests.py
	$(BIN)/python benchmarks/startup.py
	$(BIN)/python benchmarks/nodes.py
	$(BIN)/python benchmarks/validation.py
	$(BIN)/python benchmarks/tasks.py

soak: $(VENV)/ready
	$(BIN)/python benchmarks/soak.py

$(VENV)/ready: pyproject.toml
	$(PYTHON) -m venv $(VENV)
	$(BIN)/pip install --quiet uv
	$(BIN)/uv pip install --quiet --python $(BIN)/python --editable ".[dev]"
	touch $@
