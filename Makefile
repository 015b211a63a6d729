# Each target first builds .venv if need be. PYTHON picks the interpreter, and EXTRAS=dev,cuda (or cuda12) adds GPUs.
PYTHON ?= python3
EXTRAS ?= dev
TORCH_PYTHON ?= .venv-torch/bin/python
# The tests start many processes, and none should have to compile the same Python again.
PYTEST = PYTHONDONTWRITEBYTECODE= .venv/bin/pytest -q -n 2 --dist worksteal
# JAX's build for CUDA 12 can lag behind its releases, so that extra takes the newest JAX that has one.
UNPINNED = $(if $(findstring cuda12,$(EXTRAS)),/^jax/d)

.PHONY: quickstart install test test-slow test-torch test-all lint benchmark

quickstart: install
	.venv/bin/python launch/train.py --config configs/quickstart.py

install: .venv/installed-$(EXTRAS)

test: install
	$(PYTEST) -m "not slow and not torch"

test-slow: install
	$(PYTEST) -m "slow and not torch"

test-torch: install $(TORCH_PYTHON)
	TORCH_PYTHON=$(TORCH_PYTHON) $(PYTEST) -m torch

test-all: install $(TORCH_PYTHON)
	TORCH_PYTHON=$(TORCH_PYTHON) $(PYTEST)

lint: install
	.venv/bin/ruff check .
	.venv/bin/ruff format --check .
	.venv/bin/mypy
	.venv/bin/lint-imports

# Measures the docs' tables again. A table that needs data is left as it is unless that is named: PHOTOS (class folders
# of real JPEGs), TRUNK (pretrained convolutions) with CIFAR (train/ and test/ class folders) or FASHION (its .gz files).
BENCHMARK = TORCH_PYTHON=$(TORCH_PYTHON) .venv/bin/python benchmarks
benchmark: install $(TORCH_PYTHON)
	$(BENCHMARK)/speed.py --write $(if $(PHOTOS),--photos "$(PHOTOS)")
	$(BENCHMARK)/limits.py --write
	$(if $(PHOTOS),$(BENCHMARK)/input.py speed "$(PHOTOS)" --count 4000 --write)
	$(BENCHMARK)/input.py planning --write
	$(BENCHMARK)/input.py scale --count 130000 --write
	$(if $(and $(TRUNK),$(CIFAR)),$(BENCHMARK)/labels.py "$(TRUNK)" "$(CIFAR)/test" --write)
	$(if $(and $(TRUNK),$(CIFAR)),$(BENCHMARK)/transfer.py "$(TRUNK)" "$(CIFAR)" --write)
	$(if $(and $(TRUNK),$(FASHION)),$(BENCHMARK)/transfer.py "$(TRUNK)" "$(FASHION)" --write)
	$(if $(shell unshare --net tc qdisc show >/dev/null 2>&1 && echo root),$(BENCHMARK)/slow_link.py --write)

.venv/installed-$(EXTRAS): pyproject.toml constraints.txt
	@$(PYTHON) -c 'import sys; sys.version_info >= (3, 12) or sys.exit("alexnet-jax needs Python 3.12 or later, and $(PYTHON) is %d.%d. Try: make PYTHON=python3.12" % sys.version_info[:2])'
	$(PYTHON) -m venv .venv
	sed '$(UNPINNED)' constraints.txt > .venv/constraints.txt
	.venv/bin/python -m pip install --quiet $(PIP_FLAGS) --constraint .venv/constraints.txt --editable ".[$(EXTRAS)]"
	touch $@

# PyTorch is only an oracle and a peer, so it has an environment of its own.
.venv-torch/bin/python:
	$(PYTHON) -m venv .venv-torch
	$@ -m pip install --quiet --no-compile -r benchmarks/peers/requirements.txt || { rm -rf .venv-torch; exit 1; }
