PYTHON ?= python3
BIN := .venv/bin
READY := .venv/.installed
# An OpenMP thread that spins while it waits would take the other worker's core.
PYTEST_SIDE_BY_SIDE := GOMP_SPINCOUNT=1000 $(BIN)/pytest -q --numprocesses 2
# The programs of test-generated.
FIRST ?= 0
COUNT ?= 3000
WORKERS ?= 2
# Where the wheel goes.
DIST ?= dist
# The environment of test-conda.
CONDA_ENV ?= .venv-conda

.PHONY: demo wheel test test-results test-generated test-generated-ranks test-build test-conda test-aarch64 test-ranks test-browser test-tensorflow test-gpu test-benchmarks examples lint bench bench-gpu

demo: $(READY)
	$(BIN)/opweave demo

wheel: $(READY)
	HATCH_BUILD_HOOK_ENABLE_CUSTOM=true $(BIN)/python -m hatchling build --target wheel --directory $(DIST)

test: $(READY)
	$(PYTEST_SIDE_BY_SIDE) --dist worksteal --ignore-glob '*/results/*' $(addprefix --ignore tests/,building platforms distributed browser with_tensorflow gpu)

test-results: $(READY)
	$(PYTEST_SIDE_BY_SIDE) --dist loadfile tests/*/results

test-generated: $(READY)
	PYTHONPATH=tests:$$PYTHONPATH $(BIN)/python -m generator --first $(FIRST) --count $(COUNT) --workers $(WORKERS)

test-generated-ranks: $(READY)
	PYTHONPATH=tests:tests/distributed:$$PYTHONPATH $(BIN)/python -m generator.on_ranks --first $(FIRST) --count $(COUNT)

test-build: $(READY)
	$(BIN)/pytest -q tests/building

# Needs micromamba.
test-conda: $(CONDA_ENV)/.installed
	$(CONDA_ENV)/bin/python -m pytest -q tests/rewrites/test_kernels.py tests/rewrites/test_rewrites.py

# Needs Debian's qemu-user and g++-aarch64-linux-gnu.
test-aarch64: $(READY)
	$(BIN)/pytest -q tests/platforms/test_aarch64.py

test-ranks: $(READY)
	$(BIN)/pytest -q tests/distributed

test-browser: $(READY)
	$(BIN)/pytest -q tests/browser

test-tensorflow: $(READY)
	$(BIN)/pip install --quiet --constraint constraints.txt --editable '.[dev,tensorflow]'
	$(BIN)/pytest -q tests/with_tensorflow

test-gpu: $(READY)
	$(BIN)/pytest -q -rs tests/gpu

test-benchmarks: $(READY)
	$(BIN)/pytest -q benchmarks/tests

examples: $(READY)
	$(BIN)/pytest -q examples

lint: $(READY)
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	find src tests -name '*.h' -o -name '*.cpp' | xargs $(BIN)/clang-format --dry-run --Werror
	$(BIN)/mypy
	$(BIN)/lint-imports

bench: $(READY)
	$(BIN)/python benchmarks/speed/race.py

bench-gpu: $(READY)
	$(BIN)/python benchmarks/checkup.py --gpu

$(READY): pyproject.toml constraints.txt
	$(PYTHON) -m venv .venv
	$(BIN)/pip install --quiet --constraint constraints.txt --editable '.[dev]'
	touch $@

$(CONDA_ENV)/.installed: pyproject.toml constraints.txt
	micromamba create --quiet --yes --prefix $(abspath $(CONDA_ENV)) --channel conda-forge python=3.12 pip \
		pytorch-cpu=$(shell sed -n 's/^torch==//p' constraints.txt)
	$(CONDA_ENV)/bin/pip install --quiet --editable . hypothesis pytest pytest-timeout pytest-xdist transformers
	touch $@
