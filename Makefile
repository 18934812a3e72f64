PYTHON ?= python3
BIN := .venv/bin
INSTALL := $(BIN)/python -m pip install --quiet --constraint constraints.txt

.PHONY: demo test test-quick docs lint bench table torture fuzz installs finetune seaweedfs azurite xla transformers4 test-gpu test-oldest

demo: .venv/has-demo
	$(BIN)/python examples/kill_and_resume.py

test: .venv/has-dev seaweedfs azurite xla transformers4
	$(BIN)/python -m pytest --numprocesses 2 --dist worksteal -m "not long"

test-quick: .venv/has-dev
	$(BIN)/python -m pytest --numprocesses 2 --dist worksteal -m "not (processes or server or libraries or exhaustive)"

docs: .venv/has-dev
	KERAS_BACKEND=jax $(BIN)/python docs/build_reference.py

# With what is installed for $(PYTHON): it installs and downloads nothing.
test-gpu:
	PYTHONPATH=src:. $(PYTHON) -m bench.gpu_report $(ARGS)

# JAX 0.8 needs NumPy 2, so a second pass runs what needs no JAX on NumPy 1.26.
OLDEST := .venv/oldest
WITHOUT_JAX := bad_input checkpointer damage format loader matching open optimizers stores torch trees weights
test-oldest: export PYTEST_ADDOPTS := -m "not newest"
test-oldest: $(OLDEST)/ready seaweedfs azurite xla
	$(OLDEST)/bin/python -m pytest --numprocesses 2 --dist worksteal $(ARGS)
	PYTHONPATH=$(CURDIR)/$(OLDEST)/numpy1 $(OLDEST)/bin/python -m pytest --numprocesses 2 --dist worksteal \
		$(patsubst %,tests/test_%.py,$(WITHOUT_JAX))

$(OLDEST)/ready: pyproject.toml constraints-oldest.txt
	rm -rf $(OLDEST)
	micromamba create --quiet --yes --prefix "$(CURDIR)/$(OLDEST)" --channel conda-forge --override-channels \
		python=3.11 pytorch-cpu=2.8 numpy=2.0 pip
	$(OLDEST)/bin/python -m pip install --quiet --constraint constraints-oldest.txt --editable ".[dev]"
	$(OLDEST)/bin/python -m pip install --quiet --no-deps --target $(OLDEST)/numpy1 numpy==1.26.4 pandas==2.2.3 pyarrow==21.0.0 pytz
	touch $@

lint: .venv/has-dev
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

bench: .venv/has-bench seaweedfs
	$(BIN)/python -m bench $(ARGS)

table: .venv/has-dev seaweedfs xla transformers4
	MIDRUN_TABLE=1 $(BIN)/python -m pytest --numprocesses 2 --dist worksteal -m long
	MIDRUN_TABLE=1 $(BIN)/python -m pytest --numprocesses 2 --dist worksteal -m "not long" tests/table \
		tests/test_apart.py::test_vision_models tests/test_apart.py::test_trainer_4

torture: .venv/has-dev seaweedfs
	MIDRUN_TORTURE=1 $(BIN)/python -m pytest -s tests/test_disk.py tests/test_torture.py tests/test_folders.py tests/test_local_tier.py

FUZZ_SECONDS ?= 600
fuzz: .venv/has-fuzz
	mkdir -p .venv/corpus
	$(BIN)/python tests/fuzz.py .venv/corpus -artifact_prefix=.venv/ -max_len=128 -len_control=0 -timeout=20 -max_total_time=$(FUZZ_SECONDS)

installs: | $(BIN)/python
	$(BIN)/python tests/installs.py $(PYTHONS)

finetune: .venv/has-finetune
	$(BIN)/python examples/kill_and_resume.py examples/finetune_distilgpt2.py --kill-at 12 21 33

# The S3 server of the tests. Without it or micromamba they are skipped, except in CI.
seaweedfs: | $(BIN)/python
	@if ! command -v weed >/dev/null && [ ! -x .venv/seaweedfs/bin/weed ] && command -v micromamba >/dev/null; then \
		micromamba create --quiet --yes --prefix "$(CURDIR)/.venv/seaweedfs" --channel conda-forge seaweedfs=4.18; fi

# Microsoft's emulator of Azure's storage. Without npm its tests are skipped, except in CI.
azurite:
	@if [ ! -x .venv/azurite/node_modules/.bin/azurite-blob ] && command -v npm >/dev/null; then \
		npm install --silent --no-audit --no-fund --no-package-lock --ignore-scripts --prefix .venv/azurite azurite@3.35.0; fi

# PyTorch/XLA and torchvision need another torch, so an environment of their own. Without micromamba their tests are skipped, except in CI.
xla: | $(BIN)/python
	@if [ ! -e .venv/xla/has-vision ] && command -v micromamba >/dev/null; then \
		micromamba create --quiet --yes --prefix "$(CURDIR)/.venv/xla" --channel conda-forge --override-channels \
			python=3.11 pytorch-cpu=2.9 'torchvision=*=cpu*' pip numpy \
		&& .venv/xla/bin/python -m pip install --quiet torch_xla==2.9.0 timm==1.0.32 pytest --editable . && touch .venv/xla/has-vision; fi

# The last transformers 4 and what it needs, as a folder to put before the others on the path.
transformers4: .venv/transformers4/ready
.venv/transformers4/ready: | .venv/has-dev
	rm -rf $(@D)
	$(BIN)/python -m pip install --quiet --no-deps --target $(@D) \
		transformers==4.57.6 huggingface_hub==0.36.2 tokenizers==0.22.2 datasets==4.4.1
	touch $@

$(BIN)/python:
	$(PYTHON) -m venv .venv

# One stamp for each extra of pyproject.toml.
.venv/has-%: pyproject.toml constraints.txt | $(BIN)/python
	$(INSTALL) torch==2.13.0 --editable ".[$*]"
	touch $@
