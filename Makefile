PYTHON ?= python3
BIN := .venv/bin
# Without bytecode, every process would compile PyTorch again.
unexport PYTHONDONTWRITEBYTECODE

.PHONY: setup run docs test lint pytest test-slow test-gpu

setup: .venv/installed

.venv/installed: pyproject.toml constraints.txt requirements-dev.txt
	$(PYTHON) -m venv .venv
	$(BIN)/pip install --quiet --no-compile --upgrade pip  # newer ones resolve much faster
	$(BIN)/pip install --quiet --no-compile -c constraints.txt -r requirements-dev.txt -e .
	touch $@

run: setup
	$(BIN)/undrift choose experiment=digits --budget 1m

docs: setup
	$(BIN)/mkdocs build

# Side by side, since the tests that start Flower spend much of their time waiting.
test: setup
	$(MAKE) --no-print-directory -j 2 lint pytest

lint:
	$(BIN)/ruff check
	$(BIN)/ruff format --check
	$(BIN)/mypy
	$(BIN)/lint-imports

pytest:
	$(BIN)/python -c 'import sklearn.datasets, torch._dynamo, undrift.experiments.multirun'  # compiles once for both workers
	$(BIN)/pytest -n 2 --dist worksteal

test-slow: setup
	$(BIN)/pytest -m slow

test-gpu: setup
	$(BIN)/pytest tests/task/test_cuda.py tests/task/test_replicas.py
	$(BIN)/python benchmarks/gru_speed.py --device cuda --bf16
	$(BIN)/python benchmarks/batched_cohort.py --device cuda
