# `make test-release` builds the last release from this repository's history, and holds today's
# build to what that release stored and to the programs that were written against it.
RELEASED_COMMIT := cbd99d4
RELEASED := build/released/$(RELEASED_COMMIT)

# The tests run on the CPU back end, and a newer compiler's warnings must not stop an old build.
$(RELEASED)/built:
	@git cat-file -e $(RELEASED_COMMIT) || \
		{ echo "make test-release needs a clone with the history up to $(RELEASED_COMMIT)"; exit 1; }
	rm -rf $(@D) && mkdir -p $(@D)
	git archive $(RELEASED_COMMIT) | tar -x -C $(@D)
	$(@D)/configs/setup build
	$(MAKE) -s -C $(@D) VARIANT=release NVCC=none WARNINGS= all
	@touch $@

# The release's demo as a user's program would be: linked against the release's shared library.
$(RELEASED)/build/shared-demo: $(RELEASED)/built
	$(CC) -std=c17 -D_GNU_SOURCE -O2 -ffp-contract=off -I$(RELEASED) -I$(@D)/include \
		$(RELEASED)/client/examples/demo/*.c -L$(@D) -lembcache -lm -o $@

.PHONY: test-release
test-release: test-torch
	@$(MAKE) -s all $(RELEASED)/build/shared-demo
	@$(MAKE) -s VARIANT=check build/check/embcached
	EMBCACHE_RELEASED=$(RELEASED) $(PYTEST) --timeout=900 tests/release

# For the benchmarks that race today's daemon against the release's.
.PHONY: released-daemon
released-daemon: $(RELEASED)/built
	@echo $(abspath $(RELEASED))/build/embcached
