# Each target sets up what it needs in .venv. ARGS goes to pytest, or to the benchmark.
PYTHON ?= python3
BIN := .venv/bin

.PHONY: demo test test-slow test-cluster lint bench bench-speed bench-retries bench-commands soak simulate constraints

demo: .venv/has-postgres
	@$(BIN)/recrawl demo

test: .venv/has-test
	$(BIN)/pytest -n 5 --maxschedchunk 1 $(ARGS)

test-slow: .venv/has-test
	$(BIN)/pytest -n 5 --maxschedchunk 1 -m slow $(ARGS)

test-cluster: .venv/has-test
	$(BIN)/pytest -m cluster --every-database $(ARGS)

lint: .venv/has-test .venv/has-lint
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

bench: bench-speed bench-retries bench-commands

bench-commands: .venv/has-postgres
	$(BIN)/python -m benchmarks.commands $(ARGS)

bench-speed: .venv/has-test .venv/has-bench
	$(BIN)/python -m benchmarks.speed $(ARGS)

bench-retries: .venv/has-postgres
	$(BIN)/python -m benchmarks.retries $(ARGS)

soak: .venv/has-postgres
	$(BIN)/python -m benchmarks.soak $(ARGS)

simulate: .venv/has-test
	$(BIN)/python -m benchmarks.simulation $(ARGS)

constraints: .venv/has-test
	$(BIN)/uv pip compile pyproject.toml --all-extras --universal --python-version 3.11 --upgrade \
		--no-header --no-annotate --quiet --output-file constraints.txt

$(BIN)/pip:
	$(PYTHON) -m venv .venv

.PRECIOUS: .venv/has-%
.venv/has-%: pyproject.toml constraints.txt | $(BIN)/pip
	$(BIN)/pip install --quiet --constraint constraints.txt --editable '.[$*]'
	@touch $@
