PYTHON ?= python3
BIN := .venv/bin
READY := .venv/.installed

.PHONY: demo test test-ranks test-tensorflow examples lint bench

demo: $(READY)
	$(BIN)/opweave demo

test: $(READY)
	$(BIN)/pytest -q --ignore tests/distributed --ignore tests/with_tensorflow

test-ranks: $(READY)
	$(BIN)/pytest -q tests/distributed

test-tensorflow: $(READY)
	$(BIN)/pip install --quiet --constraint constraints.txt --editable '.[dev,tensorflow]'
	$(BIN)/pytest -q tests/with_tensorflow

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
