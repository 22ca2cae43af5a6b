/* Stands in for the CUDA back end in a build that found no CUDA toolkit. */
#include "kernels/backend.h"

embc_status cuda_backend_create(int ordinal, const struct backend_options *options,
                                struct backend **backend, embc_error *error) {
    (void)ordinal;
    (void)options;
    (void)backend;
    return FAIL(error, EMBC_DEVICE, "this embcached was built without CUDA: nvcc was not found");
}
