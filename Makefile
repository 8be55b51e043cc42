PYTHON ?= python3
BIN := .venv/bin
PIP := $(BIN)/python -m pip install --quiet --constraint deploy/constraints.txt
UV := $(BIN)/uv --quiet --system-certs
INPUTS := pyproject.toml deploy/constraints.txt

.PHONY: install demo console test quick lint lowest wheels kafka chaos bench up down

install: .venv/.product

demo: .venv/.product
	$(BIN)/mvt-stream demo

console: .venv/.product
	$(BIN)/mvt-stream demo --console

# The processes already fill the cores, and idle BLAS threads would spin on them.
test: .venv/.kernels
	OPENBLAS_NUM_THREADS=1 MVT_TEST_KERNELS=$(CURDIR)/.venv/kernels MVT_TEST_FORK=1 \
	  $(BIN)/pytest --numprocesses 4 --dist loadfile --no-loadscope-reorder --durations 10

quick: .venv/.test
	OPENBLAS_NUM_THREADS=1 $(BIN)/pytest --quick --quiet --numprocesses 2

lint: .venv/.test
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy

# The tests, or those named in ONLY, with every dependency at its lower bound. It is a new environment each time.
# Its kernels are compiled for the plainest CPU, as the image's are.
lowest: .venv/.test
	$(UV) venv --clear --seed --python $(BIN)/python .venv-lowest
	sed -n 's/^ *"\([A-Za-z][^">]*\)>=\([^",;]*\).*/\1==\2/p' pyproject.toml > .venv-lowest/bounds.txt
	$(UV) pip install --python .venv-lowest --constraint .venv-lowest/bounds.txt --editable '.[test]'
	OPENBLAS_NUM_THREADS=1 NUMBA_CPU_NAME=generic NUMBA_CPU_FEATURES= NUMBA_CACHE_DIR=$(CURDIR)/.venv-lowest/kernels \
	  .venv-lowest/bin/pytest $(ONLY)

# Fails unless the pinned versions install with no compiler on every Python that pyproject.toml names.
# vw-estimators, which one test uses, is pure Python and has no wheel.
wheels: .venv/.test
	for version in $$(sed -n 's/.*:: Python :: \(3\.[0-9]*\)".*/\1/p' pyproject.toml); do \
	  $(UV) pip compile pyproject.toml --extra test --constraint deploy/constraints.txt --only-binary :all: \
	    --no-binary vw-estimators --python $(BIN)/python --python-version $$version > /dev/null || exit 1; \
	done

kafka: .venv/.product
	$(BIN)/python tests/support/broker.py .kafka 9092

chaos: .venv/.test
	$(BIN)/python -m tests.support.chaos --brokers $(or $(BROKERS),1)

bench: .venv/.peers
	$(BIN)/python -m tests.bench $(ONLY)

up:
	@deploy/write-env .env "$(EXPERIMENT)" "$(SOURCES)"
	deploy/compose $(if $(TRAFFIC),--profile traffic) $$(grep -q ^SOURCES_FILE= .env && echo --profile ingest) \
	  up --build --wait || { deploy/compose --profile ingest logs --tail 20 setup ingest; exit 1; }
	@echo "Up. The workers' API key, the console's key and Grafana's password (user admin) are in .env; see docs/deploy.md."

down:
	deploy/compose --profile traffic --profile ingest down

$(BIN)/python:
	$(PYTHON) -m venv .venv

.venv/.product: $(INPUTS) | $(BIN)/python
	$(PIP) --editable .
	@touch $@

.venv/.test: $(INPUTS) | $(BIN)/python
	$(PIP) uv
	$(UV) pip install --python $(BIN)/python --constraint deploy/constraints.txt --compile-bytecode --editable '.[test]'
	@touch $@

# Once for all the tests' processes, and from nothing, since numba's cache misses a change to a kernel in another file.
.venv/.kernels: .venv/.test $(wildcard stream/*.py stream/*/*.py) deploy/image/compile.py
	rm -rf .venv/kernels
	OPENBLAS_NUM_THREADS=1 NUMBA_CACHE_DIR=$(CURDIR)/.venv/kernels $(BIN)/python deploy/image/compile.py
	@touch $@

.venv/.peers: $(INPUTS) | $(BIN)/python
	$(PIP) --editable '.[test,peers]'
	@touch $@
