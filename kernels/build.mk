CORE_OBJECTS += $(call objects,kernels/*.c kernels/cpu/*.c)
