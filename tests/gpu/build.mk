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

# `make gpu-bundle`. With EMULATED=1 all of its programs have the emulator, to try its script out.
BUNDLE := build/gpu-bundle$(if $(EMULATED),-emulated)
BUNDLE_TESTS := $(if $(EMULATED),check,gpu)
BUNDLE_PROGRAMS := $(if $(EMULATED),check,release)
variant_files = $(addprefix $(if $(filter release,$(1)),build,build/$(1))/,$(2))

.PHONY: gpu-bundle
gpu-bundle:
	@test -n "$(CUDA_ROOT)" || { echo "make gpu-bundle needs nvcc, from the CUDA toolkit"; exit 1; }
	@configs/setup bundle
	@$(MAKE) -s build/libembcache.so
	@$(MAKE) -s VARIANT=$(BUNDLE_PROGRAMS) \
		$(call variant_files,$(BUNDLE_PROGRAMS),embcached demo bench/gpu)
	@$(MAKE) -s VARIANT=$(BUNDLE_TESTS) $(call variant_files,$(BUNDLE_TESTS),embcached \
		tests/backend_test tests/cuda_test $(if $(EMULATED),emulator/libcuda.so.1))
	@tests/gpu/assemble $(BUNDLE) $(call variant_files,$(BUNDLE_PROGRAMS),.) build/$(BUNDLE_TESTS)
