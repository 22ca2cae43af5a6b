/* Starting and stopping storage, and what concerns all models. */
#include "storage/store.h"

#include "protocol/base/memory.h"
#include "protocol/base/util.h"
#include "storage/io/readahead.h"
#include "storage/sst/change_index.h"
#include "storage/sst/index_cache.h"

#include <assert.h>
#include <stdlib.h>
#include <string.h>

static embc_status start_thread(struct storage *storage, void *(*main)(void *), void *argument,
                                embc_error *error) {
    int number = pthread_create(&storage->threads[storage->thread_count], NULL, main, argument);
    if (number)
        return FAIL(error, EMBC_NO_MEMORY, "cannot start a thread: %s", strerror(number));
    storage->thread_count++;
    return EMBC_OK;
}

static embc_status start(struct storage *storage, embc_error *error) {
    TRY(directory_open(&storage->directory, storage->options.path, error));
    TRY(io_create(storage->directory.path, &storage->io, error));
    storage->free_bytes = disk_space(storage->directory.path).free_bytes;
    storage->indexes = index_cache_create(storage->options.index_bytes);
    if (!storage->indexes)
        return FAIL_NO_MEMORY(error, "storage.index_size");
    storage->buffer = writeback_create(storage->options.write_buffer_bytes);
    if (!storage->buffer)
        return FAIL_NO_MEMORY(error, "storage.write_buffer_size");
    TRY(start_thread(storage, batch_writer_main, storage, error));
    TRY(start_thread(storage, janitor_main, storage, error));
    for (enum compaction_kind kind = 0; kind < COMPACTION_KINDS; kind++) {
        storage->compactors[kind] = (struct compactor){storage, kind};
        TRY(start_thread(storage, compactor_main, &storage->compactors[kind], error));
    }
    return readers_start(storage, error);
}

embc_status storage_open(const struct storage_options *options, struct storage **out,
                         embc_error *error) {
    struct storage *storage = memory_new(1, sizeof *storage);
    if (!storage)
        return FAIL_NO_MEMORY(error, "storage");
    storage->options = *options;
    storage->ballast = -1;
    pthread_mutex_init(&storage->sample_lock, NULL);
    TAILQ_INIT(&storage->stores);
    pthread_mutex_init(&storage->lock, NULL);
    pthread_condattr_t monotonic;
    pthread_condattr_init(&monotonic);
    pthread_condattr_setclock(&monotonic, CLOCK_MONOTONIC);
    pthread_cond_init(&storage->changed, &monotonic);
    pthread_condattr_destroy(&monotonic);
    embc_status status = start(storage, error);
    if (status == EMBC_OK)
        *out = storage;
    else
        storage_close(storage);
    return status;
}

void storage_close(struct storage *storage) {
    if (!storage)
        return;
    pthread_mutex_lock(&storage->lock);
    assert(TAILQ_EMPTY(&storage->stores));
    storage->stopping = true;
    storage_announce(storage);
    pthread_mutex_unlock(&storage->lock);
    for (unsigned i = 0; i < storage->thread_count; i++)
        pthread_join(storage->threads[i], NULL);
    readers_stop(storage->readers);
    writeback_destroy(storage->buffer);
    index_cache_destroy(storage->indexes);
    io_destroy(storage->io);
    janitor_drop_ballast(storage);
    directory_close(&storage->directory);
    pthread_cond_destroy(&storage->changed);
    pthread_mutex_destroy(&storage->lock);
    pthread_mutex_destroy(&storage->sample_lock);
    free(storage);
}

void storage_set_limits(struct storage *storage, struct storage_limits limits) {
    pthread_mutex_lock(&storage->lock);
    storage->limits = limits;
    storage_announce(storage);
    pthread_mutex_unlock(&storage->lock);
    storage_wake_refused(storage);
}

uint64_t storage_memory_bound(const struct storage_options *options) {
    /* Each thread that writes has two chunks. A compaction has a block of each input, and an index
     * builder. */
    uint64_t compacting =
        (uint64_t)MOST_COMPACTED_ROWS * (INDEX_BUILDER_BYTES_PER_ROW + CHANGE_INDEX_BYTES_PER_ROW) +
        8 * MIB;
    uint64_t writing =
        (1 + COMPACTION_KINDS) * 2 * WRITE_CHUNK_BYTES + COMPACTION_KINDS * compacting;
    uint64_t reading = MOST_READERS * 2 * MIB + READAHEAD_BUDGET_BYTES;
    return writeback_memory_bound(options->write_buffer_bytes) + options->index_bytes + writing +
           reading;
}

embc_status storage_list_models(struct storage *storage, embc_model_info **models, uint32_t *count,
                                embc_error *error) {
    return directory_list_models(&storage->directory, models, count, error);
}

embc_status storage_drop_model(struct storage *storage, const char *name, embc_error *error) {
    return directory_drop_model(&storage->directory, name, error);
}

struct storage_stats storage_stats(struct storage *storage) {
    struct io_counts counts = io_counts(storage->io);
    return (struct storage_stats){.buffered_bytes = writeback_used_bytes(storage->buffer),
                                  .index_bytes = index_cache_used_bytes(storage->indexes),
                                  .disk_free_bytes = storage->free_bytes,
                                  .disk_read_bytes = counts.read_bytes,
                                  .disk_written_bytes = counts.written_bytes,
                                  .ring_reads = counts.ring_reads,
                                  .ring_writes = counts.ring_writes,
                                  .io_uring = io_has_rings(storage->io),
                                  .direct_io = io_is_direct(storage->io)};
}
