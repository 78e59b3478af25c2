# Every target sets up what it needs, with Python and pip alone.
PYTHON ?= python3
BIN := .venv/bin
TORCH_BIN := .venv-torch/bin
EXAMPLE := "gelu(x * scale + bias)" --target gfx942 --out fp8 --scalar scale
NEEDS_TORCH := tests/torch tests/triton tests/released/test_torch.py
PYTEST := pytest -q -rfEs --require-llvm -n auto --dist worksteal
INSTALL := pip install --quiet --no-compile # most modules are never imported
PACKAGES := python -c 'import sysconfig; print(sysconfig.get_path("purelib"))'
export OMP_NUM_THREADS ?= 1
unexport PYTHONDONTWRITEBYTECODE # the others are compiled once, at their first use

.PHONY: demo format lint test test-core test-torch manual bench bench-gpu matrix

demo: .venv/installed
	$(BIN)/wavesmith compile $(EXAMPLE)
	$(BIN)/wavesmith run $(EXAMPLE) x=-1,0.5,3,1000 bias=0.25 scale=0.5
	$(BIN)/wavesmith verify $(EXAMPLE)

format: .venv/installed-dev
	$(BIN)/ruff check --fix-only .
	$(BIN)/ruff format .

test: lint test-core

lint: .venv/installed-dev
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

test-core: .venv/installed-dev
	$(BIN)/$(PYTEST) $(addprefix --ignore=,$(NEEDS_TORCH))

test-torch: .venv-torch/installed
	$(TORCH_BIN)/python -m $(PYTEST) $(NEEDS_TORCH)

# Rewrites the outputs that the manual shows.
manual: .venv-torch/installed
	REWRITE_MANUAL=1 $(TORCH_BIN)/python -m pytest -q tests/test_docs.py tests/torch/test_manual.py

bench: .venv/installed-dev .venv-torch/installed
	$(BIN)/python -m bench.cycles
	$(BIN)/python -m bench.fit
	$(BIN)/python -m bench.faithful
	$(BIN)/python -m bench.mutants
	$(BIN)/python -m bench.tool
	$(BIN)/python -m bench.checker
	$(BIN)/python -m bench.profiler
	$(BIN)/python -m bench.emulator
	$(TORCH_BIN)/python -m bench.gemm_peers $(PEERS)
	$(TORCH_BIN)/python -m bench.norm_peers
	$(if $(TRACES),$(BIN)/python -m bench.traces $(TRACES) $(TRACED_CHIP))

# On a machine with an NVIDIA GPU, whose own Python has PyTorch, Triton, CuPy, transformers and liger-kernel.
bench-gpu:
	PYTHONPATH=src $(PYTHON) -m bench.gpu_elementwise
	PYTHONPATH=src $(PYTHON) -m bench.gpu_torch
	PYTHONPATH=src $(PYTHON) -m bench.gpu_operators
	PYTHONPATH=src $(PYTHON) -m bench.gpu_reductions
	PYTHONPATH=src $(PYTHON) -m bench.gpu_models
	PYTHONPATH=src $(PYTHON) -m bench.gpu_waiting

matrix: .venv/installed-dev
	$(BIN)/python -m bench.matrix
	$(BIN)/python -m bench.reductions

.venv/installed: pyproject.toml
	$(PYTHON) -m venv .venv
	$(BIN)/$(INSTALL) --editable .
	touch $@

.venv/installed-dev: pyproject.toml
	$(PYTHON) -m venv .venv
	$(BIN)/$(INSTALL) --editable '.[dev]'
	touch .venv/installed $@

# Triton comes second, so that it is the oldest release that we support, whichever one this PyTorch asks for.
.venv-torch/has-torch:
	$(PYTHON) -m venv .venv-torch
	$(TORCH_BIN)/$(INSTALL) torch==2.13.0
	$(TORCH_BIN)/$(INSTALL) 'triton==3.6.*'
	touch $@

# It borrows everything else from the first environment.
.venv-torch/installed: .venv-torch/has-torch .venv/installed-dev
	echo "import site; site.addsitedir('$$($(BIN)/$(PACKAGES))')" >"$$($(TORCH_BIN)/$(PACKAGES))/borrowed.pth"
	touch $@
