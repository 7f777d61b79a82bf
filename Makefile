PYTHON ?= python3
VENV ?= .venv
BIN := $(VENV)/bin
BENCH := .venv-bench

# Modules are compiled as they are first imported, since most of those installed never are.
unexport PYTHONDONTWRITEBYTECODE

.PHONY: demo test test-integration lint bench constraints

demo: $(VENV)/.ready
	$(BIN)/python examples/digits_to_folder.py demo/digits
	$(BIN)/h5press pack demo/digits demo/digits.h5 --size 8 --mode L --num-workers 2
	$(BIN)/python examples/train_classifier.py demo/digits.h5

test: $(VENV)/.ready
	$(BIN)/pytest -n 2 --dist worksteal -m "not integration"

test-integration: $(VENV)/.ready
	$(BIN)/pytest -n 2 --dist loadfile -m integration

lint: $(VENV)/.ready
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy --num-workers 2
	$(BIN)/lint-imports

bench: $(BENCH)/.ready
	$(BENCH)/bin/python benchmarks/run.py $(ONLY)

constraints:
	$(BIN)/pip freeze --exclude-editable | sed 's/+cpu$$//' > constraints.txt

$(VENV)/.ready: pyproject.toml constraints.txt
	$(PYTHON) -m venv $(VENV)
	$(BIN)/pip install --quiet --no-compile -c constraints.txt -e ".[dev]"
	touch $@

$(BENCH)/.ready: pyproject.toml benchmarks/requirements.txt
	$(PYTHON) -m venv $(BENCH)
	$(BENCH)/bin/pip install --quiet -r benchmarks/requirements.txt -e ".[dask,s3,science,text]"
	$(BENCH)/bin/pip install --quiet --no-deps mosaicml-streaming==0.13.0
	touch $@
