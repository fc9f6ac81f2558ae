# Each target sets up the environment that it needs, in .venv.
VERSION := $(shell cat .python-version)
PYTHON ?= $(shell for p in python$(VERSION) python3; do \
	$$p -V 2>/dev/null | grep -q ' $(VERSION)\.' && echo $$p && break; done)
VENV ?= .venv
BIN = $(VENV)/bin
GPU_VENV ?= .venv-gpu-check
# The tests compile many small programs and run each briefly, so they disable LLVM's optimizer.
PYTEST = XLA_FLAGS=--xla_backend_optimization_level=0 $(BIN)/pytest --numprocesses=2 --dist=worksteal

.PHONY: demo test test-fast parity gpu-check benchmark
.PRECIOUS: $(VENV)/installed-%

demo: $(VENV)/installed-all
	$(BIN)/lgffn --config demo --workdir runs/demo

test: $(VENV)/installed-test
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports
	$(BIN)/python -m compileall -q lgffn_jax  # Once, for the tests' many subprocesses.
	$(PYTEST)

# Skips the tests that train, run a Monte Carlo simulation or read real data.
test-fast: $(VENV)/installed-test
	$(PYTEST) -m 'not slow'

parity: $(VENV)/installed-parity
	$(BIN)/pytest -v -s -o addopts= tests/parity

# Needs no GPU. Installs CUDA (4.5 GB) in a separate environment. ROWS is a regular expression that
# selects the steps to check.
gpu-check:
	$(MAKE) VENV=$(GPU_VENV) $(GPU_VENV)/installed-cuda
	$(GPU_VENV)/bin/python -m tools.gpu_check '$(ROWS)'

# DATA is a directory with train/, valid/ and test/ for the end-to-end jobs (default: synthetic data).
benchmark: $(VENV)/installed-parity
	$(BIN)/python -m tools.benchmark --minutes 180 $(if $(DATA),--data '$(DATA)')

$(BIN)/python:
	$(if $(PYTHON),,$(error Python $(VERSION) is needed. Name one with `make PYTHON=...`))
	$(PYTHON) -m venv $(VENV)

$(VENV)/installed-%: pyproject.toml | $(BIN)/python
	$(BIN)/python -m pip install --quiet --editable ".[$*]"
	touch $@
