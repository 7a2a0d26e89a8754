# Every target creates .venv if it has to. `make demo PYTHON=python3.12` picks the interpreter for a new one.
PYTHON ?= python3

# `make demo IMAGE="my photo.jpg"`. It reaches the shell through the environment, so that it needs no quoting here.
IMAGE :=
export IMAGE

BIN := .venv/bin
INSTALL := $(BIN)/python -m pip install
ENVIRONMENT := .venv/.installed
OLDEST_TRITON := .venv/oldest-triton
TRITONS := .venv/.tritons-installed
SELDOM_IMPORTED := /tests/|/transformers/models/|/diffusers/pipelines/

.PHONY: demo test lint bench

demo: $(ENVIRONMENT)
	$(BIN)/python -m foveal demo $${IMAGE:+-- "$$IMAGE"}

bench: $(ENVIRONMENT)
	$(BIN)/python -m foveal bench --save benchmarks/results
	$(BIN)/python benchmarks/costs.py benchmarks/results
	$(BIN)/python benchmarks/replaced.py benchmarks/results
	$(BIN)/python benchmarks/sweep.py benchmarks/results
	$(BIN)/python benchmarks/render.py

# Each worker holds a copy of PyTorch, and on a GPU a CUDA context. `make test THOROUGH=1` adds the slowest tests.
test: $(ENVIRONMENT)
	$(BIN)/python -m pytest -n auto --maxprocesses 8 $(if $(THOROUGH),--thorough)

lint: $(ENVIRONMENT)
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy src
	$(BIN)/lint-imports

# A stamp goes first and comes back last, so an install that fails is tried again.
# Triton 3.6's interpreter fails with NumPy 2.5.
# pip would compile bytecode on one core. Like pip, this passes over the files that are meant for other Pythons.
$(ENVIRONMENT): pyproject.toml
	@rm -f $@
	@test -x $(BIN)/pip || $(PYTHON) -c 'import sys; sys.exit(0 if sys.version_info >= (3, 11) else \
		"foveal needs Python 3.11 or newer; name one with PYTHON=python3.11")'
	test -x $(BIN)/pip || $(PYTHON) -m venv .venv
	$(INSTALL) --no-compile --editable '.[dev]' 'numpy<2.5'
	$(BIN)/python -W ignore -m compileall -qq -j 0 -x '$(SELDOM_IMPORTED)' .venv/lib src || true
	@touch $@

# The tests compile every kernel under the current Triton and the oldest one supported. Triton is built for Linux only.
ifeq ($(shell uname -s),Linux)
test: $(TRITONS)
test: export FOVEAL_TEST_TRITON := $(CURDIR)/$(OLDEST_TRITON)
endif

# PyTorch's GPU builds bring their own Triton; its CPU builds bring none.
$(TRITONS): $(ENVIRONMENT)
	@rm -rf $@ $(OLDEST_TRITON)
	$(BIN)/python -c 'import triton' 2>/dev/null || $(INSTALL) triton
	$(INSTALL) --no-deps --target $(OLDEST_TRITON) 'triton==3.6.*'
	@touch $@
