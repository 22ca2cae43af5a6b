# `make bench [QUICK=1] [ONLY="hot cold"]`. A section builds the programs that it needs:
# tests/bench/NAME.c becomes the program build/bench/NAME, or build/bench/NAME.so for ctypes.
BENCH_LINK = $(filter %.o,$^) $(filter %.a,$^) $(CORE_LIBS) -o $@

$(OUT)/bench/%.so: $(OBJ)/tests/bench/%.o $(OUT)/libembcache.a $(OUT)/libcore.a
	@mkdir -p $(@D)
	$(CXX) $(ALL_LDFLAGS) -shared -Wl,--as-needed $(BENCH_LINK)

$(OUT)/bench/%: $(OBJ)/tests/bench/%.o $(OUT)/libembcache.a $(OUT)/libcore.a
	@mkdir -p $(@D)
	$(CXX) $(ALL_LDFLAGS) -Wl,--as-needed $(BENCH_LINK)

include $(filter-out %/build.mk,$(wildcard tests/bench/*.mk))

.PHONY: bench
bench:
	@configs/setup bench
	@$(MAKE) -s all
	@PYTHONPATH=client/python:tests .venv/bin/python -m bench $(if $(QUICK),--quick) $(ONLY)
