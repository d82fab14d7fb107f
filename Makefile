# Each target first installs what it needs into .venv.
PYTHON ?= python3
BIN := .venv/bin
INSTALL := $(BIN)/python -m pip install --quiet --disable-pip-version-check --constraint constraints.txt --editable
PYTEST := $(BIN)/python -m pytest --numprocesses auto --dist loadfile

# Without cached bytecode, every daemon and command would first compile its sources.
unexport PYTHONDONTWRITEBYTECODE

.PHONY: demo install test test-slow test-all check

demo: install
	@$(BIN)/qmgr demo

install: .venv/with-qmgr

test: .venv/with-test
	$(PYTEST) -m "not slow" $(ARGS)

test-slow: .venv/with-check
	$(PYTEST) -m slow $(ARGS)

test-all: .venv/with-check
	$(PYTEST) $(ARGS)

check: .venv/with-check
	$(BIN)/ruff check . scripts/kafka-broker scripts/amqp-clients
	$(BIN)/ruff format --check . scripts/kafka-broker scripts/amqp-clients
	$(BIN)/mypy
	$(BIN)/mypy examples/retail
	$(BIN)/mypy --explicit-package-bases -p scripts.reference
	$(BIN)/lint-imports

$(BIN)/pip:
	@$(PYTHON) -c 'import sys; sys.exit(sys.version_info < (3, 11) and "qmgr needs Python 3.11 or later: make PYTHON=...")'
	$(PYTHON) -m venv .venv

.venv/with-qmgr: pyproject.toml constraints.txt | $(BIN)/pip
	$(INSTALL) .
	@touch $@

.venv/with-test: pyproject.toml constraints.txt | $(BIN)/pip
	$(INSTALL) '.[test,ha,kafka,sql,bench]'
	@touch $@ .venv/with-qmgr

.venv/with-check: pyproject.toml constraints.txt | $(BIN)/pip
	$(INSTALL) '.[test,ha,kafka,sql,bench,check]'
	@touch $@ .venv/with-test .venv/with-qmgr
