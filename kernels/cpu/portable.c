/* The inner loops for any CPU. kernels/build.mk has the flags. */
#include "kernels/cpu/gather.h"
#include "kernels/cpu/update.h"

const struct cpu_routines portable_routines = {gather, largest_bits, measure, update,
                                               row_initialize};
