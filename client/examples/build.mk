# The demo sees the library as an installed program does: through <embcache.h> alone.
DEMO_OBJECTS := $(call objects,client/examples/demo/*.c)
$(DEMO_OBJECTS): FILE_FLAGS := -Iclient

$(OUT)/demo: $(DEMO_OBJECTS) $(OUT)/libembcache.a
	$(CC) $(ALL_LDFLAGS) $^ -lm $(SYSTEM_LIBS) -o $@

# DATA, CACHE and DEVICE reach the script through the environment.
.PHONY: demo
demo:
	@configs/setup build
	@echo "Building"
	@$(MAKE) --silent $(OUT)/embcached $(OUT)/demo
	@client/examples/demo/run $(OUT)

# The example for language models, with a cache of a hundredth of its table.
.PHONY: ngrams
ngrams:
	@configs/setup build python torch
	@$(MAKE) --silent all
	EMBCACHE_DAEMON=$(OUT)/embcached EMBCACHE_LIBRARY=$(OUT)/libembcache.so PYTHONPATH=client/python \
		.venv/bin/python client/examples/ngrams.py --rows 20000000 --batch 32 --length 128 --steps 300

# What `make test` only samples: every job under torchrun, more kills, torch.compile's Inductor,
# and TorchRec and the other frameworks on 1 to 3 ranks.
.PHONY: test-jobs
test-jobs:
	@configs/setup test torch
	EMBCACHE_TEST_FULL=1 .venv/bin/python -m pytest -q \
		$(patsubst %,tests/python/test_torch_%.py,jobs loops sharder frameworks warm_start)
