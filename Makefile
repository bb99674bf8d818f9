PYTHON ?= python3
BIN := .venv/bin
INSTALL := -m pip install --quiet --constraint constraints.txt

.PHONY: run test test-all lint bench bench-gpu

run: .venv/installed
	$(BIN)/python examples/relax_crystal.py

# Idle OpenMP and BLAS threads would spin, and take time from the other test process.
PYTEST := OMP_NUM_THREADS=1 OPENBLAS_NUM_THREADS=1 $(BIN)/python -m pytest --numprocesses 2 --dist loadfile

test: .venv/installed-dev .venv-mace/installed
	$(PYTEST) -m "not slow"

test-all: .venv/installed-dev .venv-mace/installed
	$(PYTEST)

lint: .venv/installed-dev
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

bench: .venv/installed-dev
	$(BIN)/python benchmarks/speed.py

bench-gpu: .venv/installed
	$(BIN)/python $(INSTALL) "jax[cuda13]" hypothesis pytest pytest-timeout
	PYTHON=$(BIN)/python sh benchmarks/gpu.sh

.venv/installed: pyproject.toml constraints.txt
	$(PYTHON) -m venv .venv
	$(BIN)/python $(INSTALL) --editable ".[all]"
	touch $@

.venv/installed-dev: .venv/installed requirements-dev.txt
	$(BIN)/python $(INSTALL) --requirement requirements-dev.txt ziglang
	$(BIN)/python $(INSTALL) --no-deps nequix
	touch $@

# mace-torch pins an old e3nn. Its environment holds only what differs, and finds the rest in the main one.
SITE := -c 'import sysconfig; print(sysconfig.get_path("purelib"))'
.venv-mace/installed: .venv/installed-dev
	$(PYTHON) -m venv .venv-mace
	echo "import site; site.addsitedir('$$($(BIN)/python $(SITE))')" > "$$(.venv-mace/bin/python $(SITE))/main.pth"
	.venv-mace/bin/python $(INSTALL) --no-warn-conflicts mace-torch
	touch $@
