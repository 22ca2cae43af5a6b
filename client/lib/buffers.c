#include "client/lib/client.h"
#include "client/lib/device.h"
#include "protocol/base/util.h"

#include <stdlib.h>
#include <string.h>
#include <sys/mman.h>
#include <unistd.h>

#define BUFFER_UNIT_BYTES (64 * KIB)
#define MAX_GROWTH_BYTES (32 * MIB) /* the most that the pool grows by ahead of need */
#define MAX_BLOCK_BYTES (UINT64_C(1) << 46)
#define CHUNK_BYTES (4 * MIB)

struct shared_block {
    size_t offset;
    size_t bytes;
    uint32_t references; /* its owner, and each call that holds it */
    unsigned fork_count; /* when it was made */
};

struct mapped_buffer {
    char *base;
    size_t bytes;
    uint32_t id; /* 0 once detached */
    bool on_device;
    bool retired; /* a forked child may still read blocks that we freed, so none is reused */
    size_t holds;
    size_t used_bytes;
    struct shared_block *blocks; /* by offset */
    size_t block_count;
    size_t block_capacity;
};

/* The position after the last buffer that starts at or before `address`. */
static size_t buffer_rank(const struct buffers *buffers, const void *address) {
    size_t low = 0;
    for (size_t high = buffers->count; low < high;) {
        size_t middle = (low + high) / 2;
        if ((uintptr_t)buffers->items[middle]->base <= (uintptr_t)address)
            low = middle + 1;
        else
            high = middle;
    }
    return low;
}

/* The block that `address` lies in, or NULL. */
static struct shared_block *find_block(const struct buffers *buffers, const void *address,
                                       struct mapped_buffer **found) {
    size_t rank = buffer_rank(buffers, address);
    if (!rank)
        return NULL;
    struct mapped_buffer *buffer = *found = buffers->items[rank - 1];
    size_t offset = (uintptr_t)address - (uintptr_t)buffer->base;
    for (size_t low = 0, high = buffer->block_count; low < high;) {
        size_t middle = (low + high) / 2;
        struct shared_block *block = &buffer->blocks[middle];
        if (offset < block->offset)
            high = middle;
        else if (offset >= block->offset + block->bytes)
            low = middle + 1;
        else
            return block;
    }
    return NULL;
}

static void unmap(struct buffers *buffers, struct mapped_buffer *buffer) {
    if (buffer->on_device)
        device_unmap(buffers->device, buffer->base, buffer->bytes);
    else
        munmap(buffer->base, buffer->bytes);
    free(buffer->blocks);
}

static void remove_if_unused(struct buffers *buffers, struct mapped_buffer *buffer) {
    if (buffer->id || buffer->block_count)
        return;
    size_t rank = buffer_rank(buffers, buffer->base);
    memmove(buffers->items + rank - 1, buffers->items + rank,
            (buffers->count-- - rank) * sizeof *buffers->items);
    unmap(buffers, buffer);
    free(buffer);
}

/* Device memory in use stays attached while the connection lives, as we cannot copy from it. */
static bool can_detach(const embc_client *client, const struct mapped_buffer *buffer) {
    return buffer->id && !buffer->holds &&
           (!buffer->on_device || !buffer->block_count || client->channel.death.status);
}

static void detach_locked(embc_client *client, struct mapped_buffer *buffer) {
    channel_post_locked(client, MESSAGE_DESTROY_BUFFER, buffer->id);
    buffer->id = 0;
    if (!buffer->on_device)
        client->buffers.attached_bytes -= buffer->bytes;
    remove_if_unused(&client->buffers, buffer);
}

bool buffers_shed_locked(embc_client *client) {
    bool any = false;
    for (size_t i = client->buffers.count; i-- > 0;) {
        if (can_detach(client, client->buffers.items[i])) {
            detach_locked(client, client->buffers.items[i]);
            any = true;
        }
    }
    return any;
}

bool buffers_shed(embc_client *client) {
    if (client_lock(client, NULL))
        return false;
    bool any = buffers_shed_locked(client);
    client_unlock(client);
    return any;
}

/* What one connection keeps attached: enough for a few steps, and room for the others. */
static uint64_t budget_bytes(const struct buffers *buffers) {
    return max_u64(buffers->daemon_bytes / 8,
                   min_u64(buffers->daemon_bytes / 2, 6 * buffers->largest_block_bytes));
}

/* Empty buffers go first; then the newest, since arrays that serve every step are made early. */
static void make_room_locked(embc_client *client, size_t bytes) {
    struct buffers *buffers = &client->buffers;
    while (buffers->attached_bytes + bytes > budget_bytes(buffers)) {
        struct mapped_buffer *victim = NULL;
        for (size_t i = 0; i < buffers->count && !(victim && !victim->block_count); i++) {
            struct mapped_buffer *buffer = buffers->items[i];
            if (!buffer->on_device && can_detach(client, buffer) &&
                (!victim || !buffer->block_count || buffer->id > victim->id))
                victim = buffer;
        }
        if (!victim)
            return;
        detach_locked(client, victim);
    }
}

/* Makes a block in the first gap that fits. */
static void *carve(struct mapped_buffer *buffer, size_t bytes) {
    size_t offset = 0, position = 0;
    for (; position < buffer->block_count; position++) {
        const struct shared_block *block = &buffer->blocks[position];
        if (block->offset - offset >= bytes)
            break;
        offset = block->offset + block->bytes;
    }
    if (buffer->bytes - offset < bytes)
        return NULL;
    if (buffer->block_count == buffer->block_capacity) {
        size_t capacity = 2 * buffer->block_capacity + 8;
        struct shared_block *blocks = reallocarray(buffer->blocks, capacity, sizeof *blocks);
        if (!blocks)
            return NULL;
        buffer->blocks = blocks;
        buffer->block_capacity = capacity;
    }
    memmove(buffer->blocks + position + 1, buffer->blocks + position,
            (buffer->block_count++ - position) * sizeof *buffer->blocks);
    buffer->blocks[position] = (struct shared_block){offset, bytes, 1, fork_count()};
    buffer->used_bytes += bytes;
    return buffer->base + offset;
}

static void *carve_anywhere(struct buffers *buffers, size_t bytes, bool on_device) {
    for (size_t i = buffers->count; i-- > 0;) {
        struct mapped_buffer *buffer = buffers->items[i];
        if (!buffer->id || buffer->retired || buffer->on_device != on_device ||
            buffer->bytes - buffer->used_bytes < bytes)
            continue;
        void *block = carve(buffer, bytes);
        if (block)
            return block;
    }
    return NULL;
}

static void drop_locked(embc_client *client, void *address, bool held) {
    struct mapped_buffer *buffer;
    struct shared_block *block = find_block(&client->buffers, address, &buffer);
    if (!block)
        return;
    buffer->holds -= held;
    if (--block->references == 0) {
        buffer->retired |= block->fork_count != fork_count() && !buffer->on_device;
        buffer->used_bytes -= block->bytes;
        struct shared_block *end = buffer->blocks + buffer->block_count--;
        memmove(block, block + 1, (size_t)(end - block - 1) * sizeof *block);
    }
    bool useless = client->channel.death.status || (buffer->retired && !buffer->block_count);
    if (useless && can_detach(client, buffer))
        detach_locked(client, buffer);
    else
        remove_if_unused(&client->buffers, buffer);
}

void buffers_free_locked(embc_client *client, void *block) {
    if (block)
        drop_locked(client, block, false);
}

void buffers_free(embc_client *client, void *block) {
    if (!block || client->inherited)
        return;
    pthread_mutex_lock(&client->mutex);
    buffers_free_locked(client, block);
    pthread_mutex_unlock(&client->mutex);
}

void buffers_let_go_locked(embc_client *client, struct call *call) {
    while (call->hold_count)
        drop_locked(client, call->holds[--call->hold_count], true);
}

/* Takes over a mapped buffer, and makes its first block. */
static embc_status adopt_locked(embc_client *client, struct mapped_buffer *mapped, size_t bytes,
                                void **block, embc_error *error) {
    struct buffers *buffers = &client->buffers;
    struct mapped_buffer **items = reallocarray(buffers->items, buffers->count + 1, sizeof *items);
    if (items)
        buffers->items = items;
    struct mapped_buffer *buffer =
        items && (*block = carve(mapped, bytes)) ? malloc(sizeof *buffer) : NULL;
    if (!buffer) {
        if (mapped->id)
            channel_post_locked(client, MESSAGE_DESTROY_BUFFER, mapped->id);
        unmap(buffers, mapped);
        *block = NULL;
        return FAIL_NO_MEMORY(error, "a shared buffer");
    }
    *buffer = *mapped;
    size_t rank = buffer_rank(buffers, buffer->base);
    memmove(items + rank + 1, items + rank, (buffers->count++ - rank) * sizeof *items);
    items[rank] = buffer;
    if (buffer->id && !buffer->on_device)
        buffers->attached_bytes += buffer->bytes;
    return EMBC_OK;
}

static embc_status map(embc_client *client, int descriptor, struct mapped_buffer *buffer,
                       embc_error *error) {
    if (descriptor < 0)
        return FAIL(error, EMBC_LIMIT, "this process has too many open files for a shared buffer");
    void *base;
    if (buffer->on_device) {
        TRY(device_map(client->buffers.device, descriptor, buffer->bytes, &base, error));
    } else {
        /* Touched here first, the pages count against this process's memory limit. */
        base = mmap(NULL, buffer->bytes, PROT_READ | PROT_WRITE, MAP_SHARED | MAP_POPULATE,
                    descriptor, 0);
        if (base == MAP_FAILED)
            return FAIL(error, EMBC_NO_MEMORY, "cannot map %s: %m", size_text(buffer->bytes).text);
    }
    buffer->base = base;
    return EMBC_OK;
}

/* Asks the daemon for a buffer of at least buffer->bytes, and maps it. */
static embc_status create(embc_client *client, struct mapped_buffer *buffer, embc_error *error) {
    struct request request = {.type = MESSAGE_CREATE_BUFFER,
                              .create_buffer = {buffer->bytes, buffer->on_device}};
    struct call call = {0};
    embc_status status = call_run(client, &call, &request, error);
    if (!status) {
        buffer->id = call.reply.buffer.id;
        buffer->bytes = call.reply.buffer.bytes;
        status = map(client, call.descriptor, buffer, error);
        if (call.descriptor >= 0)
            close(call.descriptor);
        if (status)
            channel_post(client, MESSAGE_DESTROY_BUFFER, buffer->id);
    }
    call_end(client, &call);
    return status;
}

/* Makes a block in an attached buffer. It may drop the lock meanwhile. */
static embc_status allocate_locked(embc_client *client, size_t bytes, bool on_device, void **block,
                                   embc_error *error) {
    struct buffers *buffers = &client->buffers;
    if (bytes > MAX_BLOCK_BYTES)
        return FAIL(error, EMBC_NO_MEMORY, "no buffer can have %zu bytes", bytes);
    bytes = round_up(max_u64(bytes, 1), on_device ? DEVICE_BLOCK_ALIGNMENT : BLOCK_ALIGNMENT);
    if ((*block = carve_anywhere(buffers, bytes, on_device)))
        return EMBC_OK;
    /* Batches vary, so leave some slack; and double the pool, so that buffers stay few. */
    uint64_t growth =
        min_u64(min_u64(buffers->attached_bytes, MAX_GROWTH_BYTES), buffers->daemon_bytes / 32);
    struct mapped_buffer buffer = {
        .bytes = round_up(max_u64(bytes + bytes / 8, growth), BUFFER_UNIT_BYTES),
        .on_device = on_device};
    if (!on_device) {
        if (bytes <= buffers->daemon_bytes)
            buffers->largest_block_bytes = max_u64(buffers->largest_block_bytes, bytes);
        if (buffer.bytes <= buffers->daemon_bytes)
            make_room_locked(client, buffer.bytes);
    }
    client_unlock(client);
    embc_status status = create(client, &buffer, error);
    if (status == EMBC_LIMIT || status == EMBC_NO_MEMORY) {
        if (on_device || bytes <= buffers->daemon_bytes)
            buffers_shed(client);
        buffer = (struct mapped_buffer){.bytes = bytes, .on_device = on_device};
        status = create(client, &buffer, error);
    }
    pthread_mutex_lock(&client->mutex);
    return status ? status : adopt_locked(client, &buffer, bytes, block, error);
}

static embc_status hold_locked(struct call *call, struct mapped_buffer *buffer,
                               struct shared_block *block, embc_error *error) {
    void *address = buffer->base + block->offset;
    if (call->hold_count && call->holds[call->hold_count - 1] == address)
        return EMBC_OK;
    if (call->hold_count == call->hold_capacity) {
        size_t capacity = 2 * call->hold_capacity + 8;
        void **holds = reallocarray(call->holds, capacity, sizeof *holds);
        if (!holds)
            return FAIL_NO_MEMORY(error, "a request");
        call->holds = holds;
        call->hold_capacity = capacity;
    }
    call->holds[call->hold_count++] = address;
    block->references++;
    buffer->holds++;
    return EMBC_OK;
}

/* Names the parcel where it lies. Its extent stays none if that is not in shared memory. */
static embc_status share_locked(embc_client *client, struct call *call, const struct parcel *parcel,
                                embc_error *error) {
    struct mapped_buffer *buffer;
    struct shared_block *block =
        parcel->bytes ? find_block(&client->buffers, parcel->array, &buffer) : NULL;
    *parcel->extent = (struct extent){0};
    if (!block)
        return EMBC_OK;
    size_t offset = (size_t)((const char *)parcel->array - buffer->base);
    if (parcel->bytes > block->offset + block->bytes - offset)
        return FAIL(error, EMBC_INVALID, "an array of %zu bytes runs past its shared memory's end",
                    parcel->bytes);
    if (buffer->on_device && !parcel->device_allowed)
        return FAIL(error, EMBC_INVALID, "only outputs and gradients can be in device memory");
    if (!buffer->id)
        return EMBC_OK;
    *parcel->extent = (struct extent){buffer->id, offset};
    return hold_locked(call, buffer, block, error);
}

static embc_status place_locked(embc_client *client, struct call *call, struct parcel *parcels,
                                size_t count, void **block, embc_error *error) {
    size_t bytes = 0;
    bool all_shared = true;
    for (struct parcel *parcel = parcels; parcel < parcels + count; parcel++) {
        parcel->staged = NULL;
        TRY(share_locked(client, call, parcel, error));
        if (!parcel->extent->buffer) {
            bytes += round_up(parcel->bytes, BLOCK_ALIGNMENT);
            all_shared = false;
        }
    }
    if (all_shared)
        return EMBC_OK;
    struct extent next;
    TRY(allocate_locked(client, bytes, false, block, error));
    TRY(share_locked(client, call, &(struct parcel){.array = *block, .bytes = 1, .extent = &next},
                     error));
    char *place = *block;
    for (struct parcel *parcel = parcels; parcel < parcels + count; parcel++) {
        if (parcel->extent->buffer)
            continue;
        *parcel->extent = next;
        parcel->staged = place;
        next.offset += round_up(parcel->bytes, BLOCK_ALIGNMENT);
        place += round_up(parcel->bytes, BLOCK_ALIGNMENT);
    }
    return EMBC_OK;
}

embc_status buffers_place(embc_client *client, struct call *call, struct parcel *parcels,
                          size_t count, void **block, embc_error *error) {
    TRY(client_lock(client, error));
    embc_status status = place_locked(client, call, parcels, count, block, error);
    client_unlock(client);
    for (const struct parcel *parcel = parcels; !status && parcel < parcels + count; parcel++)
        if (parcel->staged && parcel->bytes && !parcel->is_output)
            memcpy(parcel->staged, parcel->array, parcel->bytes);
    return status;
}

size_t buffers_chunk_rows(const embc_client *client, size_t row_bytes) {
    return max_u64(1, min_u64(CHUNK_BYTES, client->buffers.daemon_bytes / 16) / row_bytes);
}

void buffers_destroy(struct buffers *buffers) {
    for (size_t i = 0; i < buffers->count; i++) {
        unmap(buffers, buffers->items[i]);
        free(buffers->items[i]);
    }
    free(buffers->items);
    if (buffers->device)
        device_close(buffers->device);
}

static embc_status allocate_private_locked(embc_client *client, size_t bytes, void **block,
                                           embc_error *error) {
    struct mapped_buffer buffer = {.bytes = round_up(max_u64(bytes, 1), BLOCK_ALIGNMENT)};
    buffer.base =
        mmap(NULL, buffer.bytes, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
    if (buffer.base == MAP_FAILED)
        return FAIL(error, EMBC_NO_MEMORY, "cannot allocate %s: %m", size_text(bytes).text);
    return adopt_locked(client, &buffer, buffer.bytes, block, error);
}

embc_status embc_alloc(embc_client *client, size_t bytes, void **memory, embc_error *error) {
    *memory = NULL;
    TRY(client_lock(client, error));
    embc_status status = allocate_locked(client, bytes, false, memory, error);
    if (status == EMBC_LIMIT && !client->channel.death.status)
        status = allocate_private_locked(client, bytes, memory, error);
    client_unlock(client);
    if (!status)
        client_retain(client);
    return status;
}

embc_status embc_device_ordinal(embc_client *client, int *ordinal, embc_error *error) {
    struct device_context **device = &client->buffers.device;
    TRY(client_lock(client, error));
    embc_status status = EMBC_OK;
    if (!client->daemon.device_buffers)
        status =
            FAIL(error, EMBC_DEVICE, "the daemon has no device buffers to share; it runs on %s",
                 client->daemon.device);
    else if (!*device)
        status = device_open(client->daemon.gpu_uuid, device, error);
    if (!status)
        *ordinal = device_ordinal(*device);
    client_unlock(client);
    return status;
}

embc_status embc_alloc_device(embc_client *client, size_t bytes, void **memory, embc_error *error) {
    int ordinal;
    *memory = NULL;
    TRY(embc_device_ordinal(client, &ordinal, error));
    TRY(client_lock(client, error));
    embc_status status = allocate_locked(client, bytes, true, memory, error);
    client_unlock(client);
    if (!status)
        client_retain(client);
    return status;
}

void embc_free(embc_client *client, void *memory) {
    if (!memory)
        return;
    buffers_free(client, memory);
    client_release(client);
}
