PYTHON ?= python3
BIN := .venv/bin
# Without bytecode, every process would compile PyTorch again.
unexport PYTHONDONTWRITEBYTECODE

.PHONY: setup run docs test test-slow test-gpu

setup: .venv/installed

.venv/installed: pyproject.toml constraints.txt requirements-dev.txt
	$(PYTHON) -m venv .venv
	$(BIN)/pip install --quiet --no-compile -c constraints.txt -r requirements-dev.txt -e .
	$(BIN)/python -c 'import sklearn.datasets, undrift.experiments.multirun, undrift.report.writing'  # compiles only what is used
	touch $@

run: setup
	$(BIN)/undrift run -m experiment=digits strategy=fedavg,fedprox,scaffold seed=0,1,2

docs: setup
	$(BIN)/python docs/generate_settings.py

test: setup
	$(BIN)/ruff check
	$(BIN)/ruff format --check
	$(BIN)/mypy
	$(BIN)/lint-imports
	$(BIN)/pytest -n 2 --dist worksteal

test-slow: setup
	$(BIN)/pytest -m slow

test-gpu: setup
	$(BIN)/pytest tests/test_cuda.py
	$(BIN)/python benchmarks/gru_speed.py --device cuda --bf16
	$(BIN)/python benchmarks/batched_cohort.py --device cuda
