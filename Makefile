# `make` builds the daemon, the library and embctl into build/, and installs nothing.
# Each folder's build.mk has the rules for that folder.
#
# VARIANT=check, asan or tsan builds into build/VARIANT/ with fault injection, and with the CUDA
# back end under the emulator. The tests use those.

VARIANT ?= release
OUT := $(if $(filter release,$(VARIANT)),build,build/$(VARIANT))
OBJ := $(OUT)/obj
MAKEFLAGS += --no-builtin-rules --no-print-directory $(if $(filter 0,$(MAKELEVEL)),-j$(shell nproc))
.DEFAULT_GOAL := all
.DELETE_ON_ERROR:
.SECONDARY:

CFLAGS ?= -O2 -g
CXXFLAGS ?= -O2 -g
# .ci/run adds -Werror. Elsewhere, a newer compiler's new warning must not stop the build.
WARNINGS ?= -Wall -Wextra -Wshadow

# A conda-forge environment that has the compiler and the libraries, if they are not the system's.
# configs/setup makes .conda where it needs one. That compiler finds the libraries by itself.
EMBCACHE_CONDA ?= $(wildcard .conda)
ifneq ($(EMBCACHE_CONDA),)
CC := $(abspath $(EMBCACHE_CONDA))/bin/gcc
CXX := $(abspath $(EMBCACHE_CONDA))/bin/g++
export PATH := $(abspath $(EMBCACHE_CONDA))/bin:$(PATH)
# A new environment makes every object stale.
TOOLCHAIN := $(wildcard $(EMBCACHE_CONDA)/conda-meta/rocksdb-*.json)
endif

# A cross-compiler has its own.
AR = $(shell $(CC) -print-prog-name=ar)
OBJCOPY = $(shell $(CC) -print-prog-name=objcopy)
MACHINE := $(firstword $(subst -, ,$(shell $(CC) -dumpmachine 2>/dev/null)))

variant_check := -DEMBC_FAULTS
variant_asan := -DEMBC_FAULTS -O1 -fsanitize=address,undefined -fno-sanitize-recover=all \
	-fno-omit-frame-pointer
variant_tsan := -DEMBC_FAULTS -O1 -fsanitize=thread

# Results must not depend on where a compiler chooses to fuse a multiply and an add.
COMMON_FLAGS = -I. -D_GNU_SOURCE -pthread -fPIC -fvisibility=hidden -ffp-contract=off \
	-fno-math-errno $(WARNINGS) $(CPPFLAGS)
ALL_CFLAGS = -std=c17 $(COMMON_FLAGS) $(CFLAGS) $(variant_$(VARIANT)) $(FILE_FLAGS)
ALL_CXXFLAGS = -std=c++17 $(COMMON_FLAGS) -Wno-shadow $(CXXFLAGS) $(variant_$(VARIANT)) $(FILE_FLAGS)
ALL_LDFLAGS = -pthread $(variant_$(VARIANT)) $(LDFLAGS)
# Before glibc 2.34, these are not part of libc.
SYSTEM_LIBS := -ldl -lrt

objects = $(patsubst %,$(OBJ)/%.o,$(basename $(wildcard $(1))))

$(OBJ)/%.o: %.c $(TOOLCHAIN)
	@mkdir -p $(@D)
	$(CC) $(ALL_CFLAGS) -MMD -MP -c $< -o $@

$(OBJ)/%.o: %.cc $(TOOLCHAIN)
	@mkdir -p $(@D)
	$(CXX) $(ALL_CXXFLAGS) -MMD -MP -c $< -o $@

# What the daemon and the library both link.
SHARED_OBJECTS := $(call objects,protocol/*.c protocol/base/*.c)
ifneq ($(VARIANT),release)
SHARED_OBJECTS += $(call objects,tests/faults/*.c)
endif

# The daemon but for its main(), and what that links with. The build.mk files add to both.
CORE_OBJECTS := $(SHARED_OBJECTS)
CORE_LIBS := -lm $(SYSTEM_LIBS)

include $(wildcard kernels/build.mk kernels/cuda/build.mk storage/build.mk client/build.mk)
include daemon/build.mk tests/build.mk $(wildcard tests/*/build.mk configs/build.mk)

.PHONY: all clean
clean:
	rm -rf build dist

-include $(shell find $(OBJ) -name '*.d' 2>/dev/null)
