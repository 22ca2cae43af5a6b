/* The inner loops for AVX2. kernels/build.mk has the flags. */
#include "kernels/cpu/gather.h"
#include "kernels/cpu/initialize.h"
#include "kernels/cpu/update.h"

const struct cpu_routines avx2_routines = {gather, largest_bits, measure, update, initialize};
