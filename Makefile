# Each target sets up what it needs in $(VENV), at the versions in constraints.txt.
MODEL ?= HuggingFaceTB/SmolLM2-360M-Instruct
FLAGS ?=
PYTHON ?= python3
VENV ?= .venv

BIN := $(VENV)/bin
GPU := $(shell nvidia-smi -L 2>/dev/null | grep -q '^GPU' && echo yes)
LINUX := $(filter Linux,$(shell uname))
COMMA := ,
PIP := $(BIN)/python -m pip install --disable-pip-version-check --constraint constraints.txt
SOURCES := pyproject.toml setup.py constraints.txt $(wildcard pallas_kernels/*/*.h pallas_kernels/*/*.cc)
PYTEST := $(BIN)/pytest --numprocesses auto --maxprocesses 4 --dist loadgroup

.PHONY: run test test-slow notebooks lint constraints

run: $(VENV)/.installed
	$(BIN)/jaxserve serve "$(MODEL)" --demo $(FLAGS)

test: $(VENV)/.installed-dev
	$(PYTEST)

test-slow: $(VENV)/.installed-dev
	$(PYTEST) -m slow

# NOTEBOOK_FLAGS=--write keeps their outputs.
notebooks: $(VENV)/.installed-dev
	$(PIP) --quiet ipykernel nbclient
	$(BIN)/python scripts/notebooks.py $(NOTEBOOK_FLAGS)

lint: $(VENV)/.installed-dev
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports
	$(BIN)/python scripts/grpc_stubs.py --check

# Needs uv. Run it after changing the dependencies in pyproject.toml.
constraints:
	uv pip compile pyproject.toml --quiet --universal --python-version 3.11 --extra dev --extra assistant --extra browser --extra cuda --extra notebooks \
		--no-header --no-annotate --output-file constraints.txt

$(BIN)/python:
	@$(PYTHON) -c 'import sys; sys.exit(sys.version_info < (3, 11))' || \
		{ echo "jaxserve needs Python 3.11 or newer; name one with: make PYTHON=python3.12"; exit 1; }
	$(PYTHON) -m venv $(VENV) || { rm -f $@; exit 1; }

$(VENV)/.installed: $(SOURCES) | $(BIN)/python
	$(PIP) --editable ".$(if $(GPU),[cuda])"
	touch $@

# With the CUDA plugin, the tests can lower GPU kernels without a GPU.
$(VENV)/.installed-dev: $(SOURCES) | $(BIN)/python
	$(PIP) --editable ".[dev,assistant,browser$(if $(GPU),$(COMMA)cuda)]"
	$(if $(LINUX),$(PIP) --no-deps jax-cuda13-plugin)
	touch $(VENV)/.installed $@
