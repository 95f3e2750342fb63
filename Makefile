PYTHON ?= python3.12
VENV := .venv
VLLM_VENV := .venv-vllm
WORKLOAD ?= cpu
FAULTS ?= 100
KUBE := .kubernetes
UV := $(VENV)/bin/uv
DENO := DENO_NO_UPDATE_CHECK=1 "$(abspath $(VENV))/bin/deno"
# Without bytecode, Ray's agent can take so long to import that the raylet gives up on it.
INSTALL := $(UV) pip install --quiet --compile-bytecode --constraints constraints.txt

.PHONY: install quickstart test test-runs test-browser test-cluster test-downloads test-faults test-vllm test-libtpu check
.PHONY: test-families bench bench-experts bench-parsers bench-quickstart bench-rows bench-sandbox bench-scaling bench-turns
.PHONY: bench-self-scaling bench-sync chaos generated constraints
.PHONY: bench-plan bench-prompts

install: $(VENV)/.base

quickstart: install
	$(VENV)/bin/python run.py quickstart $(ARGS)

test: $(VENV)/.test
	$(VENV)/bin/pytest $(ARGS)

test-runs: $(VENV)/.test
	$(VENV)/bin/pytest -m runs $(ARGS)

test-families: $(VENV)/.test
	$(VENV)/bin/pytest -m families $(ARGS)

test-browser: $(VENV)/.test
	$(VENV)/bin/pytest -m browser $(ARGS)

# With no kube-apiserver on PATH, conda-forge's is installed.
test-cluster: $(VENV)/.test $(if $(shell command -v kube-apiserver),,$(KUBE)/bin/kube-apiserver)
	PATH="$$PATH:$(CURDIR)/$(KUBE)/bin" $(VENV)/bin/pytest -m cluster $(ARGS)

test-downloads: $(VENV)/.test
	$(VENV)/bin/pytest -m 'downloads and not libtpu' $(ARGS)

test-faults: $(VENV)/.test
	$(VENV)/bin/pytest -m faults $(ARGS)

chaos: $(VENV)/.test
	$(VENV)/bin/pytest -m faults -k chaos -s --timeout=0 --faults=$(FAULTS) $(ARGS)

test-vllm: $(VLLM_VENV)/.installed
	$(VLLM_VENV)/bin/pytest -m 'vllm and not libtpu' --disable-warnings $(ARGS)

test-libtpu: $(VLLM_VENV)/.installed $(VENV)/.test
	$(INSTALL) --python $(VLLM_VENV) --editable '.[tpu]'
	$(VLLM_VENV)/bin/pytest -m 'vllm and libtpu' --disable-warnings $(ARGS)
	$(VENV)/bin/pytest -m 'downloads and libtpu' $(ARGS)

check: $(VENV)/.check
	$(VENV)/bin/ruff check .
	$(VENV)/bin/ruff format --check .
	$(VENV)/bin/mypy
	$(VENV)/bin/lint-imports
	cd paceline/report/web && $(DENO) fmt --check && $(DENO) lint && $(DENO) check

bench: install .venv-trl/.installed $(if $(filter cpu,$(WORKLOAD)),.venv-released,.venv-tunix)/.installed
	$(if $(filter gpu,$(WORKLOAD)),$(INSTALL) --python $(VENV) --editable '.[cuda]')
	$(VENV)/bin/python -m benchmarks $(WORKLOAD) $(ARGS)

bench-quickstart: install .venv-trl/.installed
	$(VENV)/bin/python -m benchmarks.quickstart $(ARGS)

bench-parsers: install
	$(VENV)/bin/python -m benchmarks.parsers
	$(VENV)/bin/python -m benchmarks.answers

# The variable is the one that a run gives its actors on a CPU.
bench-experts: install
	GLIBC_TUNABLES=glibc.malloc.hugetlb=1 $(VENV)/bin/python -m benchmarks.experts $(ARGS)

bench-prompts: install
	$(VENV)/bin/python -m benchmarks.prompts

bench-plan: install
	$(VENV)/bin/python -m benchmarks.plan $(ARGS)

bench-rows: install
	$(VENV)/bin/python -m benchmarks.rows $(ARGS)

bench-sandbox: $(VENV)/.test
	$(VENV)/bin/python -m benchmarks.sandbox

bench-scaling: install
	$(VENV)/bin/python -m benchmarks.scaling $(ARGS)

bench-self-scaling: install
	$(VENV)/bin/python -m benchmarks.self_scaling $(ARGS)

bench-sync: install
	$(VENV)/bin/python -m benchmarks.swap
	$(VENV)/bin/python -m benchmarks.slow_link

bench-turns: $(VENV)/.test $(VLLM_VENV)/.installed
	$(VENV)/bin/python -m benchmarks.turns --max-lag 1
	$(VENV)/bin/python -m benchmarks.turns --engine jax
	GLIBC_TUNABLES=glibc.malloc.hugetlb=1 $(VLLM_VENV)/bin/python -m benchmarks.turns --engine vllm

generated: $(VENV)/.test
	$(VENV)/bin/python -m tests.examples
	$(VENV)/bin/python -m tests.docs
	$(VENV)/bin/python -m tests.released.names

# Pins everything as it resolves beside vLLM, whose own pins are the tightest.
constraints: $(UV)
	$(UV) pip compile --quiet pyproject.toml --extra tpu --extra sandbox --group test --group check --python-version 3.12 \
		--python-platform x86_64-manylinux_2_35 --no-header --no-annotate --output-file constraints.txt

$(UV):
	@$(PYTHON) -c 'import sys; sys.exit(sys.version_info[:2] != (3, 12))' 2>/dev/null || { \
		echo "paceline needs Python 3.12, and '$(PYTHON)' is missing or is another version."; \
		echo "Install it (brew install python@3.12, apt install python3.12-venv, or pyenv install 3.12),"; \
		echo "or name yours: make $(MAKECMDGOALS) PYTHON=/path/to/python3.12"; \
		exit 1; }
	$(PYTHON) -m venv $(VENV)
	$(VENV)/bin/python -m pip install --quiet uv==0.13.15

$(VENV)/.base: pyproject.toml constraints.txt | $(UV)
	@echo "Installing paceline into $(VENV)"
	$(INSTALL) --python $(VENV) --editable .
	@touch $@

$(VENV)/.test $(VENV)/.check: $(VENV)/.%: $(VENV)/.base
	$(INSTALL) --python $(VENV) --group $*
	@touch $@

# Each peer has an environment of its own, so that its pins need not agree with ours.
PEER_trl := trl==1.20.0 torch==2.10.0 datasets==5.2.0
PEER_tunix := google-tunix==0.1.7 'jax$(if $(filter gpu,$(WORKLOAD)),[cuda13])==0.11.2' flax==0.12.10
.venv-trl/.installed .venv-tunix/.installed: .venv-%/.installed: | $(UV)
	$(UV) venv --quiet --allow-existing --python $(VENV)/bin/python .venv-$*
	$(UV) pip install --quiet --python .venv-$* $(PEER_$*)
	@touch $@

# The first release's dependencies, at today's versions. benchmarks/release.py unpacks its code.
.venv-released/.installed: | $(UV)
	$(UV) venv --quiet --allow-existing --python $(VENV)/bin/python .venv-released
	git show 92a177d:pyproject.toml > .venv-released/pyproject.toml
	$(INSTALL) --python .venv-released --requirements .venv-released/pyproject.toml
	@touch $@

$(KUBE)/bin/kube-apiserver:
	@command -v micromamba >/dev/null || { \
		echo "Put kube-apiserver, kubectl and etcd on PATH, or micromamba, which can install them."; exit 1; }
	micromamba create --quiet --yes --prefix $(CURDIR)/$(KUBE) --channel conda-forge \
		kubernetes-server=1.34 kubernetes-client=1.34 etcd

# Without libtpu, of which vLLM on a CPU uses nothing.
$(VLLM_VENV)/.installed: pyproject.toml constraints.txt | $(UV)
	$(UV) venv --quiet --allow-existing --python $(VENV)/bin/python $(VLLM_VENV)
	echo libtpu > $(VLLM_VENV)/excluded.txt
	$(INSTALL) --python $(VLLM_VENV) --editable '.[tpu]' --group test --excludes $(VLLM_VENV)/excluded.txt
	@touch $@
