# Every target creates its environment if it has to. `make demo PYTHON=python3.12` picks the interpreter for a new one.
PYTHON ?= python3

# `make demo IMAGE="my photo.jpg"`. It reaches the shell through the environment, so that it needs no quoting here.
IMAGE :=
export IMAGE

# `make test STACK=oldest` or `STACK=newest` takes PyTorch and Triton from requirements-$(STACK).txt, in an environment
# of its own. Otherwise .venv keeps the PyTorch that it has, or gets the one that pip chooses.
STACK :=
REQUIREMENTS := $(STACK:%=requirements-%.txt)
VENV := .venv$(STACK:%=/%)

BIN := $(VENV)/bin
INSTALL := $(BIN)/python -m pip install
ENVIRONMENT := $(VENV)/.installed
TRITON := $(VENV)/.triton-installed
SELDOM_IMPORTED := /tests/|/transformers/models/|/diffusers/pipelines/

.PHONY: demo test lint bench

demo: $(ENVIRONMENT)
	$(BIN)/python -m foveal demo $${IMAGE:+-- "$$IMAGE"}

bench: $(ENVIRONMENT)
	$(BIN)/python -m foveal bench --save benchmarks/results
	$(BIN)/python benchmarks/costs.py benchmarks/results
	$(BIN)/python benchmarks/replaced.py benchmarks/results
	$(BIN)/python benchmarks/sweep.py benchmarks/results
	$(BIN)/python benchmarks/interfaces.py benchmarks/results
	$(BIN)/python benchmarks/models.py benchmarks/results
	$(BIN)/python benchmarks/vision.py benchmarks/results
	$(BIN)/python benchmarks/wan.py benchmarks/results
	$(BIN)/python benchmarks/render.py

# Each worker holds a copy of PyTorch, and on a GPU a CUDA context. `make test THOROUGH=1` adds the slowest tests,
# and `make test TESTS=tests/core/ops/test_merge.py` runs only those named.
TESTS :=
test: $(ENVIRONMENT)
	$(BIN)/python -m pytest -n auto --maxprocesses 8 $(if $(THOROUGH),--thorough) $(TESTS)

lint: $(ENVIRONMENT)
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy src
	$(BIN)/lint-imports

# A stamp goes first and comes back last, so an install that fails is tried again.
# pip would compile bytecode on one core. Like pip, this passes over the files that are meant for other Pythons.
$(ENVIRONMENT): pyproject.toml $(REQUIREMENTS)
	@rm -f $@
	@test -x $(BIN)/pip || $(PYTHON) -c 'import sys; sys.exit(0 if sys.version_info >= (3, 11) else \
		"foveal needs Python 3.11 or newer; name one with PYTHON=python3.11")'
	test -x $(BIN)/pip || $(PYTHON) -m venv $(VENV)
	$(INSTALL) --no-compile --editable '.[dev]' $(REQUIREMENTS:%=--requirement %)
	$(BIN)/python -W ignore -m compileall -qq -j 0 -x '$(SELDOM_IMPORTED)' $(VENV)/lib src || true
	@touch $@

# The tests compile every kernel. Triton is built for Linux only.
ifeq ($(shell uname -s),Linux)
test: $(TRITON)
endif

# PyTorch's GPU builds bring their own Triton; its CPU builds bring none.
$(TRITON): $(ENVIRONMENT)
	$(BIN)/python -c 'import triton' 2>/dev/null || $(INSTALL) triton
	@touch $@
