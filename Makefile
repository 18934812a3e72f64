PYTHON ?= python3
BIN := .venv/bin
INSTALL := $(BIN)/python -m pip install --quiet --constraint constraints.txt

.PHONY: demo test lint bench finetune seaweedfs xla

demo: .venv/has-demo
	$(BIN)/python examples/kill_and_resume.py

test: .venv/has-dev seaweedfs xla
	$(BIN)/python -m pytest --numprocesses 2 --dist worksteal

lint: .venv/has-dev
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

bench: .venv/has-bench seaweedfs
	$(BIN)/python -m bench $(ARGS)

finetune: .venv/has-finetune
	$(BIN)/python examples/finetune_distilgpt2.py runs/distilgpt2

# The S3 server of the tests. Without it or micromamba they are skipped, except in CI.
seaweedfs: | $(BIN)/python
	@if ! command -v weed >/dev/null && [ ! -x .venv/seaweedfs/bin/weed ] && command -v micromamba >/dev/null; then \
		micromamba create --quiet --yes --prefix "$(CURDIR)/.venv/seaweedfs" --channel conda-forge seaweedfs=4.18; fi

# PyTorch/XLA needs an older torch, so an environment of its own. Without micromamba its tests are skipped, except in CI.
xla: | $(BIN)/python
	@if [ ! -e .venv/xla/ready ] && command -v micromamba >/dev/null; then \
		micromamba create --quiet --yes --prefix "$(CURDIR)/.venv/xla" --channel conda-forge --override-channels \
			python=3.11 pytorch-cpu=2.9 pip numpy \
		&& .venv/xla/bin/python -m pip install --quiet torch_xla==2.9.0 pytest --editable . && touch .venv/xla/ready; fi

$(BIN)/python:
	$(PYTHON) -m venv .venv

# One stamp for each extra of pyproject.toml.
.venv/has-%: pyproject.toml constraints.txt | $(BIN)/python
	$(INSTALL) torch==2.13.0 --editable ".[$*]"
	touch $@
