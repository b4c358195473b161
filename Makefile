# TORCH is what pip is asked for first, for example TORCH=torch==2.13.0 or
# TORCH="torch --index-url https://download.pytorch.org/whl/cpu".
TORCH ?= torch
PYTHON ?= python3
VENV ?= .venv
BIN := $(abspath $(VENV))/bin
export PATH := $(BIN):$(PATH)
SHELL := bash -o pipefail

# Containers often set this, and each of the tests' hundreds of processes would then compile nbkit anew.
unexport PYTHONDONTWRITEBYTECODE

# The stamp's name holds the torch choice, so that another choice installs again.
STAMP := $(VENV)/.installed-$(shell echo '$(TORCH)' | cksum | cut -d' ' -f1)

# The notebooks' saved outputs are final frames, from CPU ranks.
COMPARABLE := NBKIT_LIVE=0 CUDA_VISIBLE_DEVICES=
NBVAL := --nbval --nbval-current-env --nbval-sanitize-with notebooks/sanitize.cfg

# Parts run side by side, so that one computes while another waits. Each is a pytest of its own and not a
# worker that takes what comes, since the tests share ranks and should meet them in the same order every time.
JOBS ?= 5
TOGETHER := --no-print-directory --keep-going --jobs=$(JOBS)
LABELLED = 2>&1 | sed -u 's/^/[$@] /'
GROUP_TESTS := tests/group
# The group's tests wait more than the others, so they are two parts, which then end with the rest.
LATER_GROUP_TESTS := $(wildcard tests/group/test_[m-z]*.py)
TRAINING_TESTS := $(addprefix tests/,export mixing parallel training)
BROWSER_TESTS := tests/test_browser.py
CLUSTER_TESTS := tests/group/hosts/test_launchers.py
SYSTEM_TESTS := $(BROWSER_TESTS) $(CLUSTER_TESTS)
QUICK_TESTS := nbkit $(addprefix tests/,display tensors monitor/metrics test_public_api.py) \
	$(addprefix tests/group/,controller protocol hosts/test_placement.py test_values.py)
PORTABLE_TESTS := $(addprefix tests/group/test_,not_linux.py recovery.py whole_steps.py snapshots.py batch_size.py)

OLDEST_TORCH := pip 'pytorch=2.10=cpu_generic*'
TEST_TOOLS := hypothesis nbval pytest-timeout
HOSTED_TESTS := tests/hosted $(addprefix tests/group/test_,magics.py namespace.py scripts.py scope.py steering.py lingering.py)
LOWEST_TESTS := nbkit tests/hosted tests/doctor tests/media tests/monitor/memory tests/test_storage.py \
	tests/test_stored_pickles.py $(addprefix tests/group/test_,values.py large_values.py snapshots.py) \
	tests/training/test_checkpoint.py

.PHONY: lab test quick lint unit unit-group unit-group-2 unit-training unit-rest unit-quick nbval system browser \
	cluster gpu gpu-coverage compat portable colab lowest notebooks bench docs

lab: $(STAMP)
	$(BIN)/jupyter lab $(if $(filter 0,$(shell id -u)),--allow-root) --notebook-dir=. notebooks/01_first_group.ipynb

test: $(STAMP)
	@$(MAKE) $(TOGETHER) unit nbval lint

quick: $(STAMP)
	@$(MAKE) $(TOGETHER) unit-quick lint

lint: $(STAMP)
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

unit: unit-group unit-group-2 unit-training unit-rest

unit-group: $(STAMP)
	@$(BIN)/pytest $(GROUP_TESTS) $(addprefix --ignore=,$(SYSTEM_TESTS) $(LATER_GROUP_TESTS)) $(LABELLED)

unit-group-2: $(STAMP)
	@$(BIN)/pytest $(LATER_GROUP_TESTS) $(LABELLED)

unit-training: $(STAMP)
	$(BIN)/pytest $(TRAINING_TESTS) $(LABELLED)

unit-rest: $(STAMP)
	$(BIN)/pytest $(addprefix --ignore=,$(GROUP_TESTS) $(TRAINING_TESTS) $(SYSTEM_TESTS)) \
		--ignore=tests/gpu --ignore=tests/test_guides.py $(LABELLED)

unit-quick: $(STAMP)
	$(BIN)/pytest --quiet $(QUICK_TESTS)

# The tests that need more than pip installs: Chromium, Slurm and Open MPI, and a GPU or a compiler.
system: $(STAMP)
	@$(MAKE) $(TOGETHER) browser cluster gpu

browser: $(STAMP)
	$(BIN)/pytest $(BROWSER_TESTS) $(LABELLED)

cluster: $(STAMP)
	$(BIN)/pytest $(CLUSTER_TESTS) $(LABELLED)

# On a real GPU if there is one, and otherwise on the stand-in.
gpu: $(STAMP)
	$(BIN)/python -m tests.stand_in -m pytest -m gpu $(LABELLED)

gpu-coverage: $(STAMP)
	$(BIN)/python -m tests.stand_in -m coverage run -m pytest -m gpu
	$(BIN)/python -m tests.stand_in.unreached

# The paths that nbkit takes on macOS.
portable: $(STAMP)
	PYTHONPATH=$(abspath tests/not_linux) $(BIN)/pytest $(PORTABLE_TESTS) $(LABELLED)

nbval: $(STAMP)
	$(COMPARABLE) $(BIN)/pytest $(NBVAL) notebooks/*.ipynb $(LABELLED)

# Another platform, and other versions than the newest. Their Python and CPU build of torch come from conda-forge.
compat: $(STAMP) $(VENV)/colab/.installed $(VENV)/lowest/.installed
	@$(MAKE) $(TOGETHER) portable colab lowest

colab: $(VENV)/colab/.installed
	PATH="$(abspath $(VENV))/colab/bin:$$PATH" python -m pytest $(HOSTED_TESTS) $(LABELLED)
	PATH="$(abspath $(VENV))/colab/bin:$$PATH" $(COMPARABLE) python -m pytest $(NBVAL) notebooks/0[12]_*.ipynb $(LABELLED)

lowest: $(VENV)/lowest/.installed
	PATH="$(abspath $(VENV))/lowest/bin:$$PATH" python -m pytest $(LOWEST_TESTS) $(LABELLED)

# Colab's packages go in first, and nbkit must then install without changing one of them.
$(VENV)/colab/.installed: pyproject.toml tests/hosted/colab.txt
	micromamba create --quiet --yes --prefix $(abspath $(@D)) --channel conda-forge python=3.13 $(OLDEST_TORCH)
	$(@D)/bin/pip install --quiet --requirement tests/hosted/colab.txt $(TEST_TOOLS) torchdata
	$(@D)/bin/pip install --quiet --constraint tests/hosted/colab.txt --editable .
	touch $@

$(VENV)/lowest/.installed: pyproject.toml
	micromamba create --quiet --yes --prefix $(abspath $(@D)) --channel conda-forge python=3.11 $(OLDEST_TORCH)
	sed -n '/^dependencies/,/^]/s/ *"\(.*\)>=\(.*\)",/\1==\2/p' pyproject.toml | grep -v '^torch' > $(@D)/floors.txt
	$(@D)/bin/pip install --quiet --constraint $(@D)/floors.txt --editable '.[omegaconf]' ipykernel playwright $(TEST_TOOLS)
	touch $@

# To read the site, run `python -m http.server --bind 127.0.0.1 --directory site`.
docs: $(STAMP)
	$(BIN)/mkdocs build --strict
	$(BIN)/pytest tests/test_guides.py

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
