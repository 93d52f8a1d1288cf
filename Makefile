PYTHON ?= python3
BIN := .venv/bin

.PHONY: demo up test lint docs site bench bench-scale bench-quality

demo: .venv/product
	$(BIN)/banditflow demo

up: .venv/product
	$(BIN)/banditflow up

# Tests start many processes, each of which would compile the package again if it could keep no bytecode.
test: .venv/tools
	OPENBLAS_NUM_THREADS=1 PYTHONDONTWRITEBYTECODE= $(BIN)/pytest -n 2 --dist loadgroup -m 'not slow'

lint: .venv/tools
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

docs: .venv/tools
	$(BIN)/python -m tests.reference

site: .venv/docs
	$(BIN)/mkdocs build

bench: .venv/bench
	$(BIN)/python -m benchmarks speed

bench-scale: .venv/bench
	$(BIN)/python -m benchmarks scale

bench-quality: .venv/bench
	OPENBLAS_NUM_THREADS=1 $(BIN)/python -m benchmarks quality

.venv/product: pyproject.toml constraints.txt
	$(PYTHON) -m venv .venv
	$(BIN)/pip install --quiet -c constraints.txt -e .
	touch $@

.venv/tools: .venv/product
	$(BIN)/pip install --quiet -c constraints.txt -e '.[dev]'
	touch $@

.venv/docs: .venv/product
	$(BIN)/pip install --quiet -c constraints.txt -e '.[docs]'
	touch $@

.venv/bench: .venv/product
	$(BIN)/pip install --quiet -c constraints.txt -e '.[bench]'
	touch $@
