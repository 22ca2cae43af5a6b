#include "client/device.h"

#pragma GCC diagnostic ignored "-Wunused-parameter"

embc_status device_open(const uint8_t uuid[16], struct device_context **context,
                        embc_error *error) {
    return FAIL(error, EMBC_DEVICE, "this library cannot map device buffers");
}

void device_close(struct device_context *context) {}

int device_ordinal(const struct device_context *context) {
    return -1;
}

embc_status device_map(struct device_context *context, int descriptor, uint64_t bytes,
                       void **address, embc_error *error) {
    return FAIL(error, EMBC_DEVICE, "this library cannot map device buffers");
}

void device_unmap(struct device_context *context, void *address, uint64_t bytes) {}
