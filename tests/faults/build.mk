# The long forms of tests that `make test` only samples.
KILLS ?= 1000

.PHONY: crashes faults
crashes: test-packages
	EMBCACHE_KILLS=$(KILLS) .venv/bin/python -m pytest -qs --timeout=0 tests/python/test_crashes.py -k campaign

faults: test-packages
	EMBCACHE_FAULT_STRIDE=1 $(MAKE) VARIANT=asan build/asan/tests/storage_faults_test.run
	EMBCACHE_FAULT_STRIDE=1 .venv/bin/python -m pytest -qs --timeout=0 tests/python/test_faults.py -k nth
