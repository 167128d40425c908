PYTHON ?= python3
BIN := .venv/bin

CUDA_BIN := .venv-cuda/bin
CUDA_TORCH := torch==2.14.1
# Without a real GPU, every process of `make test-cuda` loads the simulated one.
SIMULATED = $(shell nvidia-smi -L >/dev/null 2>&1 || echo PYTHONPATH=$(CURDIR)/tests/gpu/simulator SIMCUDA=asserts,tf32,atomics)

.PHONY: demo test test-cuda test-all lint bench

demo: .venv/demo.stamp
	$(BIN)/pytest configs/

lint: .venv/dev.stamp
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

# Idle OpenMP threads that spin would take the core of the other worker.
test: lint
	$(BIN)/pytest configs/ --noether-train-smoke --noether-strict
	GOMP_SPINCOUNT=1000 $(BIN)/pytest tests/ -n 2 --dist loadfile

test-cuda: .venv-cuda/dev.stamp
	@echo "GPU: $(if $(SIMULATED),simulated,real)"
	$(SIMULATED) $(CUDA_BIN)/pytest configs/ --noether-train-smoke --noether-strict --noether-device=cuda
	$(SIMULATED) NOETHER_TEST_DEVICE=cuda $(CUDA_BIN)/pytest -n 2 --dist loadfile \
		tests/gpu tests/adapters $(addprefix tests/checks/,model trainer optimizer callback smoke)

test-all: test test-cuda
	$(BIN)/pytest tests/ -m slow

bench: .venv/dev.stamp
	$(BIN)/python -m benchmarks.speed $(ARGS)

$(BIN)/pip:
	$(PYTHON) -m venv .venv

.venv-cuda/dev.stamp: pyproject.toml constraints.txt
	$(PYTHON) -m venv .venv-cuda
	grep -v '^torch==' constraints.txt > .venv-cuda/constraints.txt
	$(CUDA_BIN)/pip install --quiet --constraint .venv-cuda/constraints.txt $(CUDA_TORCH) --editable '.[dev]'
	touch $@

.venv/demo.stamp: pyproject.toml constraints.txt | $(BIN)/pip
	$(BIN)/pip install --quiet --constraint constraints.txt --editable .
	touch $@

.venv/dev.stamp: pyproject.toml constraints.txt | $(BIN)/pip
	$(BIN)/pip install --quiet --constraint constraints.txt --editable '.[dev]'
	touch $@ .venv/demo.stamp
