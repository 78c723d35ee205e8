PYTHON ?= python3
BIN := .venv/bin

.PHONY: demo test lint bench

demo: .venv/core.stamp
	$(BIN)/python scripts/preprocess_pile.py

test: .venv/all.stamp
	$(BIN)/python -m pytest -n 3 --dist loadgroup $(ARGS)

lint: .venv/all.stamp
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy

bench: .venv/all.stamp
	$(if $(CORPUS),,$(error Name a JSONL file: make bench CORPUS=my.jsonl.zst))
	$(BIN)/python tests/benchmarks/run.py "$(CORPUS)" $(ARGS)

.venv/core.stamp: pyproject.toml
	$(PYTHON) -m venv .venv
	$(BIN)/pip install --quiet -e .
	touch $@

.venv/all.stamp: pyproject.toml requirements.txt
	$(PYTHON) -m venv .venv
	$(BIN)/pip install --quiet -r requirements.txt
	touch $@ .venv/core.stamp
