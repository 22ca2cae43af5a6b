# With nvcc, the release gets the CUDA back end, and the test variants get the same source under
# the emulator. VARIANT=gpu is the tests with the real one. `make NVCC=none` builds without.
NVCC ?= nvcc
NVCC_PATH := $(shell command -v $(NVCC))
ifneq ($(NVCC_PATH),)
CUDA_RELEASE := $(shell $(NVCC_PATH) --version | sed -n 's/.*release \([0-9.]*\).*/\1/p')
ifneq ($(shell printf '12.5\n%s\n' $(CUDA_RELEASE) | sort -V | head -n 1),12.5)
WHY_NO_CUDA := $(NVCC_PATH) is release $(CUDA_RELEASE), and 12.5 or later is needed
else ifneq ($(filter-out $(shell uname -m),$(MACHINE)),)
WHY_NO_CUDA := nvcc is not set up to cross-compile for $(MACHINE)
endif
endif
ifdef WHY_NO_CUDA
$(info Building for the CPU alone: $(WHY_NO_CUDA).)
override NVCC := none
export NVCC
NVCC_PATH :=
endif
CUDA_ROOT := $(if $(NVCC_PATH),$(abspath $(dir $(realpath $(NVCC_PATH)))..))
variant_gpu := -DEMBC_FAULTS

CUDA_HOST_OBJECTS := $(filter-out %/absent.o,$(call objects,kernels/cuda/*.c))
CUDA_FLAGS := $(if $(CUDA_ROOT),-isystem $(CUDA_ROOT)/include -DEMBC_CUDA)
$(CUDA_HOST_OBJECTS): FILE_FLAGS += $(CUDA_FLAGS)

# No fused multiply-add, as on the host. The PTX serves GPUs that are newer than these.
NVCC_FLAGS = -std=c++17 -I. -O3 -fmad=false -lineinfo -Xcompiler -fPIC,-fvisibility=hidden \
	$(if $(filter -Werror,$(WARNINGS)),-Werror all-warnings) -Xcompiler -Wall,-Wextra
NVCC_FLAGS += $(if $(EMBCACHE_CONDA),-ccbin $(CXX)) -allow-unsupported-compiler
NVCC_TARGETS ?= -gencode arch=compute_80,code=sm_80 -gencode arch=compute_90,code=[sm_90,compute_90]

ifeq ($(CUDA_ROOT),)
CORE_OBJECTS += $(call objects,kernels/cuda/absent.c)
else ifneq ($(filter release gpu,$(VARIANT)),)
CORE_OBJECTS += $(CUDA_HOST_OBJECTS) $(OBJ)/kernels/cuda/kernels.o
CORE_LIBS += -L$(CUDA_ROOT)/lib64 -lcudart_static -ldl -lrt

# Beside the object stay its PTX and the report of ptxas, for reading and for the tests.
$(OBJ)/%.o: %.cu kernels/cuda/build.mk
	@mkdir -p $(@:.o=.kept)
	$(NVCC) $(NVCC_FLAGS) $(NVCC_TARGETS) --threads 2 --resource-usage --keep \
		--keep-dir $(@:.o=.kept) -MMD -MP -c $< -o $@ 2>$(@:.o=.ptxas) || \
		{ cat $(@:.o=.ptxas) >&2; exit 1; }
	@cat $(@:.o=.kept)/*.ptx >$(@:.o=.ptx) && rm -r $(@:.o=.kept)
else
CORE_OBJECTS += $(CUDA_HOST_OBJECTS) $(OBJ)/kernels/cuda/kernels.o
include tests/emulator/emulator.mk
endif
