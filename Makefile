# Needs only Python 3.11 to 3.13, make and a C compiler. Everything else is installed on demand.

UV_VERSION := 0.13.15
UV := .tools/uv/bin/uv
BIN := .venv/bin
PYTEST := $(BIN)/pytest

# Without compiled files, each import of vLLM takes over a minute.
unexport PYTHONDONTWRITEBYTECODE

.PHONY: setup demo test lint test-quick test-browser test-engine test-cluster test-kueue test-gpu format

setup: .venv/.installed

$(UV):
	python3 -m venv .tools/uv
	.tools/uv/bin/pip install --quiet uv==$(UV_VERSION)

.venv/.installed: pyproject.toml uv.lock | $(UV)
	$(UV) sync --locked --all-extras --compile-bytecode
	touch $@

demo: setup
	$(BIN)/quantcal run --overwrite examples/laptop/job.yaml

# The two slow tiers mostly wait, for imports and for pods, so they run side by side.
test: setup
	$(MAKE) -j1 lint test-quick test-browser test-gpu
	$(MAKE) -j2 --keep-going --output-sync test-engine test-cluster

lint: setup
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

# Each tier has a process of its own, because vLLM and Triton choose a device when imported.
test-quick: setup
	$(PYTEST) tests/unit --numprocesses 2 --dist loadfile

test-browser: setup
	$(PYTEST) tests/browser

test-engine: setup
	$(PYTEST) tests/engine

test-cluster: setup
	$(PYTEST) tests/cluster

# Not part of `make test`: building Kueue takes over 10 CPU-minutes.
test-kueue: setup
	$(PYTEST) tests/cluster -m kueue

test-gpu: setup
	$(PYTEST) tests/gpu

format: setup
	$(BIN)/ruff format .
	$(BIN)/ruff check --fix .
