CORE_OBJECTS += $(call objects,kernels/*.c kernels/cpu/*.c)

# Only these two files may use the wider instructions, and they run only where the CPU has them.
ifneq ($(filter x86_64-%,$(shell $(CC) -dumpmachine 2>/dev/null)),)
$(OBJ)/kernels/cpu/avx512.o $(OBJ)/kernels/cpu/avx2.o: FILE_FLAGS += -fno-trapping-math
$(OBJ)/kernels/cpu/avx512.o: FILE_FLAGS += -mavx512f -mavx512bw -mavx512vl
$(OBJ)/kernels/cpu/avx2.o: FILE_FLAGS += -mavx2 -mf16c
endif
