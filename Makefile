# Each target sets up what it needs in $(VENV).
PYTHON ?= python3
VENV ?= .venv
BIN := $(VENV)/bin
TYPED := tvmprec examples $(if $(wildcard benchmarks/*.py),benchmarks)

.PHONY: demo test lint bench gpu-check clean
.NOTPARALLEL: # Two installs into one environment would corrupt it.

# Compiles a pretrained ResNet-18 in three precisions, and classifies a photo with each.
demo: $(VENV)/demo.installed
	$(BIN)/python -m examples.demo

# make test TEST="-k packaging"
test: $(VENV)/test.installed $(VENV)/demo.installed
	$(BIN)/python -m pytest -n auto --maxprocesses 8 $(TEST)

lint: $(VENV)/test.installed $(VENV)/demo.installed
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy $(addprefix -p ,$(TYPED))
	$(BIN)/lint-imports --no-cache

# make bench BENCH=--help
bench: $(VENV)/bench.installed
	$(BIN)/python -m benchmarks.race $(BENCH)

# make gpu-check GPU_CHECK="--targets cuda-sm87"
gpu-check: $(VENV)/test.installed
	$(BIN)/python -m benchmarks.gpu_check $(GPU_CHECK)

clean:
	rm -rf .venv build dist *.egg-info .hypothesis .mypy_cache .pytest_cache .ruff_cache
	find benchmarks examples schedules tests tvmprec -name __pycache__ -prune -exec rm -rf {} +

# On pip, which comes last, so that an environment that was left half made is made again.
$(BIN)/pip:
	@$(PYTHON) -c 'import sys; sys.version_info >= (3, 11) or sys.exit( \
		"tvmprec needs Python 3.11 or later. Name one: make PYTHON=python3.11")'
	$(PYTHON) -m venv $(VENV)

$(VENV)/%.installed: pyproject.toml | $(BIN)/pip
	$(BIN)/python -m pip install --quiet --editable '.[$*]'
	@touch $@
