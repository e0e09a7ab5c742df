PYTHON ?= python3
BIN := .venv/bin

# These run a second time on PostgreSQL. `pytest --postgres` runs all, which takes too long here.
STORE_TESTS := $(patsubst %,tests/audit/test_%.py,evident keys backups) \
	$(patsubst %,tests/memory/test_%.py,gc snapshot) \
	$(patsubst %,tests/kernel/test_%.py,approvals at_most_once budgets embedding erasure faithful \
		index killed labels lending mail objects search serving trees windows)

.PHONY: setup lint packages test quick fuzz demo bench

setup: .venv/installed

$(BIN)/uv:
	$(PYTHON) -m venv .venv
	$(BIN)/pip install --quiet uv

.venv/installed: pyproject.toml | $(BIN)/uv
	$(BIN)/uv pip install --quiet --python $(BIN)/python --editable '.[dev]'
	touch $@

lint: setup
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

packages:
	sh .ci/packages

test: setup
	$(MAKE) --no-print-directory -j2 lint packages
	$(BIN)/pytest -n 2 --dist worksteal
	$(BIN)/pytest -n 2 --postgres $(STORE_TESTS)

quick: setup
	$(BIN)/pytest -n 2 -m 'not slow'

fuzz: setup
	$(BIN)/uv pip install --quiet --python $(BIN)/python --editable '.[fuzz]'
	$(BIN)/python -m tests.fuzz $(ONLY)

demo: | $(BIN)/uv
	$(BIN)/uv pip install --quiet --python $(BIN)/python --editable .
	$(BIN)/python examples/demo/demo.py $(if $(FOLDER),"$(FOLDER)")

.venv-bench/installed: pyproject.toml benchmarks/requirements.txt
	$(PYTHON) -m venv .venv-bench
	.venv-bench/bin/pip install --quiet --editable . --requirement benchmarks/requirements.txt
	touch $@

SRT := 0.0.84
.venv-bench/srt-$(SRT): .venv-bench/installed
	-npm install --silent --prefix .venv-bench --no-save --no-package-lock --ignore-scripts \
		--no-audit --no-fund @anthropic-ai/sandbox-runtime@$(SRT) && touch $@

bench: .venv-bench/srt-$(SRT)
	.venv-bench/bin/python -m benchmarks $(ONLY)
