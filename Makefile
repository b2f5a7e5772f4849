# Each target sets up what it needs in .venv. Without make, run the same commands by hand.
PYTHON ?= $(if $(filter Windows_NT,$(OS)),python,python3)
VENV ?= .venv
BIN := $(VENV)/$(if $(filter Windows_NT,$(OS)),Scripts,bin)
PY := "$(BIN)/python"
# Only what is imported gets compiled, and then once for the hundreds of processes that tests start.
INSTALL := $(PY) -m pip install --quiet --disable-pip-version-check --no-compile
unexport PYTHONDONTWRITEBYTECODE
STAMP = $(PY) -c "open('$@', 'w').close()"

.PHONY: demo test lint test-floors test-old-runtime test-gpu test-oldest

demo: $(VENV)/.base
	$(PY) -m graphopt demo

test: lint
	$(PY) -m pytest -q -n auto

lint: $(VENV)/.dev
	$(PY) -m ruff check .
	$(PY) -m ruff format --check .
	$(PY) -m mypy

# The oldest versions that pyproject.toml admits of the small libraries, ahead of those in .venv.
test-floors: $(VENV)/.dev
	$(INSTALL) --upgrade --target $(VENV)/floors $$($(PY) -m tests.floors)
	PYTHONPATH=$(VENV)/floors $(PY) -m pytest -q -n auto tests/base tests/cli tests/interface/test_pictures.py

# ONNX Runtime 1.17, which has wheels up to Python 3.12, in an environment of its own.
test-old-runtime: export GRAPHOPT_OLD_PYTHON = $(VENV)/old/$(notdir $(BIN))/python
test-old-runtime: $(VENV)/.dev
	$(PYTHON) -m venv --without-pip $(VENV)/old
	$(PY) -m pip --python $(VENV)/old install --quiet --no-compile --no-deps onnxruntime==1.17.3 "numpy<2"
	$(PY) -m pytest -q -n auto tests/runtimes/test_releases.py

test-gpu: export GRAPHOPT_REQUIRE_CUDA = 1
test-gpu: $(VENV)/.dev
	$(INSTALL) -e ".[cuda]"
	$(PY) -m pytest -q tests/gpu

test-oldest:
	$(MAKE) VENV=.venv-oldest PINS="onnx==1.23.0 onnxruntime-gpu==1.30.0" test

$(VENV)/pyvenv.cfg:
	$(PYTHON) -m venv $(VENV)

$(VENV)/.base: pyproject.toml $(VENV)/pyvenv.cfg
	$(INSTALL) -e .
	$(STAMP)

$(VENV)/.dev: pyproject.toml $(VENV)/pyvenv.cfg
	$(INSTALL) -e ".[dev]" $(PINS)
	$(STAMP)
