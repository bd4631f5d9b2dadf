PYTHON ?= python3
BIN := .venv/bin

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
	OMP_NUM_THREADS=1 $(BIN)/pytest -n 2 --dist loadscope -m "not long" --nbval --nbval-current-env tests notebooks

test-long: install
	OMP_NUM_THREADS=1 $(BIN)/pytest -n 2 -m long tests

# Run the tutorials and save their outputs.
notebooks: install
	PATH="$(CURDIR)/$(BIN):$$PATH" python notebooks/refresh.py
