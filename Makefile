# Each target builds the virtual environment that it needs. Pass options as ARGS="...".
PYTHON ?= python3

.PHONY: demo test docs test-env

demo: .venv-demo/.installed
	.venv-demo/bin/python examples/molecules.py $(ARGS)

# The workers share the cores, so idle OpenMP threads must sleep and not spin.
test: test-env
	OMP_WAIT_POLICY=passive .venv-test/bin/python -m pytest --numprocesses auto --maxprocesses 8 $(ARGS)

docs: test-env
	.venv-test/bin/python -m mkdocs build

test-env: .venv-test/.installed

# Wheels only, so that no compiler is needed. The package is built by the pinned setuptools.
define environment
	@$(PYTHON) -c 'import sys; sys.version_info >= (3, 15) or sys.exit("Python 3.15 or newer is needed; set PYTHON")'
	$(PYTHON) -m venv --clear $(@D)
	$(@D)/bin/python -m pip install --quiet --only-binary :all: --requirement $<
	$(@D)/bin/python -m pip install --quiet --no-deps --no-build-isolation --editable .
endef

.venv-demo/.installed: requirements/demo.txt requirements/pins.txt setup.cfg
	$(environment)
	touch $@

.venv-test/.installed: requirements/test.txt requirements/demo.txt requirements/pins.txt setup.cfg
	$(environment)
	touch $@
