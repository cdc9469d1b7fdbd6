PYTHON ?= python3
EXTRAS ?= dev,qualcomm,tflite,transformers
BIN := .venv/bin
INSTALLED := .venv/.installed

.PHONY: demo test lint install

demo: $(INSTALLED)
	$(BIN)/python examples/ethos_u.py

test: $(INSTALLED)
	OMP_NUM_THREADS=1 NUMBA_NUM_THREADS=1 ORT_DISABLE_TELEMETRY=1 $(BIN)/python -m pytest -n 2 --durations=10

lint: $(INSTALLED)
	$(BIN)/ruff check
	$(BIN)/ruff format --check
	$(BIN)/mypy
	$(BIN)/lint-imports

install: $(INSTALLED)

# An existing .venv is kept, and gets what it lacks. torch goes first, so that no other package chooses its version.
$(INSTALLED): pyproject.toml constraints.txt
	test -x $(BIN)/python || $(PYTHON) -m venv .venv
	$(BIN)/python -m pip install --quiet torch==2.13.0
	$(BIN)/python -m pip install --quiet --constraint constraints.txt --editable ".[$(EXTRAS)]"
	touch $@
