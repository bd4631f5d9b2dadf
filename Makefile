PYTHON ?= python3
BIN := .venv/bin
PYTEST := OMP_NUM_THREADS=1 $(BIN)/pytest -n 2 --dist loadscope --nbval --nbval-current-env
LONG_NOTEBOOKS := $(wildcard notebooks/0[1579]-*.ipynb)

.PHONY: install lab test test-long notebooks

install: .venv/.installed

.venv/.installed: pyproject.toml constraints.txt
	test -x $(BIN)/python || $(PYTHON) -m venv .venv
	$(BIN)/python -m pip install --quiet --constraint constraints.txt --editable ".[dev]"
	touch $@

lab: install
	$(BIN)/bf16lab lab . -- $(LAB_FLAGS)

test: install
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(PYTEST) -m "not long" tests notebooks $(LONG_NOTEBOOKS:%=--ignore=%)

test-long: install
	$(PYTEST) -m long tests
	$(PYTEST) $(LONG_NOTEBOOKS)

# Run the tutorials and save their outputs.
notebooks: install
	PATH="$(CURDIR)/$(BIN):$$PATH" python notebooks/refresh.py
