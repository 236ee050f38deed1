# Every target sets up what it needs in .venv. It takes only Python 3.11+ and make.
PYTHON ?= python3
BIN := .venv/bin
# The commit that `make bench` also measures the working tree against.
AGAINST ?= e900642

.PHONY: run test test-slow test-uvicorn test-lowest lint bench soak lock

run: .venv/runtime
	@$(BIN)/bnserve serve $(ARGS)

test: .venv/development
	$(BIN)/pytest -n 2 --dist loadfile -m "not slow" $(ARGS)

test-slow: .venv/development
	$(BIN)/pytest -n 2 -m slow $(ARGS)

test-uvicorn: .venv/development
	$(BIN)/pytest -n 2 --dist loadfile -m "not slow" --http-protocol uvicorn tests/service tests/tables/test_http.py tests/durability/test_limits.py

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
	$(BIN)/python -m benchmarks.kernels
	$(BIN)/python -m benchmarks.local
	$(BIN)/python -m benchmarks.capacity
	$(BIN)/python -m benchmarks.monitoring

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
