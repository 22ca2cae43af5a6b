/* The readers. One of them takes a part of a read, serves what the write-back buffer has, and
 * sorts the rest, so that neighbours share trips to the disk. Then all take slices of it to the
 * point reader. Stores take turns, a part or a slice at a time. */
#include "storage/store.h"

#include "protocol/base/memory.h"
#include "protocol/base/util.h"
#include "storage/sst/point_reader.h"

#include <stdlib.h>
#include <string.h>
#include <sys/sysinfo.h>

enum { PART_ROWS = 32768, ROWS_PER_LOCK = 64 };

/* It is kept in a read's private words, and guarded by the readers' lock. */
struct read_progress {
    struct store *store;
    uint32_t taken;      /* rows given to parts */
    uint32_t unfinished; /* rows */
    STAILQ_ENTRY(read_progress) queue;
} __attribute__((may_alias));
_Static_assert(sizeof(struct read_progress) <= sizeof((struct store_read){0}.private_words),
               "it fits");

struct read_part {
    struct read_progress *reading;
    const struct sortable_row *sorted;
    uint32_t count, taken, unfinished;
    STAILQ_ENTRY(read_part) queue;
    struct sortable_row rows[];
};

struct readers {
    pthread_mutex_t lock;
    pthread_cond_t work;
    STAILQ_HEAD(, read_queue) queues; /* that have work; the next to be served comes first */
    bool stopping;
    unsigned count;
    pthread_t threads[MOST_READERS];
};

static struct store_read *read_of(struct read_progress *reading) {
    return CONTAINER_OF(reading, struct store_read, private_words);
}

/* Lists a queue behind the others, if it has work and is not listed. */
static void await_turn(struct readers *readers, struct read_queue *queue) {
    if (queue->listed || (STAILQ_EMPTY(&queue->readings) && STAILQ_EMPTY(&queue->parts)))
        return;
    queue->listed = true;
    STAILQ_INSERT_TAIL(&readers->queues, queue, turn);
}

static void finish_rows(struct readers *readers, struct read_progress *reading, uint32_t count,
                        const embc_error *error) {
    struct store_read *read = read_of(reading);
    if (error->status != EMBC_OK && read->error.status == EMBC_OK)
        read->error = *error;
    reading->unfinished -= count;
    if (reading->unfinished)
        return;
    pthread_mutex_unlock(&readers->lock);
    read->done(read);
    pthread_mutex_lock(&readers->lock);
}

static struct read_part *make_part(struct read_progress *reading, uint32_t first, uint32_t count) {
    struct read_part *part = memory_resize(NULL, 1, sizeof *part + 2 * count * sizeof *part->rows);
    if (!part)
        return NULL;
    struct store *store = reading->store;
    struct storage *storage = store->storage;
    struct row_read *rows = read_of(reading)->rows;
    uint32_t missing = 0;
    for (uint32_t at = first, end = first + count; at < end;) {
        pthread_mutex_lock(&storage->lock);
        for (uint64_t stop = min_u64(at + ROWS_PER_LOCK, end); at < stop; at++)
            if (!writeback_get(storage->buffer, &store->backlog, &rows[at]))
                part->rows[missing++] = (struct sortable_row){rows[at].key, rows[at].table, at};
        pthread_mutex_unlock(&storage->lock);
    }
    part->reading = reading;
    part->sorted = sort_rows(part->rows, missing);
    part->count = part->unfinished = missing;
    part->taken = 0;
    return part;
}

static void take_part(struct readers *readers, struct read_queue *queue) {
    struct read_progress *reading = STAILQ_FIRST(&queue->readings);
    uint32_t first = reading->taken, total = read_of(reading)->count;
    uint32_t count = (uint32_t)min_u64(total - first, PART_ROWS);
    STAILQ_REMOVE_HEAD(&queue->readings, queue);
    reading->taken += count;
    if (reading->taken < total) /* behind the others, so that a long read does not hold them up */
        STAILQ_INSERT_TAIL(&queue->readings, reading, queue);
    await_turn(readers, queue);
    pthread_mutex_unlock(&readers->lock);
    struct read_part *part = make_part(reading, first, count);
    pthread_mutex_lock(&readers->lock);
    embc_error error = {0};
    if (!part) {
        (void)FAIL_NO_MEMORY(&error, "reading rows");
    } else if (part->count) {
        count -= part->count;
        STAILQ_INSERT_TAIL(&queue->parts, part, queue);
        await_turn(readers, queue);
    } else {
        free(part);
    }
    finish_rows(readers, reading, count, &error);
}

static void take_slice(struct readers *readers, struct read_queue *queue) {
    struct read_part *part = STAILQ_FIRST(&queue->parts);
    struct read_progress *reading = part->reading;
    const struct sortable_row *slice = part->sorted + part->taken;
    uint32_t count = (uint32_t)min_u64(part->count - part->taken, POINT_READ_ROWS);
    part->taken += count;
    if (part->taken == part->count)
        STAILQ_REMOVE_HEAD(&queue->parts, queue);
    await_turn(readers, queue);
    bool more = !STAILQ_EMPTY(&readers->queues);
    pthread_mutex_unlock(&readers->lock);
    if (more)
        pthread_cond_signal(&readers->work);

    struct row_read *rows = read_of(reading)->rows;
    embc_error error = {0};
    point_reader_read(reading->store->reader, slice, count, rows, &error);
    uint64_t found = 0;
    for (uint32_t i = 0; i < count; i++)
        found += rows[slice[i].place].found;
    reading->store->rows_read += found;

    pthread_mutex_lock(&readers->lock);
    part->unfinished -= count;
    if (!part->unfinished)
        free(part);
    finish_rows(readers, reading, count, &error);
}

static void *reader_main(void *argument) {
    struct readers *readers = argument;
    pthread_setname_np(pthread_self(), "embc-reader");
    pthread_mutex_lock(&readers->lock);
    while (!readers->stopping) {
        struct read_queue *queue = STAILQ_FIRST(&readers->queues);
        if (!queue) {
            pthread_cond_wait(&readers->work, &readers->lock);
            continue;
        }
        STAILQ_REMOVE_HEAD(&readers->queues, turn);
        queue->listed = false;
        if (STAILQ_EMPTY(&queue->parts))
            take_part(readers, queue);
        else
            take_slice(readers, queue);
    }
    pthread_mutex_unlock(&readers->lock);
    return NULL;
}

void store_read(struct store *store, struct store_read *read) {
    struct readers *readers = store->storage->readers;
    struct read_progress *reading = (struct read_progress *)read->private_words;
    *reading = (struct read_progress){.store = store, .unfinished = read->count};
    read->error.status = EMBC_OK;
    pthread_mutex_lock(&readers->lock);
    STAILQ_INSERT_TAIL(&store->reads.readings, reading, queue);
    await_turn(readers, &store->reads);
    pthread_mutex_unlock(&readers->lock);
    pthread_cond_signal(&readers->work);
}

embc_status readers_start(struct storage *storage, embc_error *error) {
    struct readers *readers = storage->readers = memory_new(1, sizeof *readers);
    if (!readers)
        return FAIL_NO_MEMORY(error, "storage");
    pthread_mutex_init(&readers->lock, NULL);
    pthread_cond_init(&readers->work, NULL);
    STAILQ_INIT(&readers->queues);
    /* With rings, two for each CPU keep it busy, and more would overfill the disk's queue. */
    uint64_t cpus = max_u64((uint64_t)get_nprocs(), 2);
    uint64_t wanted = io_has_rings(storage->io) ? min_u64(2 * cpus, MOST_READERS) : MOST_READERS;
    for (; readers->count < wanted; readers->count++) {
        int number = pthread_create(&readers->threads[readers->count], NULL, reader_main, readers);
        if (number)
            return FAIL(error, EMBC_NO_MEMORY, "cannot start a thread: %s", strerror(number));
    }
    return EMBC_OK;
}

void readers_stop(struct readers *readers) {
    if (!readers)
        return;
    pthread_mutex_lock(&readers->lock);
    readers->stopping = true;
    pthread_cond_broadcast(&readers->work);
    pthread_mutex_unlock(&readers->lock);
    for (unsigned i = 0; i < readers->count; i++)
        pthread_join(readers->threads[i], NULL);
    pthread_cond_destroy(&readers->work);
    pthread_mutex_destroy(&readers->lock);
    free(readers);
}
