PYTHON ?= python3
BIN := .venv/bin
READY := .venv/.installed

.PHONY: demo test test-ranks examples lint bench

demo: $(READY)
	$(BIN)/opweave demo

test: $(READY)
	$(BIN)/pytest -q --ignore tests/distributed

test-ranks: $(READY)
	$(BIN)/pytest -q tests/distributed

examples: $(READY)
	$(BIN)/pytest -q examples

lint: $(READY)
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

bench: $(READY)
	$(BIN)/python benchmarks/race.py

$(READY): pyproject.toml constraints.txt
	$(PYTHON) -m venv .venv
	$(BIN)/pip install --quiet --constraint constraints.txt --editable '.[dev]'
	touch $@
