#include "client/lib/device.h"

#include "client/lib/device_driver.h"
#include "protocol/base/memory.h"
#include "protocol/base/util.h"

#include <dlfcn.h>
#include <pthread.h>
#include <stdlib.h>
#include <string.h>

struct device_context {
    struct driver driver;
    int ordinal;
    int device;
    pthread_mutex_t lock; /* for `primary` */
    void *primary;        /* the context that the CUDA runtime, and so PyTorch, uses; or NULL */
};

/* The driver is never unloaded: it has threads of its own. */
static embc_status load_driver(struct driver *d, embc_error *error) {
    const struct {
        const char *name;
        void *target;
    } calls[] = {
        {"cuInit", &d->init},
        {"cuGetErrorString", &d->error_text},
        {"cuDeviceGetCount", &d->count_devices},
        {"cuDeviceGet", &d->get_device},
        {"cuDeviceGetUuid_v2", &d->get_uuid},
        {"cuDevicePrimaryCtxRetain", &d->retain_context},
        {"cuDevicePrimaryCtxRelease_v2", &d->release_context},
        {"cuCtxPushCurrent_v2", &d->push_context},
        {"cuCtxPopCurrent_v2", &d->pop_context},
        {"cuCtxSynchronize", &d->synchronize},
        {"cuMemImportFromShareableHandle", &d->import_handle},
        {"cuMemRelease", &d->release_handle},
        {"cuMemAddressReserve", &d->reserve},
        {"cuMemAddressFree", &d->free_reservation},
        {"cuMemMap", &d->map},
        {"cuMemUnmap", &d->unmap},
        {"cuMemSetAccess", &d->set_access},
    };
    void *library = dlopen("libcuda.so.1", RTLD_NOW | RTLD_LOCAL);
    if (!library)
        return FAIL(error, EMBC_DEVICE, "cannot load the NVIDIA driver: %s", dlerror());
    for (size_t i = 0; i < COUNT_OF(calls); i++) {
        void *function = dlsym(library, calls[i].name);
        if (!function)
            return FAIL(error, EMBC_DEVICE, "the NVIDIA driver is too old: it lacks %s",
                        calls[i].name);
        memcpy(calls[i].target, &function, sizeof function);
    }
    return EMBC_OK;
}

static embc_status check(const struct driver *driver, int result, const char *action,
                         embc_error *error) {
    if (!result)
        return EMBC_OK;
    const char *text = NULL;
    driver->error_text(result, &text);
    return FAIL(error, result == DRIVER_OUT_OF_MEMORY ? EMBC_NO_MEMORY : EMBC_DEVICE,
                "cannot %s: %s", action, text ? text : "an unknown CUDA error");
}

/* Ordinals differ from process to process, with CUDA_VISIBLE_DEVICES and in containers. */
static embc_status find_device(struct device_context *c, const uint8_t uuid[16],
                               embc_error *error) {
    const struct driver *d = &c->driver;
    int count = 0;
    TRY(check(d, d->init(0), "start CUDA in this process", error));
    TRY(check(d, d->count_devices(&count), "count the GPUs", error));
    for (c->ordinal = 0; c->ordinal < count; c->ordinal++) {
        uint8_t found[16];
        if (!d->get_device(&c->device, c->ordinal) && !d->get_uuid(found, c->device) &&
            memcmp(found, uuid, sizeof found) == 0)
            return EMBC_OK;
    }
    return FAIL(error, EMBC_DEVICE, "the daemon's GPU is not among the %d that this process sees",
                count);
}

embc_status device_open(const uint8_t uuid[16], struct device_context **context,
                        embc_error *error) {
    struct device_context found = {0};
    TRY(load_driver(&found.driver, error));
    TRY(find_device(&found, uuid, error));
    *context = memory_new(1, sizeof found);
    if (!*context)
        return FAIL_NO_MEMORY(error, "a GPU's handle");
    **context = found;
    pthread_mutex_init(&(*context)->lock, NULL);
    return EMBC_OK;
}

void device_close(struct device_context *context) {
    if (context->primary)
        context->driver.release_context(context->device);
    pthread_mutex_destroy(&context->lock);
    free(context);
}

int device_ordinal(const struct device_context *context) {
    return context->ordinal;
}

static int enter(struct device_context *c) {
    pthread_mutex_lock(&c->lock);
    void *primary = c->primary;
    int result = primary ? 0 : c->driver.retain_context(&primary, c->device);
    if (!result)
        c->primary = primary;
    pthread_mutex_unlock(&c->lock);
    return result ? result : c->driver.push_context(primary);
}

static void leave(const struct device_context *c) {
    void *popped;
    c->driver.pop_context(&popped);
}

static int map_handle(const struct device_context *c, uint64_t handle, uint64_t bytes,
                      uint64_t *address) {
    const struct driver *d = &c->driver;
    struct driver_access access = {DRIVER_LOCATION_IS_DEVICE, c->ordinal, DRIVER_READ_WRITE};
    int result = d->reserve(address, bytes, 0, 0, 0);
    if (result)
        return result;
    result = d->map(*address, bytes, 0, handle, 0);
    if (!result) {
        result = d->set_access(*address, bytes, &access, 1);
        if (result)
            d->unmap(*address, bytes);
    }
    if (result)
        d->free_reservation(*address, bytes);
    return result;
}

embc_status device_map(struct device_context *context, int descriptor, uint64_t bytes,
                       void **address, embc_error *error) {
    const struct driver *d = &context->driver;
    TRY(check(d, enter(context), "open the daemon's GPU", error));
    uint64_t handle, mapped = 0;
    /* The descriptor goes as the pointer's value. The mapping alone keeps the memory alive. */
    int result =
        d->import_handle(&handle, (void *)(uintptr_t)descriptor, DRIVER_HANDLE_IS_DESCRIPTOR);
    if (!result) {
        result = map_handle(context, handle, bytes, &mapped);
        d->release_handle(handle);
    }
    leave(context);
    TRY(check(d, result, "map a device buffer", error));
    *address = (void *)(uintptr_t)mapped;
    return EMBC_OK;
}

void device_unmap(struct device_context *context, void *address, uint64_t bytes) {
    const struct driver *d = &context->driver;
    if (enter(context)) /* the process is exiting, and the driver has gone first */
        return;
    d->synchronize();
    d->unmap((uintptr_t)address, bytes);
    d->free_reservation((uintptr_t)address, bytes);
    leave(context);
}
