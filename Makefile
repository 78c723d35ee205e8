PYTHON ?= python3
BIN := .venv/bin
# transformers needs tokenizers 0.2x, so 1.x lies in a folder of its own.
TOKENIZERS_1 := .venv/tokenizers-1
# Two references for the tests, with what they import. Their pins would downgrade numpy and what transformers needs.
UNPINNED := ai2-olmo-core==3.0.0 bettermap cached-path dataclass-extensions importlib_resources \
	mistral-common pycountry pydantic-extra-types
PYTEST := $(BIN)/python -m pytest -n 3 --dist loadgroup

.PHONY: demo test test-slow test-all lint docs bench

demo: .venv/core.stamp
	$(BIN)/python scripts/preprocess_pile.py

test: .venv/all.stamp
	$(PYTEST) -m "not slow" $(ARGS)

test-slow: .venv/all.stamp
	$(PYTEST) -m slow $(ARGS)
	PYTHONPATH=$(abspath $(TOKENIZERS_1)) $(PYTEST) tests/text/test_tokenizer*.py tests/text/test_word_cache.py \
		tests/text/test_preloading.py tests/scripts/test_preprocess_pile.py::test_golden_arrays

test-all: test test-slow

lint: .venv/all.stamp
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy

docs: .venv/core.stamp
	$(BIN)/python docs/make_keys.py > docs/keys.md

bench: .venv/all.stamp
	$(if $(CORPUS),,$(error Name a JSONL file: make bench CORPUS=my.jsonl.zst))
	PYTHONPATH=$(abspath $(TOKENIZERS_1)) $(BIN)/python tests/benchmarks/run.py "$(CORPUS)" $(ARGS)

.venv/core.stamp: pyproject.toml
	$(PYTHON) -m venv .venv
	$(BIN)/pip install --quiet -e .
	touch $@

.venv/all.stamp: pyproject.toml requirements.txt
	$(PYTHON) -m venv .venv
	$(BIN)/pip install --quiet -r requirements.txt
	$(BIN)/pip install --quiet --no-deps $(UNPINNED)
	$(BIN)/pip install --quiet --upgrade --no-deps --target $(TOKENIZERS_1) 'tokenizers>=1,<2'
	touch $@ .venv/core.stamp
