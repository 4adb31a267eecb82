# Every target builds the virtual environment that it needs. ARGS goes to the target's command:
#   make test ARGS="-k chord"
PYTHON ?= python3
ARGS ?=

VENV := .venv
DEMO_VENV := .venv-demo
# Holds an environment for each of these. The Pythons must be on PATH, and get the newest Celery.
VENVS ?= .venv-versions
VERSIONS ?= oldest celery-5.4.0 celery-5.5.3 celery-5.6.0 celery-5.6.3 python3.10 python3.13

# One file stays in one process, so that its module-scoped workers start only once. Many tests wait,
# so four processes keep two cores busy. tests/conftest.py orders the files.
PYTEST := -m pytest -n 4 --dist loadfile --no-loadscope-reorder

.PHONY: help demo test test-platforms test-oldest test-versions test-nautobot lint format upstream bench chaos chaos-undo upgrade-fixtures servers compiled

help: ## List the targets
	@awk -F ':.*## ' '/^[a-z].*## / { printf "make %-16s %s\n", $$1, $$2 }' Makefile

demo: $(DEMO_VENV)/.installed $(if $(ARGS),$(DEMO_VENV)/.extras) ## Watch workflows fail and resume on a real worker; needs no server
	@$(DEMO_VENV)/bin/failwell demo $(ARGS)

# Only --web, --broker and --backend need these.
DEMO_EXTRAS := ".[postgres,redis,web]"
$(DEMO_VENV)/.extras: $(DEMO_VENV)/.installed
	$(call install,--editable $(DEMO_EXTRAS))
	@touch $@

test: $(VENV)/.installed servers compiled ## Run the tests on throwaway servers
	$(VENV)/bin/python $(PYTEST) $(ARGS)

test-platforms: $(VENV)/.installed servers ## Run the whole matrix on the platforms where `test` runs a sample
	WHOLE_MATRIX=1 $(VENV)/bin/python $(PYTEST) -n 2 tests/platforms $(ARGS)

# $(call test-in,version) is pytest in that version's environment.
test-in = SQLALCHEMY_1_4=$(abspath $(VENVS)/sqlalchemy-1.4) $(VENVS)/$(1)/bin/python $(PYTEST)

# CI repeats what turns on Celery's version: the tests of its worker, tracer and canvases, on Redis
# and SQLite. It leaves out those of the journal and the front ends, but for the stores' contract,
# which tries the lowest drivers. Of the pipelines, it runs the sample in test_canvases.py.
ON_CELERY := adapters hooks loops testing cli/test_cli.py project/test_without_sqlalchemy.py \
	$(patsubst %,engine/test_%.py,allow_failure broker_outages cancel canvases chains endings joins \
		matrix protocol_1 resume start stops) \
	maintenance/test_lost_workers.py maintenance/test_redelivery.py store/test_contract.py \
	platforms/test_sqs.py::test_a_requeued_loop_goes_on_from_its_checkpoint
WHICH := "test_contract or not (postgres or rabbitmq or django or test_matrix and sqlite)"

test-oldest: $(VENVS)/oldest/.installed $(VENVS)/sqlalchemy-1.4 servers compiled ## Run CI's tests on the lowest versions of everything
	$(call test-in,oldest) $(ON_CELERY:%=tests/%) -k $(WHICH) \
		--ignore=tests/testing/test_pipelines.py $(ARGS)

test-versions: $(VERSIONS:%=$(VENVS)/%/.installed) $(VENVS)/sqlalchemy-1.4 servers ## Run the worker tests on each Celery and Python
	@failed=; for version in $(VERSIONS); do \
		echo "Testing on $$version"; \
		$(call test-in,$$version) -m worker $(ARGS) || failed="$$failed $$version"; \
	done; \
	test -z "$$failed" || { echo "Failed on:$$failed"; exit 1; }

test-nautobot: $(VENVS)/nautobot/.installed servers ## Fail, kill and resume jobs in Nautobot
	$(VENVS)/nautobot/bin/python -m pytest tools/nautobot $(ARGS)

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

chaos: $(VENV)/.installed servers compiled ## Run workflows while workers and servers fail
	PYTHONPATH=tests $(VENV)/bin/python -m chaos $(ARGS)

chaos-undo: $(VENV)/.installed servers ## Roll workflows back while workers are killed
	PYTHONPATH=tests $(VENV)/bin/python -m chaos.undo $(ARGS)

upgrade-fixtures: $(VENV)/.installed servers ## Record tests/upgrade/fixtures again, from the released source
	PYTHONPATH=tests $(VENV)/bin/python -m upgrade.record

servers: ## As root on Debian, install the servers that the tests need
	@sh tools/install-servers.sh

# With PYTHONDONTWRITEBYTECODE set, every worker would compile the source again as it starts.
compiled:
	@$(PYTHON) -m compileall -q src chaos tests/lab tests/support

# $(call install,pip arguments) brings the target's environment up to date, making it if need be.
define install
@echo "Installing into $(@D)"
@test -x $(@D)/bin/pip || $(PYTHON) -m venv $(@D)
@$(@D)/bin/python -m pip install --quiet --disable-pip-version-check $(1)
endef

$(DEMO_VENV)/.installed: pyproject.toml
	$(call install,--editable ".[sql]")
	@touch $@

# celery-batches pins celery<5.7, which would hold Celery back if pip saw its requirements.
define install-for-tests
$(call install,$(1) --no-warn-conflicts --prefer-binary)
@$(@D)/bin/python -m pip install --quiet --disable-pip-version-check --no-deps celery-batches
@touch $@
endef

$(VENV)/.installed: pyproject.toml
	$(call install-for-tests,--editable ".[dev]")

$(VENVS)/oldest/.installed: pyproject.toml tools/oldest.txt
	$(call install-for-tests,--editable ".[test]" --constraint tools/oldest.txt)

# With whatever kombu and redis-py pip gives a user of that release.
$(VENVS)/celery-%/.installed: pyproject.toml
	$(call install-for-tests,--editable ".[test]" celery==$*)

$(VENVS)/python%/.installed: pyproject.toml
	@test -x $(@D)/bin/pip || python$* -m venv $(@D) || \
		{ echo "Put python$* on PATH, or leave it out of VERSIONS."; exit 1; }
	$(call install-for-tests,--editable ".[test]")

# With the Celery and the Django that Nautobot asks for, and no SQLAlchemy.
$(VENVS)/nautobot/.installed: pyproject.toml
	$(call install,--editable ".[encryption]" "nautobot==3.3.*" pytest pytest-timeout --prefer-binary)
	@touch $@

# For a test's worker, which puts it before the environment's own.
$(VENVS)/sqlalchemy-1.4: | $(VENVS)/oldest/.installed
	@$(VENVS)/oldest/bin/python -m pip install --quiet --disable-pip-version-check --no-deps \
		--target $@ "SQLAlchemy==1.4.*"
