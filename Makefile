# TORCH is what pip is asked for first, for example TORCH=torch==2.13.0 or
# TORCH="torch --index-url https://download.pytorch.org/whl/cpu".
TORCH ?= torch
PYTHON ?= python3
VENV ?= .venv
BIN := $(abspath $(VENV))/bin
export PATH := $(BIN):$(PATH)

# The stamp's name holds the torch choice, so that another choice installs again.
STAMP := $(VENV)/.installed-$(shell echo '$(TORCH)' | cksum | cut -d' ' -f1)

# The notebooks' saved outputs are final frames, from CPU ranks.
COMPARABLE := NBKIT_LIVE=0 CUDA_VISIBLE_DEVICES=

.PHONY: lab test lint unit nbval notebooks bench

lab: $(STAMP)
	$(BIN)/jupyter lab $(if $(filter 0,$(shell id -u)),--allow-root) --notebook-dir=. notebooks/01_first_group.ipynb

test: lint unit nbval

lint: $(STAMP)
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

unit: $(STAMP)
	$(BIN)/pytest

nbval: $(STAMP)
	$(COMPARABLE) $(BIN)/pytest --nbval --nbval-current-env --nbval-sanitize-with notebooks/sanitize.cfg notebooks

# Refreshes the saved outputs, in the form that nbval compares.
notebooks: $(STAMP)
	$(COMPARABLE) $(BIN)/jupyter nbconvert --execute --inplace --ExecutePreprocessor.record_timing=False \
		--ExecutePreprocessor.store_widget_state=False --coalesce-streams notebooks/*.ipynb

bench: $(STAMP)
	$(BIN)/pip install --quiet --editable '.[bench]'
	$(BIN)/python -m benchmarks

$(STAMP): pyproject.toml
	$(PYTHON) -m venv $(VENV)
	$(BIN)/pip install --quiet $(foreach word,$(TORCH),'$(word)')
	$(BIN)/pip install --quiet --editable '.[dev]'
	rm -f $(VENV)/.installed-*
	touch $@
