PYTHON ?= python3
BIN := .venv/bin

.PHONY: install run test lint docs benchmark gpu

install: .venv/.installed

.venv/.installed: pyproject.toml
	@$(PYTHON) -c 'import sys; sys.exit(sys.version_info < (3, 11) and "Python 3.11 or newer is needed; try make PYTHON=python3.12")'
	$(PYTHON) -m venv .venv
	$(BIN)/python -m pip install --quiet --editable '.[dev]'
	touch $@

run: install
	$(BIN)/hedgerow run $(ARGS)

# The tests start hundreds of processes, and each would compile the source where Python is told to keep no bytecode.
test: install
	@$(BIN)/python -m compileall -q hedgerow server client strategies attacks
	$(BIN)/python -m pytest --numprocesses 2 --dist worksteal $(ARGS)

lint: install
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/pyright

docs: install
	NO_MKDOCS_2_WARNING=1 $(BIN)/python -m mkdocs build

benchmark: install
	$(BIN)/python -m pip install --quiet --editable '.[benchmark]'
	$(BIN)/python benchmarks/run.py $(ARGS)

gpu: install
	$(BIN)/python -m pip install --quiet --editable '.[benchmark]'
	$(BIN)/python benchmarks/gpu.py $(ARGS)
