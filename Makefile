# Each target sets up what it needs, in .venv. Python 3.11 or newer is all that it takes.
PYTHON ?= python3
BIN := .venv/bin
# uv, if it is there, installs several times as fast.
PIP := $(if $(shell command -v uv),uv pip,$(BIN)/python -m pip)
INSTALL := VIRTUAL_ENV=.venv $(PIP) install --constraint constraints.txt
# What checks the console's JavaScript. It needs Node.js, which nothing that we ship does.
JS_TOOLS := @biomejs/biome@2.6.12 typescript@7.1.2
JS_BIN := .venv/js/node_modules/.bin

.PHONY: run test coverage soak moving bench chaos images lint format constraints

run: .venv/run-installed ## Serve the example project. Add flags with ARGS="--port 8000".
	$(BIN)/deerflow serve $(ARGS)

test: .venv/dev-installed ## Run the tests. With POSTGRES_URL set, also those on Postgres.
	$(BIN)/python -m pytest --numprocesses 2 --dist loadfile $(ARGS)

coverage: .venv/dev-installed ## Run the tests, and list the lines that none of them ran.
	$(BIN)/coverage erase
	$(BIN)/coverage run -m pytest --numprocesses 2 --dist loadfile --timeout 300 $(ARGS)
	$(BIN)/coverage combine --quiet
	$(BIN)/coverage report

SEED ?= 2
soak: .venv/dev-installed ## Search at length for wrong state and server errors. SEED=3 searches elsewhere.
	MODES_SEQUENCES=100 MODES_SEED=$(SEED) FUZZ_EXAMPLES=30 FUZZ_SEED=$(SEED) \
	VALUES_SEQUENCES=1000 VALUES_SEED=$(SEED) \
	$(BIN)/python -m pytest --numprocesses 2 --timeout 0 $(ARGS) \
		tests/runtime/test_modes_machine.py tests/gateway/test_fuzzing.py tests/checkpoint/test_exactness.py

moving: .venv/dev-installed ## Test moving in from the real Aegra and `langgraph dev`, and record them anew.
	$(if $(POSTGRES_URL),,$(error Aegra needs Postgres: set POSTGRES_URL))
	RECORD_PEERS=1 $(BIN)/python -m pytest --timeout 0 tests/moving/test_peers.py $(ARGS)

bench: .venv/dev-installed ## Measure this server and its peers. See benchmarks/README.md.
	$(BIN)/python -m benchmarks $(ARGS)

chaos: .venv/dev-installed ## Kill and freeze processes, crash their Postgres, and count the turns.
	$(BIN)/python -m benchmarks.chaos $(ARGS)

ENGINE ?= docker
images: .venv/dev-installed ## Build and run images of projects of each kind. Or ENGINE=podman.
	CONTAINER_ENGINE=$(ENGINE) BUILDAH_FORMAT=docker \
	$(BIN)/python -m pytest --timeout 900 $(ARGS) tests/image/test_builds.py

lint: .venv/dev-installed .venv/js-installed
	$(BIN)/ruff check
	$(BIN)/ruff format --check
	$(BIN)/mypy
	$(BIN)/lint-imports
	$(JS_BIN)/biome check --error-on-warnings
	$(JS_BIN)/tsc --project jsconfig.json
	$(JS_BIN)/tsc --project jsconfig.json --checkJs false --noImplicitAny --strictNullChecks

format: .venv/dev-installed .venv/js-installed
	$(BIN)/ruff check --fix --quiet
	$(BIN)/ruff format
	$(JS_BIN)/biome check --write

constraints: .venv/dev-installed ## Pin the versions that are installed.
	VIRTUAL_ENV=.venv $(PIP) freeze --exclude-editable > constraints.txt

$(BIN)/python:
	$(PYTHON) -c 'import sys; sys.version_info >= (3, 11) or sys.exit("Python 3.11 or newer is needed: make PYTHON=python3.11")'
	$(PYTHON) -m venv .venv

.venv/run-installed: pyproject.toml constraints.txt | $(BIN)/python
	$(INSTALL) --editable .
	touch $@

.venv/dev-installed: pyproject.toml constraints.txt | $(BIN)/python
	$(INSTALL) --editable '.[dev]'
	touch $@ .venv/run-installed

.venv/js-installed: Makefile | $(BIN)/python
	npm install --prefix .venv/js --no-save --no-package-lock --no-audit --no-fund $(JS_TOOLS)
	touch $@
