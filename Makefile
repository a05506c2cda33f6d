PYTHON ?= python3
BIN := .venv/bin
SOURCES := $(shell find inline -type f -not -path '*/__pycache__/*' -not -name '*.bpf') pyproject.toml setup.py
BENCHMARKS ?= ordinary absorb dns_costs loop workers headroom memory pauses gaps offload tcp_costs tcp_defences tcp_floods attacks replay decisions bad_input growth web web_floods idle floods flood_shapes

# Leave the checkout off the front of the import path, so that the compiled package is the one that runs.
export PYTHONSAFEPATH := 1
export PIP_DISABLE_PIP_VERSION_CHECK := 1
export PATH := $(PATH):/usr/sbin:/sbin

.PHONY: demo install quick test lint long deb vm harm soak bench docs clean packages-run packages-test packages-harm packages-bench packages-deb packages-vm
.NOTPARALLEL:

demo: install
	$(BIN)/inline lab demo

install: packages-run .venv/installed

# The checkout goes first on the import path, so nothing is compiled.
quick: packages-test lint
	PYTHONPATH="$(CURDIR)" $(BIN)/pytest -q -n 2 tests -m "not long" --ignore tests/test_installed.py

test: packages-test .venv/installed lint
	$(BIN)/pytest -q -n 2 tests -m "not long"
ifeq ($(shell id -u),0)
	$(BIN)/pytest -q -n 2 --dist loadfile netns -m "not long" --durations=10
else
	@echo "The drills under netns/ need root: sudo make test"
endif

lint: .venv/ready
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy

long: packages-bench .venv/installed
	$(BIN)/pytest -s tests netns -m long

harm: packages-harm .venv/installed
	$(BIN)/python -m netns.harm $(SCENARIOS)
	$(if $(SCENARIOS),,$(BIN)/python -m tests.network.search --scale 10)
	$(if $(SCENARIOS),,$(BIN)/python -m tests.network.search --first 2000 --count 200)

soak: packages-test .venv/installed
	$(BIN)/python -m netns.soak

bench: packages-bench .venv/installed
	set -e; for name in $(BENCHMARKS); do $(BIN)/python -m benchmarks.$$name; done

deb: packages-deb
	scripts/deb

vm: packages-vm deb
	lintian --fail-on error inline-gateway_*.deb
	scripts/vm $(BOOTS)

docs: install
	$(BIN)/python -m tests.reference_pages

clean:
	rm -rf .venv .vm *.deb build dist *.egg-info

packages-run packages-test packages-harm packages-bench packages-deb packages-vm:
	@scripts/packages $(@:packages-%=%)

.venv/ready: constraints.txt
	@$(PYTHON) -c 'import sys; sys.version_info < (3, 11) and sys.exit("Inline needs Python 3.11 or later; set PYTHON=")'
	$(PYTHON) -m venv .venv
	$(BIN)/pip install -q -r constraints.txt
	$(BIN)/python -c 'import os, site; print(os.getcwd(), file=open(site.getsitepackages()[0] + "/checkout.pth", "w"))'
	@touch $@

.venv/installed: .venv/ready $(SOURCES)
	@echo "Compiling Inline, which takes about three minutes"
	@rm -rf build dist
	@$(BIN)/pip wheel -q --no-deps --no-build-isolation -w dist .
	$(BIN)/pip install -q --no-deps --force-reinstall dist/*.whl
	@rm -rf build *.egg-info
	@touch $@
	@[ -z "$$SUDO_UID" ] || chown -R "$$SUDO_UID:$$SUDO_GID" .venv dist
