# Every target sets up what it needs, in $(VENV). ARGS go to the target's command.
PYTHON ?= python3
VENV ?= .venv
MODEL ?= HuggingFaceTB/SmolLM2-360M-Instruct
BIN := $(VENV)/$(if $(filter Windows_NT,$(OS)),Scripts,bin)

BENCHMARKS := race plot startup load features draft_head libraries quality harness differential soak \
	adapters restart paging self_extend encoders media gpu vulkan cluster page

.PHONY: chat test test-rounding test-arm test-large test-api fuzz agree agree-quick lint lint-page \
	docs test-vulkan test-windows test-wheels $(BENCHMARKS)

chat: $(VENV)/.has-base
	@$(BIN)/tokenmill run $(MODEL) $(ARGS)

test: $(VENV)/.has-test
	$(BIN)/pytest -n 2 --dist loadfile $(ARGS)

# Two sets run at a time, the slowest first. Naming the files spares each the import of all others.
test-rounding: $(VENV)/.has-test
	printf '%s\n' $(filter-out $(EXCEPT),plain avx2 avxvnni avx512) | xargs -t -P 2 -I {} \
		$(BIN)/pytest --isa {} -m 'words and not large' $(ARGS) \
		$$(grep -rl --include='test_*.py' mark.words tests)

test-arm: $(VENV)/.has-test
	tests/on_arm.sh $(BIN)/python build/arm $(ARGS)

# The first line installs lavapipe. Then two sizes of subgroup run side by side. Three slow files
# gain little from a second size, so each is left out at one.
test-vulkan: ON_LAVAPIPE = tests/vulkan/on_lavapipe.sh build/lavapipe
test-vulkan: PYTEST = $(ON_LAVAPIPE) $(BIN)/pytest tests/vulkan $(ARGS)
test-vulkan: $(VENV)/.has-test
	$(ON_LAVAPIPE) true
	printf '%s\n' "SUBGROUP=16 $(PYTEST) --ignore-glob '*/test_schedules.py'" \
		"SUBGROUP=8 $(PYTEST) --ignore-glob '*/test_splitting.py' --ignore-glob '*_shapes.py'" | \
		xargs -t -P 2 -L 1 env

test-windows: $(VENV)/.has-test
	tests/on_windows.sh $(BIN)/uv build/windows $(ARGS)

test-wheels: $(VENV)/.has-test
	tests/wheels.sh $(BIN)/uv

test-large: $(VENV)/.has-test
	$(BIN)/pytest -m large $(ARGS)

test-api: $(VENV)/.has-test
	API_EXAMPLES=50 $(BIN)/pytest tests/server/test_openapi.py $(ARGS)

fuzz: $(VENV)/.has-test
	FUZZ=$(or $(FUZZ),30) $(BIN)/pytest tests/fuzz $(ARGS)

agree: $(VENV)/.has-test
	$(BIN)/pytest tests/agree $(ARGS)

agree-quick: $(VENV)/.has-test
	$(BIN)/pytest tests/agree -m 'not peer' $(ARGS)

lint: $(VENV)/.has-test
	$(BIN)/ruff check
	$(BIN)/ruff format --check
	$(BIN)/mypy
	$(BIN)/lint-imports

lint-page: node_modules/.package-lock.json
	npm run --silent lint

# Rewrites the reference's tables of flags and options.
docs: $(VENV)/.has-base
	$(BIN)/python docs/update_tables.py

node_modules/.package-lock.json: package-lock.json
	npm ci --ignore-scripts --no-audit --no-fund --loglevel=error

$(BENCHMARKS): $(VENV)/.has-bench
	$(BIN)/python benchmarks/$@.py $(ARGS)

$(VENV)/pyvenv.cfg:
	@$(PYTHON) -c 'import sys; sys.version_info >= (3, 11) or sys.exit("Python 3.11 or newer is needed: try make PYTHON=python3.12")'
	$(PYTHON) -m venv $(VENV) || { rm -f $@; exit 1; }

$(VENV)/.has-base: pyproject.toml | $(VENV)/pyvenv.cfg
	$(BIN)/python -m pip install --quiet --editable .
	@touch $@

$(VENV)/.has-test $(VENV)/.has-bench: $(VENV)/.has-%: pyproject.toml | $(VENV)/pyvenv.cfg
	$(BIN)/python -m pip install --quiet --editable '.[$*]'
	@touch $@ $(VENV)/.has-base
