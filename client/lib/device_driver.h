/* The little of libcuda.so.1's binary interface that the library uses, so that building it needs no
 * toolkit. A test holds these declarations to cuda.h. Every call gives 0 on success. */
#ifndef EMBC_CLIENT_DEVICE_DRIVER_H
#define EMBC_CLIENT_DEVICE_DRIVER_H

#include <stddef.h>
#include <stdint.h>

enum {
    DRIVER_OUT_OF_MEMORY = 2,
    DRIVER_HANDLE_IS_DESCRIPTOR = 1,
    DRIVER_LOCATION_IS_DEVICE = 1,
    DRIVER_READ_WRITE = 3,
};

struct driver_access {
    int location_type;
    int ordinal;
    int flags;
};

struct driver {
    int (*init)(unsigned flags);
    int (*error_text)(int result, const char **text);
    int (*count_devices)(int *count);
    int (*get_device)(int *device, int ordinal);
    int (*get_uuid)(uint8_t uuid[16], int device);
    int (*retain_context)(void **context, int device);
    int (*release_context)(int device);
    int (*push_context)(void *context);
    int (*pop_context)(void **context);
    int (*synchronize)(void);
    int (*import_handle)(uint64_t *handle, void *descriptor, int type);
    int (*release_handle)(uint64_t handle);
    int (*reserve)(uint64_t *address, size_t bytes, size_t alignment, uint64_t hint,
                   uint64_t flags);
    int (*free_reservation)(uint64_t address, size_t bytes);
    int (*map)(uint64_t address, size_t bytes, size_t offset, uint64_t handle, uint64_t flags);
    int (*unmap)(uint64_t address, size_t bytes);
    int (*set_access)(uint64_t address, size_t bytes, const struct driver_access *, size_t count);
};

#endif
