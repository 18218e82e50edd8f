# Each target sets up what it needs in $(VENV). ARGS goes to pytest or the soak: make test ARGS="-k ledger"
VENV ?= .venv
BIN := $(VENV)/bin
# The first of these that is new enough is used.
PYTHON ?= python3 python3.14 python3.13 python3.12 python3.11
# Each has a cluster of its own. A file stays with one worker, as its tests may share an install.
WORKERS ?= 4
ON_CLUSTERS = --numprocesses=$(WORKERS) --dist=loadfile
INSTALL := $(BIN)/python -m pip install --quiet --disable-pip-version-check --editable

.PHONY: help demo test test-node test-slow test-vm test-gpu test-matrix soak soak-network bench lint proto record
# Two installs into one environment would trip over each other.
.NOTPARALLEL:

help:
	@echo "make demo       the whole life cycle on a simulated node"
	@echo "make test       the tests that need neither root nor a cluster"
	@echo "make test-node  the tests on a real kubelet (needs root; see docs/testing.md)"
	@echo "make test-slow  the tests on a real kubelet that take too long for CI (the same)"
	@echo "make test-vm    the tests on a real kernel, in a virtual machine (the same)"
	@echo "make test-gpu   the tests on this machine's NVIDIA GPUs (needs root and cc)"
	@echo "make test-matrix  some of those on each Kubernetes release (SETUPS=1.34.3-alpha for one)"
	@echo "make soak       500 pods and 100 faults on a real kubelet (needs root; ARGS=--help for more)"
	@echo "make soak-network  100 pods on a claimed network, with the agent and containerd killed (the same)"
	@echo "make bench      speed and memory on a real kubelet (needs root; see docs/performance.md)"
	@echo "make lint       style, types and layers"
	@echo "make proto      generate the message modules from the .proto files"
	@echo "make record     record the virtual machine's /sys, /dev and udev database for the quick tests (needs root)"

demo: $(VENV)/.installed
	$(BIN)/devlet demo

test: $(VENV)/.installed-dev
	$(BIN)/python -m pytest --numprocesses=auto --maxprocesses=8 --dist=worksteal -rfEs --ignore=tests/node --ignore=tests/vm --ignore=tests/gpu $(ARGS)

test-node: $(VENV)/.installed-dev
	$(BIN)/python -m pytest $(ON_CLUSTERS) -rfEs --durations=5 -m "not slow" tests/node $(ARGS)

test-slow: $(VENV)/.installed-dev
	$(BIN)/python -m pytest $(ON_CLUSTERS) -rfEs --durations=5 -m slow tests/node $(ARGS)

test-vm: $(VENV)/.installed-dev
	$(BIN)/python -m pytest -rfEs --durations=5 tests/vm $(ARGS)

test-gpu: $(VENV)/.installed-dev
	$(BIN)/python -m pytest -rfEs tests/gpu $(ARGS)

test-matrix: WORKERS = 3
test-matrix: $(VENV)/.installed-dev
	@$(BIN)/python -m dev.harness.matrix --setups="$(SETUPS)" $(ON_CLUSTERS) $(ARGS)

soak: $(VENV)/.installed
	$(BIN)/python -m dev.soak $(ARGS)

soak-network: $(VENV)/.installed
	$(BIN)/python -m dev.soak.network $(ARGS)

bench: $(VENV)/.installed-dev
	@$(BIN)/python -m dev.bench $(ARGS)

lint: $(VENV)/.installed-dev
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy src dev
	$(BIN)/lint-imports

proto: $(VENV)/.installed-dev
	$(BIN)/python dev/scripts/generate_proto.py

record: $(VENV)/.installed
	$(BIN)/python -m dev.harness.record

$(VENV)/.installed: pyproject.toml $(BIN)/pip | $(BIN)/python
	$(INSTALL) .
	@touch $@

$(VENV)/.installed-dev: pyproject.toml $(BIN)/pip | $(BIN)/python
	$(INSTALL) '.[dev]'
	@touch $(VENV)/.installed $@

# pip is missing if the last try was cut short, and python if its interpreter has been removed since.
$(BIN)/pip: | $(BIN)/python
	@test -e $@ || $(BIN)/python -m ensurepip --default-pip

$(BIN)/python:
	@for python in $(PYTHON) ""; do \
	  [ -n "$$python" ] || { echo "devlet needs Python 3.11 or later, and none of these is: $(PYTHON)." \
	    "Install one, or name it: make PYTHON=/path/to/python" >&2; exit 1; }; \
	  "$$python" -c 'import sys; sys.exit(sys.version_info < (3, 11))' 2>/dev/null && break; \
	done; \
	"$$python" -c 'import ensurepip, venv' 2>/dev/null || { echo "$$python cannot make a virtual environment, as its" \
	  "venv or ensurepip module is missing. On Debian and Ubuntu, install python3-venv." >&2; exit 1; }; \
	echo "$$python -m venv $(VENV)"; \
	rm -f $(BIN)/python* $(VENV)/.installed*; \
	"$$python" -m venv $(VENV)
