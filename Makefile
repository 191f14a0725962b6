PYTHON ?= python3
BIN := .venv/bin
OPS := tests/htp/v68/ops
INSTALLED := .venv/installed

.PHONY: demo test slow suite lint tables

# A slice of the op suite, on the emulator.
demo: $(INSTALLED)
	$(BIN)/pytest --soc SM8750 -n 2 $(OPS)/test_activations.py $(OPS)/test_matrices.py

# The project's own tests, without the backend's suite and the slowest. ARGS go to pytest.
test: $(INSTALLED)
	$(BIN)/pytest -n 2 --dist worksteal --ignore tests/htp -m 'not slow' $(ARGS)

slow: $(INSTALLED)
	$(BIN)/pytest -n 2 --dist worksteal --ignore tests/htp -m slow $(ARGS)

# Every op's main case, the backend's utilities and model blocks, and whether the suite covers the backend.
suite: $(INSTALLED)
	$(BIN)/pytest --soc SM8750 -n 2 tests/htp $(ARGS)
	$(BIN)/pytest-qnn coverage

lint: $(INSTALLED)
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy

# docs/ops.md and docs/known-faults.md.
tables: $(INSTALLED)
	$(BIN)/python -m tests.htp.tables

# Without compiled bytecode, importing torch and ExecuTorch can take three times as long.
$(INSTALLED): pyproject.toml
	$(PYTHON) -m venv .venv
	$(BIN)/python -m pip install --quiet uv
	$(BIN)/uv pip install --quiet --python $(BIN)/python --compile-bytecode --editable '.[dev]'
	touch $@
