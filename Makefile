PYTHON ?= python3
TORCH = torch==2.13.0
BIN = .venv/bin

.PHONY: install demo test lint docs reference lock

install: .venv/installed

demo: install
	$(BIN)/kinrec demo

# In alphabetical order, the slow cluster tests start early instead of running alone at the end.
test: install
	OMP_WAIT_POLICY=passive $(BIN)/python -m pytest --numprocesses 2 --dist loadfile --no-loadscope-reorder

lint: install docs
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

# Writes the site to build/site. A broken link, or a page that the navigation lacks, is an error.
docs: install
	NO_MKDOCS_2_WARNING=1 $(BIN)/mkdocs build

# Rewrites the generated index in docs/reference.md.
reference: install
	$(BIN)/python docs/tools/reference.py

# Pins the newest versions that pyproject.toml allows. The "+cpu" of a local build would not install elsewhere.
lock:
	$(PYTHON) -m venv --clear build/lock
	build/lock/bin/python -m pip install --quiet --upgrade setuptools $(TORCH) --editable '.[dev]'
	build/lock/bin/python -m pip freeze --all --exclude pip --exclude-editable | sed 's/+.*//' > requirements.lock

.venv/installed: requirements.lock pyproject.toml
	$(PYTHON) -m venv .venv
	$(BIN)/python -m pip install --quiet --requirement requirements.lock
	$(BIN)/python -m pip install --quiet --no-deps --no-build-isolation --editable .
	touch $@
