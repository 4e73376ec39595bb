PYTHON ?= python3
VENV := .venv
BIN := $(VENV)/bin
# The release that the tests have, so that `make test` need not fetch another.
TORCH := $(shell grep -o "torch==[0-9.]*" pyproject.toml)

.PHONY: demo test lint

demo: $(VENV)/usable
	$(BIN)/kernwright build examples/attention.py --dims N=256
	$(BIN)/kernwright report cases/attention

test: $(VENV)/installed
	$(BIN)/pytest -n auto --dist worksteal

lint: $(VENV)/installed
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

$(VENV)/usable: pyproject.toml
	$(PYTHON) -m venv $(VENV)
	$(BIN)/pip install --editable . $(TORCH)
	touch $@

$(VENV)/installed: pyproject.toml
	$(PYTHON) -m venv $(VENV)
	$(BIN)/pip install --quiet --editable ".[dev]"
	touch $@ $(VENV)/usable
