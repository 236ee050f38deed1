# Every target sets up what it needs in .venv. It takes only Python 3.11+ and make.
PYTHON ?= python3
BIN := .venv/bin
# The commit that `make bench` also measures the working tree against.
AGAINST ?= 92b0514

.PHONY: run test test-slow test-uvicorn test-image-python test-compose test-lowest lint bench soak lock

run: .venv/runtime
	@$(BIN)/bnserve serve $(ARGS)

test: .venv/development
	$(BIN)/pytest -n 2 --dist loadfile -m "not slow" $(ARGS)

test-slow: .venv/development
	$(BIN)/pytest -n 2 -m slow $(ARGS)

test-uvicorn: .venv/development
	$(BIN)/pytest -n 2 --dist loadfile -m "not slow" --http-protocol uvicorn tests/service tests/tables/test_http.py tests/durability/test_limits.py

# The event loop differs between Pythons. These tests need no torch, which saves several GB.
test-image-python: .venv/image-python/installed
	.venv/image-python/bin/python -m pytest -n 2 --dist loadfile -m "not slow" $(ARGS) tests/durability/test_limits.py \
		$$(grep -LE 'torch|oracle|sklearn|triton|schemathesis|pyspark' tests/service/test_*.py)

test-compose: .venv/development
	$(BIN)/pytest tests/compose -rP $(ARGS)

test-lowest:
	$(PYTHON) -m venv .venv/lowest
	$(PYTHON) requirements/lowest.py > .venv/lowest/constraints.txt
	.venv/lowest/bin/pip install --quiet -c .venv/lowest/constraints.txt -e '.[dev,postgres]'
	.venv/lowest/bin/python -m bn_engine.warmup
	.venv/lowest/bin/pytest -n 2 --dist loadfile -m "not slow" $(ARGS)

lint: .venv/development
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports --no-cache

bench: .venv/development
	$(BIN)/python -m benchmarks.serving $(ARGS)
	$(BIN)/python -m benchmarks.paired $(AGAINST)
	$(BIN)/python -m benchmarks.forms
	$(BIN)/python -m benchmarks.kernels
	$(BIN)/python -m benchmarks.local
	$(BIN)/python -m benchmarks.capacity
	$(BIN)/python -m benchmarks.monitoring
	$(BIN)/python -m benchmarks.breadth

soak: .venv/development
	$(BIN)/python -m tests.durability.soak $(ARGS)

lock: $(BIN)/python
	$(BIN)/python requirements/lock.py

$(BIN)/python:
	$(PYTHON) -m venv .venv

.venv/runtime: pyproject.toml requirements/runtime.txt | $(BIN)/python
	$(BIN)/python -m pip install --quiet -r requirements/runtime.txt -e .
	$(BIN)/python -m bn_engine.warmup
	touch $@

.venv/development: .venv/runtime requirements/development.txt
	$(BIN)/python -m pip install --quiet -r requirements/runtime.txt -r requirements/development.txt
	touch $@

.venv/image-python/installed: Dockerfile requirements/runtime.txt requirements/development.txt
	micromamba create --quiet --yes --prefix $(abspath $(@D)) --channel conda-forge pip \
		python=$$(sed -n 's/^ARG BASE_IMAGE=python:\([0-9.]*\).*/\1/p' Dockerfile)
	grep -v '^torch==' requirements/runtime.txt > $(@D)/runtime.txt
	$(@D)/bin/pip install --quiet -r $(@D)/runtime.txt -c requirements/development.txt pytest-xdist hypothesis polars psutil
	$(@D)/bin/pip install --quiet --no-deps -e .
	$(@D)/bin/python -m bn_engine.warmup
	touch $@
