PYTHON ?= python3
BIN := .venv/bin
SOURCES := algorithms configs datasets orchestrator

.PHONY: install demo test test-cluster test-gpu bench lint typecheck

install: .venv/installed

.venv/installed: pyproject.toml constraints.txt
	test -x $(BIN)/python || $(PYTHON) -m venv .venv
	$(BIN)/python -m pip install --quiet --constraint constraints.txt --editable '.[dev]'
	touch $@

demo: install
	$(BIN)/metatrail run experiment=demo

test: install
	$(BIN)/pytest

test-cluster: install
	$(BIN)/pytest -m cluster

# Runs on the Python that has your PyTorch, with nothing installed.
test-gpu: .typing
	PYTHONPATH=.typing:.:$$PYTHONPATH $(PYTHON) tests/gpu/run.py

bench: install
	$(BIN)/python -m benchmarks

lint: typecheck
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	PYTHONPATH=.typing $(BIN)/lint-imports

typecheck: install .typing
	$(BIN)/mypy

# Static tools and a bare Python cannot follow the package mapping in pyproject.toml, so they read these links.
.typing:
	mkdir -p $@/metatrail
	for folder in $(SOURCES); do ln -s ../../$$folder $@/metatrail/$$folder; done
