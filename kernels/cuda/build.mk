CORE_OBJECTS += $(call objects,kernels/cuda/absent.c)
