# Each target does its own set-up, in .venv.
PYTHON ?= python3
CONFIG ?= atari.yaml
BIN := .venv/bin
READY := .venv/.installed
# Only what is imported gets compiled, and then once: the tests start hundreds of interpreters.
unexport PYTHONDONTWRITEBYTECODE

.PHONY: train test lint bench gpu-check docs site
train: $(READY)
	$(BIN)/python -m simmaster.run --config $(CONFIG) $(ARGS)

# Many tests wait for other processes, so it takes three workers to fill two cores.
test: $(READY)
	$(BIN)/python -m pytest --numprocesses 3 --dist worksteal $(ARGS)

lint: $(READY)
	$(BIN)/ruff check
	$(BIN)/ruff format --check
	$(BIN)/mypy
	$(BIN)/lint-imports

bench: $(READY)
	$(BIN)/python benchmarks/throughput.py $(ARGS)

# A GPU machine often has its own torch and no network, so this builds .venv only if it finds no Python with torch.
# It prefers a .venv that is already there, unless PYTHON is given.
ifneq ($(filter gpu-check,$(MAKECMDGOALS)),)
FOUND := $(if $(and $(filter file,$(origin PYTHON)),$(wildcard $(READY))),$(BIN)/python,$(PYTHON))
HAS_TORCH := $(shell $(FOUND) -c 'import importlib.util; print(importlib.util.find_spec("torch") and "yes" or "")')
endif
gpu-check: $(if $(HAS_TORCH),,$(READY))
	$(if $(HAS_TORCH),$(FOUND),$(BIN)/python) scripts/gpu_check.py $(ARGS)

docs: $(READY)
	$(BIN)/python scripts/generate_reference.py
	$(BIN)/python scripts/generate_api.py

# A broken link or a page that the README's index lacks is an error.
site: $(READY)
	$(BIN)/sphinx-build --quiet --fresh-env --nitpicky --fail-on-warning --conf-dir docs . build/site

$(READY): pyproject.toml constraints.txt
	@$(PYTHON) -c 'import sys; sys.exit(sys.version_info < (3, 11) and "simmaster needs Python 3.11 or later. Try: make PYTHON=python3.11")'
	$(PYTHON) -m venv .venv
	$(BIN)/python -m pip install --no-compile --constraint constraints.txt --editable '.[dev]'
	@touch $@
