PYTHON ?= python3
BIN := .venv/bin

.PHONY: run test test-tensorflow test-jax lint benchmark

run: .venv/installed
	$(BIN)/adam-hp-resnet
	$(BIN)/adam-hp-transformer

# Keras fixes its backend at import, so each backend has a process of its own.
test: .venv/installed-dev
	$(MAKE) -j2 test-tensorflow test-jax

test-tensorflow test-jax: .venv/installed-dev
	KERAS_BACKEND=$(@:test-%=%) $(BIN)/python -m pytest -q -p no:cacheprovider

lint: .venv/installed-dev
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy

benchmark: .venv/installed-dev
	$(BIN)/pip install -q torch==2.13.0
	$(BIN)/python -m benchmarks.speed

.venv/installed: setup.py
	$(PYTHON) -m venv .venv
	$(BIN)/pip install -q -e .
	touch $@

.venv/installed-dev: .venv/installed
	$(BIN)/pip install -q -e ".[dev]"
	touch $@
