# The emulator, for the test variants: linked in place of the CUDA runtime, and as a stand-in
# libcuda.so.1 for clients, which find it through LD_LIBRARY_PATH.
EMULATOR_OBJECTS := $(call objects,tests/emulator/*.cc)
CORE_OBJECTS += $(EMULATOR_OBJECTS)
CUDA_FLAGS += -DEMBC_EMULATOR
$(EMULATOR_OBJECTS): FILE_FLAGS += $(CUDA_FLAGS) -fvisibility=default

# TSan would take each fiber for a thread. It still sees every copy, and the host's side of all.
$(OBJ)/tests/emulator/fibers.o: FILE_FLAGS += -fno-sanitize=thread
EMULATED_FLAGS := $(CUDA_FLAGS) -fno-sanitize=thread -fno-strict-aliasing -Wno-shadow -g1 \
	-include tests/emulator/device_code.h -x c++

$(OBJ)/%.o: %.cu
	@mkdir -p $(@D)
	$(CXX) $(ALL_CXXFLAGS) $(EMULATED_FLAGS) -MMD -MP -c $< -o $@

$(OUT)/emulator/libcuda.so.1: $(filter-out %/runtime.o %/fibers.o,$(EMULATOR_OBJECTS))
	@mkdir -p $(@D)
	$(CXX) $(ALL_LDFLAGS) -shared -Wl,-soname,libcuda.so.1,-Bsymbolic,-z,nodelete \
		-Wl,--version-script=tests/emulator/libcuda.map $^ -o $@
