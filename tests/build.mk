# Each tests/c/NAME_test.c is a cmocka suite. The other files there are helpers that any may use.
SUITES := $(patsubst tests/c/%.c,$(OUT)/tests/%,$(wildcard tests/c/*_test.c))

$(OUT)/libtesting.a: $(filter-out %_test.o,$(call objects,tests/c/*.c))
	@mkdir -p $(@D) && rm -f $@
	$(AR) rcsT $@ $^

$(OUT)/tests/%: $(OBJ)/tests/c/%.o $(OUT)/libtesting.a $(OUT)/libcore.a
	@mkdir -p $(@D)
	$(CXX) $(ALL_LDFLAGS) $(filter %.o,$^) $(filter %.a,$^) $(CORE_LIBS) -lcmocka -o $@

.PHONY: suites
suites: $(SUITES)

# No file of this name is ever made, so the suite runs each time.
$(OUT)/tests/%.run: $(OUT)/tests/%
	$<

.PHONY: run-suites
run-suites: $(SUITES:%=%.run)

# Without its bytecode, each process that imports torch would compile it again.
unexport PYTHONDONTWRITEBYTECODE

SETUP := configs/setup
PYTEST := .venv/bin/python -m pytest -q --timeout=300 --durations=10 --numprocesses=$(shell nproc) \
	--maxprocesses=8 --dist=worksteal

# What is installed decides what is built, so building is left to a second make. torch is a large
# download, and comes in meanwhile.
.PHONY: test test-packages test-torch test-programs test-c test-python test-tsan soak
test: test-torch test-programs
	@command -v $${NVCC:-nvcc} >/dev/null || echo "No CUDA toolkit: the CUDA back end's tests are skipped."
	@$(MAKE) -j1 --keep-going test-c test-python

test-packages:
	@$(SETUP) test

test-torch: test-packages
	@$(SETUP) torch

test-programs: test-packages
	@$(MAKE) all build/demo
	@$(MAKE) VARIANT=check build/check/embcached
	@$(MAKE) VARIANT=asan build/asan/embcached build/asan/embctl suites

test-c:
	@MAKEFLAGS= $(MAKE) -j$$(nproc) --keep-going --output-sync VARIANT=asan run-suites

test-python:
	$(PYTEST) tests/python

test-tsan: export TSAN_OPTIONS := suppressions=$(CURDIR)/tests/tsan.supp halt_on_error=1
test-tsan: test-packages
	@$(MAKE) --keep-going --output-sync VARIANT=tsan run-suites build/tsan/embcached
	EMBCACHE_TEST_VARIANT=tsan $(PYTEST) -m 'not emulator' tests/python/test_concurrency.py

soak: test-packages
	EMBCACHE_SOAK_SECONDS=600 .venv/bin/python -m pytest -qs --timeout=1200 tests/python/test_soak.py

# The PyTorch suites on the oldest torch that pyproject.toml allows, and on the newest there is. Each
# gets an environment of several GB, which is removed afterwards. It has no TorchRec, whose releases
# each need one release of torch.
TORCH_FLOOR = $(shell sed -n 's/^torch = \["torch>=\(.*\)"\]/\1/p' pyproject.toml)
TORCH_VENV := build/torch-venv

.PHONY: test-torch-versions
test-torch-versions: test-packages
	@set -e; trap 'rm -rf $(TORCH_VENV)' EXIT; for torch in 'torch==$(TORCH_FLOOR).*' torch; do \
		.venv/bin/python -m venv --clear $(TORCH_VENV); \
		$(TORCH_VENV)/bin/pip install --quiet --disable-pip-version-check "$$torch" numpy \
			safetensors tqdm pytest pytest-timeout pytest-xdist; \
		$(TORCH_VENV)/bin/python -c 'import torch; print("torch", torch.__version__)'; \
		$(subst .venv/,$(TORCH_VENV)/,$(PYTEST)) tests/python/test_torch_*.py; \
	done

include tests/lint.mk $(wildcard client/examples/build.mk)
