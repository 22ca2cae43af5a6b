# The long forms of tests that `make test` only samples.
KILLS ?= 1000
SPACE_SEEDS ?= 0:40
LONG_PYTEST = .venv/bin/python -m pytest -q -rP --timeout=0 --numprocesses=$(shell nproc) \
	--dist=worksteal

.PHONY: crashes followers faults space levelling test-rocksdb
# KILLS kills, and as many power losses.
crashes: test-packages
	EMBCACHE_KILLS=$(KILLS) $(LONG_PYTEST) tests/python/test_crashes.py -k campaign

# Half of KILLS among a whole model's trainer, publisher and followers, and half among shards'.
followers: test-packages
	EMBCACHE_KILLS=$(KILLS) $(LONG_PYTEST) tests/python/test_followers.py -k campaign

faults: test-packages
	EMBCACHE_FAULT_STRIDE=1 $(MAKE) VARIANT=asan build/asan/tests/storage_faults_test.run
	EMBCACHE_FAULT_STRIDE=1 $(LONG_PYTEST) tests/python/test_faults.py tests/python/test_damage.py \
		tests/python/test_imports.py -k 'nth or every_reader or portable or goes_round'

# With EMBCACHE_SPACE_FS=ext4, as root, it runs on loop mounts in place of tmpfs.
space: test-packages
	EMBCACHE_SPACE_SEEDS=$(SPACE_SEEDS) $(LONG_PYTEST) -rf tests/python/test_space.py

levelling: test-packages
	EMBCACHE_LEVELLING=10 $(LONG_PYTEST) tests/python/test_erasure.py -k level_off

test-rocksdb: test-packages
	@configs/setup debian
	tests/faults/rocksdb
