# The suites that need the CUDA toolkit.
ifneq ($(CUDA_ROOT),)
GPU_SUITES := $(OUT)/tests/cuda_test $(if $(EMULATOR_OBJECTS),$(OUT)/tests/emulator_test)
$(call objects,tests/gpu/*.c tests/gpu/*.cc): FILE_FLAGS += $(CUDA_FLAGS)

$(GPU_SUITES): $(OUT)/tests/%: $(OBJ)/tests/gpu/%.o $(OUT)/libtesting.a $(OUT)/libcore.a
	@mkdir -p $(@D)
	$(CXX) $(ALL_LDFLAGS) $(filter %.o,$^) $(filter %.a,$^) $(CORE_LIBS) -lcmocka -o $@

$(OUT)/tests/emulator_test: $(call objects,tests/gpu/rules_*.cc)

suites: $(GPU_SUITES)
run-suites: $(GPU_SUITES:%=%.run)
endif
