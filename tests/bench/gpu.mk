ifneq ($(CUDA_ROOT),)
GPU_BENCH_OBJECTS := $(call objects,tests/bench/gpu/*.c)
$(GPU_BENCH_OBJECTS): FILE_FLAGS += $(CUDA_FLAGS)

$(OUT)/bench/gpu: $(GPU_BENCH_OBJECTS) $(OUT)/libembcache.a $(OUT)/libcore.a
	@mkdir -p $(@D)
	$(CXX) $(ALL_LDFLAGS) -Wl,--as-needed $(BENCH_LINK)
endif
