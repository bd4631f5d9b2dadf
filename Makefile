PYTHON ?= python3
BIN := .venv/bin

.PHONY: install lab test notebooks

install: .venv/.installed

.venv/.installed: pyproject.toml constraints.txt
	test -x $(BIN)/python || $(PYTHON) -m venv .venv
	$(BIN)/python -m pip install --quiet --constraint constraints.txt --editable ".[dev]"
	touch $@

# The server listens on loopback only, and Jupyter's random token stays on. PATH makes it start this environment's kernel.
lab: install
	PATH="$(CURDIR)/$(BIN):$$PATH" jupyter lab --ip=127.0.0.1 --ServerApp.root_dir=. \
		$$([ "$$(id -u)" = 0 ] && echo --allow-root) $(LAB_FLAGS) notebooks/00-dashboard.ipynb

test: install
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	OMP_NUM_THREADS=1 $(BIN)/pytest -n 2 --dist loadscope --nbval --nbval-current-env tests notebooks

# Run the tutorials and save their outputs.
notebooks: install
	PATH="$(CURDIR)/$(BIN):$$PATH" python notebooks/refresh.py
