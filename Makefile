# Each target does its own set-up, in .venv. To choose the Python: make test PYTHON=/path/to/python
PYTHON ?= python$(shell cat .python-version)
BIN := .venv/bin
INSTALLED := .venv/.installed
BENCHMARK_INSTALLED := .venv/.benchmark-installed

# Without cached bytecode, each process that a test starts would compile torch anew.
unexport PYTHONDONTWRITEBYTECODE

.PHONY: demo test lint gpu env benchmark-env

demo: env
	$(BIN)/pyro-ehr demo

# One process for each core, so one thread in each. A file's tests stay together, as they share fitted models.
test: env
	OMP_NUM_THREADS=1 MKL_NUM_THREADS=1 OPENBLAS_NUM_THREADS=1 $(BIN)/pytest -n logical --maxprocesses 8 --dist loadfile

lint: env
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy

gpu: benchmark-env
	$(BIN)/pytest -m gpu
	$(BIN)/python benchmarks/gpu.py

env: $(INSTALLED)

benchmark-env: $(BENCHMARK_INSTALLED)

$(BIN)/pip:
	$(PYTHON) -m venv .venv

$(INSTALLED): pyproject.toml requirements.txt | $(BIN)/pip
	$(BIN)/pip install --quiet --no-compile -c requirements.txt -e '.[test,lint]'
	touch $@

# lifelines would take pandas back to version 2, and its Cox model needs no such thing.
$(BENCHMARK_INSTALLED): requirements-benchmark.txt $(INSTALLED)
	$(BIN)/pip install --quiet --no-compile --no-deps -r requirements-benchmark.txt
	touch $@
