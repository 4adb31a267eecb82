# Every target builds the virtual environment that it needs. ARGS goes to the target's command:
#   make test ARGS="-k chord"
PYTHON ?= python3
ARGS ?=

VENV := .venv
DEMO_VENV := .venv-demo
OLD_VENV := .venv-celery56
OLD_CELERY := "celery==5.6.3" "kombu==5.6.*" "billiard==4.2.*"

# One file stays in one process, so that its module-scoped workers start only once. Many tests wait,
# so three processes keep two cores busy.
PYTEST := -m pytest -n 3 --dist loadfile

.PHONY: help demo test test-celery-5.6 lint format upstream bench chaos upgrade-fixtures servers

help: ## List the targets
	@awk -F ':.*## ' '/^[a-z].*## / { printf "make %-16s %s\n", $$1, $$2 }' Makefile

demo: $(DEMO_VENV)/.installed $(if $(ARGS),$(DEMO_VENV)/.extras) ## Watch workflows fail and resume on a real worker; needs no server
	@$(DEMO_VENV)/bin/failwell demo $(ARGS)

# Only --web, --broker and --backend need these.
DEMO_EXTRAS := ".[postgres,redis,web]"
$(DEMO_VENV)/.extras: $(DEMO_VENV)/.installed
	$(call install,--editable $(DEMO_EXTRAS))
	@touch $@

test: $(VENV)/.installed servers ## Run the tests on throwaway servers
	$(VENV)/bin/python $(PYTEST) $(ARGS)

# Slow, and they turn on nothing that differs between versions of Celery.
ONCE := project/test_warning_guard.py engine/test_quick_steps.py upgrade/test_side_by_side.py

test-celery-5.6: $(OLD_VENV)/.installed servers ## Run the worker tests on Celery 5.6.3
	$(OLD_VENV)/bin/python $(PYTEST) -m worker $(ONCE:%=--ignore=tests/%) $(ARGS)

lint: $(VENV)/.installed ## Check style, formatting, types and the direction of imports
	$(VENV)/bin/ruff check .
	$(VENV)/bin/ruff format --check .
	$(VENV)/bin/mypy
	$(VENV)/bin/lint-imports --no-cache

format: $(VENV)/.installed ## Fix what ruff can fix
	$(VENV)/bin/ruff check --fix-only .
	$(VENV)/bin/ruff format .

upstream: $(VENV)/.installed servers ## Run Celery's own canvas tests with failwell installed
	PYTHONPATH=tests $(VENV)/bin/python -m tools.upstream $(ARGS)

bench: $(VENV)/.installed servers ## Run the benchmarks
	PYTHONPATH=tests $(VENV)/bin/python -m benchmarks $(ARGS)

chaos: $(VENV)/.installed servers ## Run workflows while workers and servers fail
	PYTHONPATH=tests $(VENV)/bin/python -m chaos $(ARGS)

upgrade-fixtures: $(VENV)/.installed servers ## Record tests/upgrade/fixtures again, from the released source
	PYTHONPATH=tests $(VENV)/bin/python -m upgrade.record

servers: ## As root on Debian, install the servers that the tests need
	@sh tools/install-servers.sh

# $(call install,pip arguments) brings the target's environment up to date, making it if need be.
define install
@echo "Installing into $(@D)"
@test -x $(@D)/bin/pip || $(PYTHON) -m venv $(@D)
@$(@D)/bin/python -m pip install --quiet --disable-pip-version-check $(1)
endef

$(DEMO_VENV)/.installed: pyproject.toml
	$(call install,--editable .)
	@touch $@

# celery-batches pins celery<5.7, which would hold Celery back if pip saw its requirements.
$(VENV)/.installed: pyproject.toml
	$(call install,--editable ".[dev]" --no-warn-conflicts)
	@$(@D)/bin/python -m pip install --quiet --disable-pip-version-check --no-deps celery-batches
	@touch $@

$(OLD_VENV)/.installed: pyproject.toml
	$(call install,--editable ".[test]" celery-batches $(OLD_CELERY))
	@touch $@
