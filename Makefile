PYTHON ?= python3
TENSORFLOW_PYTHON ?= $(PYTHON)
BIN := .venv/bin
INSTALLED := .venv/.installed
.DEFAULT_GOAL := demo
PARALLEL := OMP_NUM_THREADS=1 $(BIN)/pytest -q -n auto --maxprocesses 8 --dist worksteal

.PHONY: install demo test test-slow test-tensorflow test-gpu test-models test-install benchmark lint samples docs pictures

install: $(INSTALLED)

demo: $(INSTALLED)
	$(BIN)/bndiag scan sample_models/constant_channel.onnx --input sample_models/inputs.npy

test: $(INSTALLED)
	$(PARALLEL)

test-slow: $(INSTALLED)
	$(PARALLEL) -m "slow and not gpu"

test-tensorflow: $(INSTALLED)
	$(BIN)/pip install -q -e '.[tensorflow,litert]' tf2onnx
	$(BIN)/pytest -q tests/sides/test_tensorflow_originals.py

test-gpu: $(INSTALLED)
	$(BIN)/pytest -q -m gpu

test-models: $(INSTALLED)
	$(BIN)/pip install -q -e '.[models]'
	$(BIN)/pytest -q -m download

test-install: $(INSTALLED)
	$(BIN)/pytest -q -m install

benchmark: $(INSTALLED)
	$(BIN)/pip install -q -e '.[benchmarks]'
	$(BIN)/python -m tests.benchmarks $(ARGS)

lint: $(INSTALLED)
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports --no-cache

docs: $(INSTALLED)
	$(BIN)/python docs/generate.py

pictures: $(INSTALLED)
	$(BIN)/python -m docs.pictures

samples: $(INSTALLED)
	$(BIN)/python -m sample_models.make_samples
	$(BIN)/python -m sample_models.digits
	$(TENSORFLOW_PYTHON) sample_models/run_in_tensorflow.py

$(INSTALLED): pyproject.toml
	$(PYTHON) -m venv .venv
	$(BIN)/pip install -q $(PIP_FLAGS) -e '.[dev]'
	touch $@
