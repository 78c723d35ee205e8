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
	@# mypy must see scripts/ where a wheel has it: inside the package.
	rm -rf build/typed && mkdir -p build/typed && cp -r lmprep_common build/typed/ && cp -r scripts build/typed/lmprep_common/
	cd build/typed && ../../$(BIN)/mypy --config-file ../../pyproject.toml --cache-dir ../../.mypy_cache lmprep_common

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
