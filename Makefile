PYTHON ?= python3
VENV ?= .venv
BIN := $(VENV)/bin
GPU_LIBRARIES := $(VENV)/gpu-libraries
BIOME := $(VENV)/npm/node_modules/.bin/biome
SOURCES := pyproject.toml setup.py constraints.txt $(shell find engine -name '*.cpp' -o -name '*.h' -o -name '*.hpp')

.PHONY: demo test test-slow test-gpu gpu-offline lint

demo: $(VENV)/.installed
	@$(BIN)/kvbaton generate --config configs/demo.yaml "Explain in three sentences why the sky is blue."

test: $(VENV)/.installed-dev
	$(BIN)/pytest --numprocesses 2 --dist loadgroup -m "not slow"

test-slow: $(VENV)/.installed-dev $(GPU_LIBRARIES)/.installed
	GPU_LIBRARIES=$(GPU_LIBRARIES) $(BIN)/pytest --numprocesses 2 --dist loadgroup -m slow

test-gpu: $(VENV)/.installed-cuda
	$(BIN)/pytest -m gpu

# For a GPU host with no network: it uses the packages that $(PYTHON) has, and needs no Ray.
gpu-offline:
	$(PYTHON) -m kvbaton check --device cuda
	$(PYTHON) -m pytest -m gpu tests/gpu tests/transfer/links tests/transfer/tiers/test_contract.py tests/engine/sampling
	PYTHONPATH=. $(PYTHON) benchmarks/gpu.py

lint: $(VENV)/.installed-dev $(BIOME)
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports
	$(BIOME) lint --error-on-warnings kvbaton/monitor/page.js

$(BIOME): | $(BIN)/pip
	npm install --silent --no-audit --no-fund --prefix $(VENV)/npm @biomejs/biome@2.6.12

$(BIN)/pip:
	$(PYTHON) -m venv $(VENV)

$(VENV)/.installed: $(SOURCES) | $(BIN)/pip
	$(BIN)/pip install --quiet -c constraints.txt -e .
	@touch $@

$(VENV)/.installed-dev: $(SOURCES) | $(BIN)/pip
	$(BIN)/pip install --quiet -c constraints.txt -e '.[dev]'
	@touch $@ $(VENV)/.installed

$(GPU_LIBRARIES)/.installed: tests/gpu/libraries.txt | $(BIN)/pip
	rm -rf $(@D)
	$(BIN)/pip install --quiet --no-deps --no-compile --target $(@D) -r $<
	@mkdir -p $(@D) && touch $@

$(VENV)/.installed-cuda: $(VENV)/.installed-dev
	$(BIN)/pip install --quiet -c constraints.txt -e '.[dev,cuda]'
	@touch $@
