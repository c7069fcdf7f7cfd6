# Every target sets up what it needs: in the active virtual environment, or else in .venv.
PYTHON ?= python3
VENV ?= $(or $(VIRTUAL_ENV),.venv)
PY := $(VENV)/bin/python
# Python compiles the few modules that are imported sooner than pip compiles them all. It must be
# free to keep the result, or each of the tests' many processes would compile torch again.
PIP := $(PY) -m pip install --quiet --no-compile
unexport PYTHONDONTWRITEBYTECODE
# Cargo would look for make's job server, which only `$(MAKE)` is given.
unexport MAKEFLAGS MFLAGS
# What has been installed into this environment.
DONE := build/installed/$(subst /,-,$(abspath $(VENV)))
OLDEST_ACCELERATE := $(shell sed -n 's/^accelerate = ."accelerate>=\(.*\)".$$/\1/p' pyproject.toml)
# These tests compute little, and to optimise the HTTP client would take minutes.
STORAGE_TESTS := cargo test --quiet --package shardeck-storage --profile dev --config profile.dev.debug=false

.PHONY: demo quick test hosts soak compare lint docs bench peers dist setup compile

demo: $(DONE)/shardeck $(DONE)/demo
	$(PY) examples/demo.py
	rm -rf build/demo
	$(PY) -m torch.distributed.run --nproc-per-node 2 examples/pretrain.py --folder build/demo --updates 60

quick: $(DONE)/shardeck $(DONE)/test
	$(PY) -m pytest -m "not slow" $(ARGS)

# One worker runs all of a file, since its tests share launches.
test: $(DONE)/shardeck $(DONE)/test build/oldest-accelerate build/minio
	cargo test --quiet --package shardeck-core
	$(STORAGE_TESTS)
	$(PY) -m pytest --numprocesses 2 --dist loadfile $(ARGS)

hosts: $(DONE)/shardeck $(DONE)/test $(DONE)/hosts build/hosts build/minio build/pretraining
	$(PY) -m pytest tests/hosts/others $(ARGS)
	PYTHONPATH=$(CURDIR)/python build/pretraining/bin/python -m pytest tests/hosts/pretraining $(ARGS)

soak: $(DONE)/shardeck $(DONE)/test build/minio
	PYTHONPATH=tests $(PY) -m storage.soak $(ARGS)

compare: $(DONE)/shardeck $(DONE)/test
	$(PY) -m torch.distributed.run --nproc-per-node 2 examples/four_failures.py

lint: $(DONE)/shardeck $(DONE)/test $(DONE)/lint
	cargo fmt --check
	PYO3_PYTHON=$(abspath $(PY)) cargo clippy --quiet --all-targets -- --deny warnings
	$(PY) -m ruff format --check
	$(PY) -m ruff check
	$(VENV)/bin/lint-imports --no-cache
	$(PY) -m mypy
	$(PY) -m mypy.stubtest --mypy-config-file pyproject.toml shardeck._core

docs: $(DONE)/docs
	$(PY) -m mkdocs build --strict

# Each run first takes the peers' newest releases. Only a run of every group redraws the chart.
BENCH_PY := PYTHONPATH=$(CURDIR)/python build/bench/bin/python
bench: peers
	$(BENCH_PY) -m benches.pictures docs/images/orders.png
	$(BENCH_PY) -m benches.recipes docs/images/recipe.png
	$(BENCH_PY) -m benches $(or $(ARGS),--chart docs/images/speed.png)

# Mosaic would bring an old numpy, OLMo-core an old torch, and its cached-path an old huggingface-hub.
BENCH_PIP := build/bench/bin/python -m pip install --quiet --no-compile --upgrade
peers: $(DONE)/shardeck build/bench build/minio
	$(BENCH_PIP) --group bench
	$(BENCH_PIP) --no-deps --target build/record-peers mosaicml-streaming
	$(BENCH_PIP) --no-deps ai2-olmo-core cached-path

# The newest megatron-core and numpy need Python 3.12.
build/bench:
	micromamba create --quiet --yes --prefix $(abspath $@) --override-channels --channel conda-forge \
		python=3.12 'pip>=25.1' || { rm -rf $@; false; }

dist: $(DONE)/shardeck $(DONE)/demo $(DONE)/build
	rm -rf dist
	$(PY) -m maturin build --release --out dist --interpreter $(PY)
	$(PY) -m maturin sdist --out dist
	bash .ci/try-installs $(abspath $(PY))

# All that .ci/run needs but shardeck itself, since two maturins must not build at once. Nor may two
# pips write to one environment.
setup: $(DONE)/build
	$(MAKE) --jobs=1 $(addprefix $(DONE)/,test lint docs demo hosts) \
		$(addprefix build/,oldest-accelerate hosts minio pretraining)

# Outside pip, which can meanwhile install the rest. Every install reuses this build.
compile: $(DONE)/build
	$(PY) -m maturin build --release --interpreter $(PY)
	cargo test --quiet --package shardeck-core --no-run
	$(STORAGE_TESTS) --no-run

# torch is several gigabytes, so one that is already installed is shared.
$(PY):
	$(PYTHON) -m venv $$($(PYTHON) -c 'import torch' 2>/dev/null && echo --system-site-packages) $(VENV)
	rm -rf $(DONE)

$(DONE)/pip: | $(PY)
	$(PY) -m pip --version >/dev/null 2>&1 || $(PY) -m ensurepip
	$(PIP) 'pip>=25.1'
	mkdir -p $(DONE) && touch $@

$(DONE)/shardeck: $(DONE)/pip pyproject.toml Cargo.toml Cargo.lock $(shell find rust -type f)
	$(PIP) --editable .
	touch $@

$(DONE)/%: $(DONE)/pip pyproject.toml
	$(PIP) --group $*
	touch $@

build/oldest-accelerate: $(DONE)/pip pyproject.toml
	rm -rf $@
	$(PIP) --no-deps --target $@ accelerate==$(OLDEST_ACCELERATE)

# Kept out of the environment, since accelerate imports DeepSpeed wherever it finds it.
build/hosts: pyproject.toml | $(DONE)/hosts
	rm -rf $@ $@.partial
	DS_ACCELERATOR=cpu DS_BUILD_OPS=0 $(PIP) --no-deps --no-build-isolation --target $@.partial \
		--group host-libraries --group record-libraries
	mv $@.partial $@

# Megatron and torchtitan need Python 3.12. The extension that was built for $(PY) serves it too.
build/pretraining: pyproject.toml
	rm -rf $@
	micromamba create --quiet --yes --prefix $(abspath $@) --override-channels --channel conda-forge \
		python=3.12 'pip>=25.1' && $@/bin/python -m pip install --quiet --no-compile --group pretraining \
		|| { rm -rf $@; false; }

# A real S3 server. Without it, the tests that need one are skipped, unless REQUIRE_S3_SERVER is set.
build/minio:
ifeq ($(shell command -v micromamba),)
	@echo "There is no micromamba, so the S3 server is not installed."
else
	micromamba create --quiet --yes --prefix $(abspath $@) --override-channels --channel conda-forge \
		minio-server || { rm -rf $@; false; }
endif
