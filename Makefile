# Candidate interpreters. The first that is Python 3.14 or later creates the virtual environment.
PYTHON ?= python$(shell cat .python-version) python3 python3.15
VENV := .venv
BIN := $(VENV)/bin
INSTALL := $(BIN)/python -m pip install --quiet --constraint constraints.txt --editable
PRINT_IF_SUPPORTED := -c 'import sys; sys.exit(1) if sys.version_info < (3, 14) else print(sys.executable)' 2>/dev/null

# Each candidate is also run from /, because pyenv's shims fail here if the version in .python-version is missing.
INTERPRETER = $(or $(shell for directory in . /; do for name in $(PYTHON); do \
	(cd $$directory && $$name $(PRINT_IF_SUPPORTED)) && exit; done; done), \
	$(error minigrad needs Python 3.14 or later, and found none among: $(PYTHON)))

# Keeps the virtual environment $(1) if its Python is supported, and otherwise creates or replaces it.
ensure_venv = $(if $(shell $(1)/bin/python $(PRINT_IF_SUPPORTED)),, \
	"$(INTERPRETER)" -m venv $(if $(wildcard $(1)/pyvenv.cfg),--clear) $(1))

.PHONY: demo play test test-quick lint docs bench pictures constraints

demo: $(VENV)/has-minigrad
	$(BIN)/minigrad demo

play: $(VENV)/has-minigrad
	@$(BIN)/minigrad play

# Many tests start a new interpreter. Bytecode, and no idle BLAS threads, take a fifth off each start.
test test-quick: $(VENV)/has-dev
	$(BIN)/python -m compileall -q minigrad
	OPENBLAS_NUM_THREADS=1 $(BIN)/pytest -n auto --maxprocesses 4 --dist worksteal $(SELECTION)

test-quick: SELECTION = -m "not slow"

lint: $(VENV)/has-dev
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/mypy tests/typing_checks.py

docs: $(VENV)/has-dev
	$(BIN)/python docs/build_api.py build/api
	@echo "Open build/api/index.html"

bench: $(VENV)/has-bench $(VENV)/has-dev
	$(BIN)/python benchmarks/fit_speed.py
	$(BIN)/python benchmarks/compile_speed.py
	$(BIN)/python benchmarks/step_speed.py
	$(BIN)/python benchmarks/rule_speed.py
	$(BIN)/python benchmarks/scaling.py
	$(BIN)/python benchmarks/watch_speed.py
	$(BIN)/python benchmarks/play_speed.py
	$(BIN)/python benchmarks/diagnosis_grid.py
	$(BIN)/python benchmarks/table_accuracy.py
	$(BIN)/python benchmarks/table_training.py
	$(BIN)/python benchmarks/table_scaling.py
	$(BIN)/python benchmarks/compare_speed.py
	$(BIN)/python benchmarks/replica_speed.py

pictures: $(VENV)/has-dev
	cd docs/pictures && "$(abspath $(BIN))/python" take_playground.py
	cd docs/pictures && for lesson in ../../examples/lessons/*.py; do "$(abspath $(BIN))/python" $$lesson || exit; done
	cd docs/pictures && for name in autoencoder q_learning physics_informed attention; do \
		"$(abspath $(BIN))/python" ../../examples/$$name.py || exit; done
	$(BIN)/minigrad compare --out docs/pictures
	$(BIN)/minigrad race --out docs/pictures && rm docs/pictures/race.html

# Pins the latest compatible release of each dependency, for every platform and supported Python.
constraints:
	$(call ensure_venv,$(VENV)-uv)
	$(VENV)-uv/bin/python -m pip install --quiet --upgrade uv
	$(VENV)-uv/bin/uv pip compile setup.cfg --extra dev --universal --python-version $(shell cat .python-version) \
		--upgrade --system-certs --quiet --no-header --no-annotate --output-file constraints.txt

$(VENV)/has-minigrad: setup.cfg constraints.txt
	$(call ensure_venv,$(VENV))
	$(INSTALL) .
	touch $@

$(VENV)/has-dev $(VENV)/has-bench: $(VENV)/has-%: $(VENV)/has-minigrad
	$(INSTALL) ".[$*]"
	touch $@
