PYTHON ?= python3
BIN := .venv/bin
INSTALL := $(BIN)/python -m pip install --quiet --constraint constraints.txt

.PHONY: demo test lint bench finetune

demo: .venv/has-demo
	$(BIN)/python examples/kill_and_resume.py

test: .venv/has-dev
	$(BIN)/python -m pytest --numprocesses 2

lint: .venv/has-dev
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

bench: .venv/has-bench
	$(BIN)/python -m bench $(ARGS)

finetune: .venv/has-finetune
	$(BIN)/python examples/finetune_distilgpt2.py runs/distilgpt2

$(BIN)/python:
	$(PYTHON) -m venv .venv

# One stamp for each extra of pyproject.toml.
.venv/has-%: pyproject.toml constraints.txt | $(BIN)/python
	$(INSTALL) torch==2.13.0 --editable ".[$*]"
	touch $@
