#include "daemon/engine/buffers.h"

#include "daemon/engine/plans.h"
#include "daemon/engine/state.h"
#include "protocol/base/memory.h"
#include "protocol/limits.h"

#include <inttypes.h>
#include <stdlib.h>
#include <string.h>

/* Each buffer is a mapping, and a process may have only so many: tiny ones are charged more. */
enum { MOST_BUFFERS_IN_ALL = 16384 };

struct shared_buffer {
    struct buffer buffer;
    uint64_t charged_bytes;
};

static void free_buffer(struct connection *connection, struct shared_buffer *shared) {
    struct backend *backend = connection->engine->backend;
    if (shared->buffer.bytes)
        backend->ops->destroy_buffer(backend, &shared->buffer);
    budget_give(&connection->served->account, shared->charged_bytes);
    free(shared);
}

static embc_status charge(struct connection *connection, struct shared_buffer *shared,
                          uint64_t bytes, embc_error *error) {
    bytes = max_u64(bytes, connection->engine->budget.limit / MOST_BUFFERS_IN_ALL);
    if (bytes <= shared->charged_bytes)
        return EMBC_OK;
    TRY(budget_take(&connection->served->account, bytes - shared->charged_bytes, false,
                    "this buffer", error));
    shared->charged_bytes = bytes;
    return EMBC_OK;
}

static embc_status make_buffer(struct connection *connection, struct shared_buffer *shared,
                               enum buffer_kind kind, uint64_t bytes, embc_error *error) {
    struct backend *backend = connection->engine->backend;
    struct buffer made;
    TRY(charge(connection, shared, bytes, error));
    embc_status status;
    do
        status = backend->ops->create_buffer(backend, kind, bytes, &made, error);
    while ((status == EMBC_LIMIT || status == EMBC_NO_MEMORY) && kind == BUFFER_DEVICE &&
           device_shed(connection->engine));
    TRY(status);
    shared->buffer = made;
    return charge(connection, shared, made.bytes, error);
}

embc_status buffers_create(struct connection *connection, enum buffer_kind kind, uint64_t bytes,
                           struct reply *reply, int *descriptor, embc_error *error) {
    TRY(handles_reserve(&connection->buffers, MAX_BUFFERS, "buffers", error));
    if (connection->last_buffer == UINT32_MAX)
        return FAIL(error, EMBC_LIMIT, "this connection has used up its buffer ids");
    struct shared_buffer *shared = memory_new(1, sizeof *shared);
    if (!shared)
        return FAIL_NO_MEMORY(error, "a buffer");
    embc_status status = make_buffer(connection, shared, kind, bytes, error);
    if (status != EMBC_OK) {
        free_buffer(connection, shared);
        return status;
    }
    handles_add(&connection->buffers, ++connection->last_buffer, shared);
    reply->buffer.id = connection->last_buffer;
    reply->buffer.bytes = shared->buffer.bytes;
    *descriptor = shared->buffer.descriptor;
    shared->buffer.descriptor = -1;
    return EMBC_OK;
}

embc_status buffers_destroy(struct connection *connection, uint64_t id, embc_error *error) {
    struct shared_buffer *shared = handles_remove(&connection->buffers, id);
    if (!shared)
        return FAIL(error, EMBC_NOT_FOUND, "this connection has no buffer %" PRIu64, id);
    free_buffer(connection, shared);
    return EMBC_OK;
}

void buffers_destroy_all(struct connection *connection) {
    for (struct shared_buffer *shared; (shared = handles_pop(&connection->buffers));)
        free_buffer(connection, shared);
}

uint64_t buffers_charged_bytes(const struct connection *connection) {
    uint64_t bytes = 0;
    for (uint32_t i = 0; i < connection->buffers.count; i++)
        bytes += ((const struct shared_buffer *)connection->buffers.items[i].object)->charged_bytes;
    return bytes;
}

static embc_status find_array(const struct connection *connection, struct extent extent,
                              uint64_t bytes, const char *name, struct buffer **buffer,
                              embc_error *error) {
    *buffer = NULL;
    if (!extent.buffer || !bytes)
        return EMBC_OK;
    struct shared_buffer *shared = handles_find(&connection->buffers, extent.buffer);
    if (!shared)
        return FAIL(error, EMBC_NOT_FOUND, "%s: this connection has no buffer %u", name,
                    extent.buffer);
    if (extent.offset + bytes > shared->buffer.bytes)
        return FAIL(error, EMBC_INVALID,
                    "%s: %" PRIu64 " bytes at offset %" PRIu64
                    " reach beyond buffer %u, which has %zu",
                    name, bytes, extent.offset, extent.buffer, shared->buffer.bytes);
    *buffer = &shared->buffer;
    return EMBC_OK;
}

embc_status buffers_span(const struct connection *connection, struct extent extent, uint64_t bytes,
                         const char *name, struct span *span, embc_error *error) {
    struct backend *backend = connection->engine->backend;
    struct buffer *buffer;
    TRY(find_array(connection, extent, bytes, name, &buffer, error));
    *span = (struct span){buffer, buffer ? extent.offset : 0};
    return buffer && backend->ops->pin_buffer ? backend->ops->pin_buffer(backend, buffer, error)
                                              : EMBC_OK;
}

embc_status buffers_array(const struct connection *connection, struct extent extent, uint64_t bytes,
                          const char *name, void *array, embc_error *error) {
    struct buffer *buffer;
    TRY(find_array(connection, extent, bytes, name, &buffer, error));
    if (buffer && !buffer->host)
        return FAIL(error, EMBC_INVALID, "%s must be in a host buffer, and buffer %u is on the GPU",
                    name, extent.buffer);
    char *start = buffer ? buffer->host + extent.offset : NULL;
    memcpy(array, &start, sizeof start);
    return EMBC_OK;
}
