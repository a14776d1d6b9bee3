# Each target sets up what it needs in $(VENV). With `VENV=` it uses the current environment as it is.
PYTHON ?= python3
VENV ?= .venv
TORCH ?= torch
# Where pip finds that torch, if not on its usual index: a ROCm build, say.
TORCH_INDEX ?=
EXTRAS ?= dev
MODEL ?= HuggingFaceTB/SmolLM2-135M-Instruct
CALIBRATE ?= measure fit
JOBS ?= auto
SHARDS ?= 8
TOOL ?= memcheck
SANITIZED ?= ragged and not reference
# Parts of kernels' names. The sanitizer checks only the first, or all but the second, which is much quicker.
KERNELS ?=
UNCHECKED ?=
# Which benchmarks, where their figures go, and an earlier such file to compare with.
ONLY ?= all
FIGURES ?= build/gpu-check/figures.json
BASELINE ?=
# Of the drawn shapes.
SEED ?=
# The figures' commit, outside a clean git checkout.
COMMIT ?=
MEASURING = --json "$(FIGURES)" $(if $(BASELINE),--baseline "$(BASELINE)") $(COMMIT:%=--commit %) $(BENCH_OPTIONS)
# The oldest Triton that the kernels are tested with. It is installed beside the environment's own.
OLD_TRITON := 3.6
KERNEL_TESTS := cross_compile launch_limits first_use matmul quantize grouped rebase special_values
OLD_TESTS ?= not (cublaslt or hipblaslt or reference or hopper or shared_memory or matrix_units) or (matrix_units and (gfx9 or gfx1250 or sm_89 or sm_90))
TORCHTITAN := torchtitan==0.4.0 spmd_types==0.3.1 torch_remat==0.2.2 torch_checkpointing==0.1.1 attn-gym==0.0.17 einops

ifeq ($(VENV),)
RUN := $(PYTHON)
else
RUN := $(VENV)/bin/python
READY := $(VENV)/.installed-$(EXTRAS)
endif
PYTEST = $(RUN) -m pytest -q -n $(JOBS) --maxprocesses 12 --dist loadgroup $(TEST_OPTIONS)

.PHONY: run test test-old-triton test-tiles test-native test-hipblaslt selftest lint lint-workflows check-install sanitize gpu-check benchmarks figures calibrate

run: $(READY)
	$(RUN) -m gemm_backends info
	$(RUN) -m gemm_backends bench
	$(RUN) examples/generate.py $(MODEL)

test: $(READY) build/torchtitan
	$(PYTEST)

test-old-triton: $(READY) build/triton-$(OLD_TRITON)/triton
	PYTHONPATH=$(CURDIR)/build/triton-$(OLD_TRITON) $(PYTEST) $(KERNEL_TESTS:%=tests/*/test_%.py) -k "$(OLD_TESTS)"

# Compiles every Triton kernel, and every listed tile, for every architecture. About half an hour of one core.
test-tiles: $(READY)
	$(PYTEST) --thorough tests/backends/test_cross_compile.py

# The gtest suite alone, with its output. `test` runs it too, if GoogleTest is installed.
test-native: $(READY)
	$(RUN) -m pytest -q -s --require-tools tests/_runtime/test_native.py $(TEST_OPTIONS)

# Puts native/ to Debian's hipBLASLt, unpacked in build/ (1 GB), with no card. Needs apt and x86-64.
test-hipblaslt: $(READY) build/hipblaslt/usr/lib/x86_64-linux-gnu/libamdhip64.so.7
	DEBIAN_HIPBLASLT=$(CURDIR)/build/hipblaslt $(RUN) -m pytest -q -rs tests/backends/test_real_hipblaslt.py $(TEST_OPTIONS)

selftest: $(READY)
	$(RUN) -m gemm_backends selftest

lint: $(READY)
	$(RUN) -m ruff check .
	$(RUN) -m ruff format --check .
	$(RUN) -m mypy
	$(RUN) -c "from importlinter.cli import lint_imports_command as lint; lint()" --no-cache

lint-workflows:
	PATH="$$PATH:.tools/bin" actionlint

check-install: $(READY)
	$(RUN) tests/check_install.py

# Without torch's caching allocator every tensor has an allocation of its own, so that any overrun is seen.
# Each shard has a sanitizer of its own: one that follows pytest-xdist's workers takes minutes to start them.
# On a busy host, importing torch outlasts its default wait for a process.
sanitize: $(READY)
	seq $(SHARDS) | PYTORCH_NO_CUDA_MEMORY_CACHING=1 PYTEST_DISABLE_PLUGIN_AUTOLOAD=1 xargs -P 0 -I {} \
		compute-sanitizer --tool $(TOOL) --target-processes application-only --launch-timeout 300 --error-exitcode 1 \
		$(KERNELS:%=--kernel-name kns=%) $(UNCHECKED:%=--kernel-name-exclude kns=%) \
		$(RUN) -m pytest -q -m gpu -k "$(SANITIZED)" --shard {}/$(SHARDS) $(TEST_OPTIONS)

gpu-check: $(READY)
	$(RUN) benchmarks/gpu_check.py $(MEASURING)

benchmarks: $(READY) build/torchtitan
	PYTHONPATH=$${PYTHONPATH:+$$PYTHONPATH:}$(CURDIR)/build/torchtitan $(RUN) benchmarks/run.py $(ONLY) --model $(MODEL) $(SEED:%=--seed %) $(MEASURING)

# Takes what those two wrote, if anything, into docs/figures.json, and rewrites the docs from that.
figures: $(READY)
	$(RUN) benchmarks/write_docs.py $(wildcard $(FIGURES)) $(COMMIT:%=--commit %)

# `CALIBRATE=fit` refits from the stored timings, with no GPU.
calibrate: $(READY)
	$(RUN) benchmarks/calibrate.py $(CALIBRATE)

build/hipblaslt/usr/lib/x86_64-linux-gnu/libamdhip64.so.7: tests/stand_ins/hip.cpp tests/support/debian_hipblaslt.sh
	tests/support/debian_hipblaslt.sh build/hipblaslt

# Only what its models import: its trainer's data loaders and loggers would bring some sixty packages more.
build/torchtitan: | $(READY)
	$(RUN) -m pip install --quiet --no-deps --target $@ $(TORCHTITAN) \
		|| echo "No torchtitan for this Python: its tests will be skipped."

build/triton-%/triton: | $(READY)
	$(RUN) -m pip install --quiet --no-deps --target $(@D) "triton==$*.*"

# GPU builds of torch bring their own Triton. With a CPU build, the tests need one to emulate a GPU.
$(VENV)/.installed-$(EXTRAS): pyproject.toml CMakeLists.txt $(wildcard native/*.*)
	test -x $(VENV)/bin/pip || $(PYTHON) -m venv $(VENV)
	$(RUN) -m pip install --quiet "$(TORCH)" $(if $(TORCH_INDEX),--index-url "$(TORCH_INDEX)")
	$(RUN) -m pip install --quiet --editable ".[$(EXTRAS)]"
	$(RUN) -c "import triton" 2>/dev/null || $(RUN) -m pip install --quiet triton \
		|| echo "No Triton for this platform: the emulated GPU tests will be skipped."
	touch $@
