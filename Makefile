PYTHON ?= python3
VENV ?= .venv
CUDA_VENV ?= $(VENV)-cuda
CONSTRAINTS ?= constraints.txt
BIN := $(VENV)/bin
# Compiling every module of every package takes minutes, so Python compiles and keeps those that are imported.
unexport PYTHONDONTWRITEBYTECODE
INSTALL := $(BIN)/pip install -q --no-compile -c $(CONSTRAINTS)
STAND_IN := PYTHON=$(CUDA_VENV)/bin/python tests/cuda_standin/run

.PHONY: demo plan test test-slow test-all test-cuda test-gpu lint bench bench-modelled bench-long bench-peers bench-cuda bench-gpu

demo: $(VENV)/installed
	$(BIN)/partitioner demo $(ARGS)

plan: ARGS = llama-3.1-8b --hardware rtx4090 --batch 4 --out plan.html
plan: $(VENV)/installed
	$(BIN)/partitioner plan $(ARGS)

test: $(VENV)/dev
	$(BIN)/pytest -q -n auto --maxprocesses 4 -m "not slow" $(ARGS)

test-slow: $(VENV)/dev
	$(BIN)/pytest -q -n auto --maxprocesses 4 -m slow $(ARGS)

test-all: $(VENV)/dev
	$(BIN)/pytest -q -n auto --maxprocesses 4 $(ARGS)

# PyTorch's CUDA build under the stand-in driver, which gives each process a card of its own. It needs no GPU.
test-cuda: $(CUDA_VENV)/installed
	$(STAND_IN) $(CUDA_VENV)/bin/pytest -q -n auto --maxprocesses 4 -m "gpu or (versions and not slow)" $(ARGS)

# One process, because these tests read the CUDA allocator's peak.
test-gpu: $(VENV)/dev
	@$(BIN)/python -c "import sys, torch; sys.exit(0 if torch.cuda.is_available() else 'PyTorch sees no CUDA device')"
	$(BIN)/pytest -q -m gpu $(ARGS)

lint: $(VENV)/dev
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy partitioner
	$(BIN)/lint-imports

# Each of these rewrites its tables in docs/performance.md. ARGS="peers tiered" runs only those scripts.
bench bench-modelled bench-long: $(VENV)/dev
	$(BIN)/python tests/benchmarks/figures.py $@ $(ARGS)

bench-cuda: $(CUDA_VENV)/installed
	STANDIN_VALUES=0 $(STAND_IN) $(CUDA_VENV)/bin/python tests/benchmarks/figures.py $@ "on_cuda.py full-card" dry_runs "desktop.py pinned"
	STANDIN_VALUES=0 STANDIN_MIB=491520 $(STAND_IN) $(CUDA_VENV)/bin/python tests/benchmarks/figures.py $@ "on_cuda.py launches" host_time
	$(STAND_IN) $(CUDA_VENV)/bin/python tests/benchmarks/figures.py $@ "on_cuda.py trainer"

# It uses whichever of deepspeed, bitsandbytes and liger-kernel are installed. ARGS="--device virtual" rehearses.
bench-gpu: $(VENV)/dev
	PATH="$(abspath $(BIN)):$$PATH" PYTHONPATH=tests $(BIN)/python tests/benchmarks/gpu.py $(ARGS)

# DeepSpeed compiles its CPU Adam on first use, which needs a C++ compiler, and ninja on the path.
bench-peers: $(VENV)/peers
	PATH="$(abspath $(BIN)):$$PATH" DS_ACCELERATOR=cpu $(BIN)/python tests/benchmarks/figures.py $@ $(ARGS)

$(VENV)/installed: pyproject.toml $(CONSTRAINTS)
	$(PYTHON) -m venv $(VENV)
	$(INSTALL) -e .
	touch $@

$(VENV)/dev: pyproject.toml $(CONSTRAINTS)
	$(PYTHON) -m venv $(VENV)
	$(INSTALL) -e ".[test,lint]"
	touch $@ $(VENV)/installed

# The CUDA build names its own Triton.
$(CUDA_VENV)/installed: pyproject.toml $(CONSTRAINTS)
	$(PYTHON) -m venv $(CUDA_VENV)
	grep -vE '^(torch|triton)==' $(CONSTRAINTS) > $(CUDA_VENV)/constraints.txt
	$(CUDA_VENV)/bin/pip install -q --no-compile -c $(CUDA_VENV)/constraints.txt torch==2.14.1 -e ".[test]"
	touch $@

$(VENV)/peers: $(VENV)/installed
	DS_ACCELERATOR=cpu $(INSTALL) bitsandbytes deepspeed==0.20.3 torchao
	$(INSTALL) --no-deps fbgemm-gpu-cpu==1.8.0 torchrec==1.8.0
	$(INSTALL) iopath pyre-extensions tensordict
	touch $@
