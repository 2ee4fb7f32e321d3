# Each target but gpu-report sets up its own environment in $(VENV).
PYTHON ?= python3
VENV ?= .venv
OLDEST ?= .venv-oldest
BIN := $(VENV)/bin
ARCHITECTURES := sm_80 sm_89 sm_90 sm_100
OLDEST_ARCHITECTURES := $(ARCHITECTURES)
NATIVE := $(shell find csrc tests -name '*.cpp' -o -name '*.h' -o -name '*.cu' -o -name '*.cuh')
BUILD_INPUTS := pyproject.toml setup.py $(filter csrc/%,$(NATIVE)) $(wildcard csrc/*.py) \
	fastdp/kernels/native/_C.pyi
# One thread for each test process, since there is one process for each core.
PYTEST := OMP_NUM_THREADS=1 $(BIN)/python -m pytest -q -n auto --dist worksteal

.PHONY: demo test test-quick lint format bench compile-check compile-check-oldest test-oldest gpu-report

demo: $(VENV)/.demo
	$(BIN)/python examples/digits.py

test: $(VENV)/.dev
	$(PYTEST) $(ARGS)

test-quick: $(VENV)/.dev
	$(PYTEST) -m "not slow and not download" $(ARGS)

lint: $(VENV)/.dev
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/lint-imports --no-cache
	$(BIN)/mypy
	$(BIN)/clang-format --dry-run --Werror $(NATIVE)

format: $(VENV)/.dev
	$(BIN)/ruff check --fix-only .
	$(BIN)/ruff format .
	$(BIN)/clang-format -i $(NATIVE)

bench: $(VENV)/.dev
	$(BIN)/python benchmarks/step.py $(ARGS)

compile-check: $(VENV)/.dev
	$(BIN)/python -m fastdp check --compile $(ARCHITECTURES)

# These two use the oldest supported torch and Triton.
compile-check-oldest: $(OLDEST)/.ready
	$(OLDEST)/bin/python -m fastdp check --compile $(OLDEST_ARCHITECTURES)

# On the extension that was built in place. The accountant does not use torch, and
# compile-check-oldest covers the models' launches.
test-oldest: $(OLDEST)/.ready $(VENV)/.dev
	OMP_NUM_THREADS=1 $(OLDEST)/bin/python -m pytest -q --cases-each 4 \
		tests/distributed tests/kernels/triton tests/engine tests/nn tests/privacy \
		tests/torch_compat tests/test_clipper.py tests/test_losses.py tests/test_steps.py \
		tests/cuda/test_simulated.py::test_small_models \
		--ignore tests/privacy/test_accountant.py --ignore tests/engine/compile \
		--ignore tests/kernels/triton/test_model_cases.py

# Installs nothing, so that it works offline with the packages at hand.
gpu-report:
	$(PYTHON) benchmarks/gpu_report.py $(ARGS)

$(BIN)/python:
	$(PYTHON) -m venv $(VENV)

$(VENV)/.demo: $(BUILD_INPUTS) | $(BIN)/python
	$(BIN)/python -m pip install -q -e '.[demo]'
	touch $@

$(VENV)/.dev: $(BUILD_INPUTS) | $(BIN)/python
	$(BIN)/python -m pip install -q -e '.[test,lint]'
	touch $@ $(VENV)/.demo

# Triton 3.6's interpreter does not run on NumPy 2.4.
$(OLDEST)/.ready:
	$(PYTHON) -m venv $(OLDEST)
	$(OLDEST)/bin/python -m pip install -q 'torch==2.11.*' 'numpy<2.4' pytest scipy cryptography \
		dp-accounting
	touch $@
