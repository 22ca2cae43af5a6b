#include "daemon/engine/handles.h"

#include "protocol/base/memory.h"

#include <assert.h>
#include <string.h>

embc_status handles_reserve(struct handles *handles, uint32_t limit, const char *what,
                            embc_error *error) {
    if (handles->count >= limit)
        return FAIL(error, EMBC_LIMIT, "this connection holds %u %s, which is the limit", limit,
                    what);
    if (handles->count < handles->capacity)
        return EMBC_OK;
    uint32_t capacity = 2 * handles->capacity + 8;
    struct handle *items = memory_resize(handles->items, capacity, sizeof *items);
    if (!items)
        return FAIL_NO_MEMORY(error, what);
    handles->items = items;
    handles->capacity = capacity;
    return EMBC_OK;
}

void handles_add(struct handles *handles, uint64_t id, void *object) {
    assert(handles->count < handles->capacity);
    handles->items[handles->count++] = (struct handle){id, object};
}

static struct handle *search(const struct handles *handles, uint64_t id) {
    for (uint32_t low = 0, high = handles->count; low < high;) {
        uint32_t middle = low + (high - low) / 2;
        if (handles->items[middle].id == id)
            return &handles->items[middle];
        if (handles->items[middle].id < id)
            low = middle + 1;
        else
            high = middle;
    }
    return NULL;
}

void *handles_find(const struct handles *handles, uint64_t id) {
    struct handle *handle = search(handles, id);
    return handle ? handle->object : NULL;
}

void *handles_remove(struct handles *handles, uint64_t id) {
    struct handle *handle = search(handles, id);
    if (!handle)
        return NULL;
    void *object = handle->object;
    handles->count--;
    memmove(handle, handle + 1,
            (size_t)(handles->items + handles->count - handle) * sizeof *handle);
    return object;
}

void *handles_pop(struct handles *handles) {
    return handles->count ? handles->items[--handles->count].object : NULL;
}
