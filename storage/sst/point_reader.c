#include "storage/sst/point_reader.h"

#include "protocol/base/memory.h"
#include "storage/sst/index_cache.h"

#include <assert.h>
#include <pthread.h>
#include <stdlib.h>

/* The run list is replaced as in read-copy-update: new reads take the new list at once, and the old
 * one is freed when the reads that began with it have ended. */
struct point_reader {
    struct index_cache *cache;
    pthread_mutex_t lock;
    pthread_cond_t old_reads_ended;
    struct run_list *runs; /* NULL until the files are first set */
    uint32_t reads;        /* under way with `runs` */
    uint32_t old_reads;    /* under way with the list before it */
};

struct point_reader *point_reader_create(struct index_cache *cache) {
    struct point_reader *reader = memory_new(1, sizeof *reader);
    if (!reader)
        return NULL;
    reader->cache = cache;
    pthread_mutex_init(&reader->lock, NULL);
    pthread_cond_init(&reader->old_reads_ended, NULL);
    return reader;
}

void point_reader_destroy(struct point_reader *reader) {
    if (!reader)
        return;
    assert(reader->reads == 0);
    run_list_free(reader->runs);
    pthread_cond_destroy(&reader->old_reads_ended);
    pthread_mutex_destroy(&reader->lock);
    free(reader);
}

embc_status point_reader_set_files(struct point_reader *reader, const struct listed_sst *files,
                                   size_t count, embc_error *error) {
    struct run_list *old = reader->runs, *fresh;
    TRY(run_list_create(reader->cache, old, files, count, &fresh, error));
    pthread_mutex_lock(&reader->lock);
    assert(reader->old_reads == 0);
    reader->runs = fresh;
    reader->old_reads = reader->reads;
    reader->reads = 0;
    while (reader->old_reads)
        pthread_cond_wait(&reader->old_reads_ended, &reader->lock);
    pthread_mutex_unlock(&reader->lock);
    run_list_free(old);
    return EMBC_OK;
}

static const struct run_list *begin_read(struct point_reader *reader) {
    pthread_mutex_lock(&reader->lock);
    const struct run_list *runs = reader->runs;
    assert(runs);
    reader->reads++;
    pthread_mutex_unlock(&reader->lock);
    return runs;
}

static void end_read(struct point_reader *reader, const struct run_list *runs) {
    pthread_mutex_lock(&reader->lock);
    if (runs == reader->runs)
        reader->reads--;
    else if (--reader->old_reads == 0)
        pthread_cond_signal(&reader->old_reads_ended);
    pthread_mutex_unlock(&reader->lock);
}

/* ---- Reading ---- */

/* A row that is still SEARCHING after the oldest run does not exist. */
enum point_read_state {
    READ_SEARCHING,   /* the next step is to probe the hash index of its run */
    READ_NEEDS_PAGE,  /* that index page is not cached, and must be read */
    READ_NEEDS_ENTRY, /* a tag has matched, and the entry must be read to see if it is the row */
    READ_FOUND,
};

/* The search for one row, from the newest run to the oldest. */
struct point_read {
    struct row_read *row;
    struct entry_key key;
    enum point_read_state state;
    uint32_t run;
    uint32_t skipped;           /* matches in this run that turned out to be other keys' */
    const struct open_sst *sst; /* the file of this run that covers the key */
    struct index_position position;
    const struct index_page *page;
    struct index_value match;
    struct entry_start start;
    /* The read of its page, or NULL if it shares another row's. Or else the read of its start,
     * which that of its bytes follows. */
    const struct file_read *read;
};

struct point_read_batch {
    struct index_cache *cache;
    const struct run_list *runs;
    struct point_read rows[POINT_READ_ROWS];
    struct point_read *end;
    /* What the current round reads from disk. */
    struct file_read reads[MAX_FILE_READS];
    unsigned read_count;
    struct index_page pages[POINT_READ_ROWS];
    unsigned page_count;
};

static void probe_page(struct point_read *point) {
    point->match = hash_index_probe(point->page, point->position, point->skipped);
    point->state = point->match.offset ? READ_NEEDS_ENTRY : READ_SEARCHING;
    if (!point->match.offset) {
        point->run++;
        point->skipped = 0;
    }
}

/* Probes the cached index pages for the rows that have reached this run. It hashes all of them,
 * then prefetches, and then probes, so that their CPU cache misses overlap. */
static void search_run(struct point_read_batch *batch, uint32_t run) {
    struct point_read *probing[POINT_READ_ROWS];
    uint64_t page_ids[POINT_READ_ROWS];
    const struct index_page *pages[POINT_READ_ROWS];
    unsigned count = 0;
    for (struct point_read *point = batch->rows; point < batch->end; point++) {
        if (point->state != READ_SEARCHING || point->run != run)
            continue;
        const struct open_sst *sst = point->sst = run_list_find(batch->runs, run, &point->key);
        if (!sst) {
            point->run++;
            continue;
        }
        point->position =
            hash_index_position(&point->key, sst->metadata.tail_checksum, sst->page_count);
        page_ids[count] = sst->first_page_id + point->position.page;
        probing[count++] = point;
    }
    if (count)
        index_cache_find(batch->cache, page_ids, count, pages);
    for (unsigned i = 0; i < count; i++) {
        probing[i]->page = pages[i];
        if (pages[i])
            __builtin_prefetch(&pages[i]->buckets[probing[i]->position.bucket], 0, 2);
        else
            probing[i]->state = READ_NEEDS_PAGE;
    }
    for (unsigned i = 0; i < count; i++)
        if (pages[i])
            probe_page(probing[i]);
}

static const struct file_read *add_read(struct point_read_batch *batch,
                                        const struct point_read *point, uint64_t offset,
                                        size_t size, void *buffer) {
    struct file_read *read = &batch->reads[batch->read_count++];
    *read = (struct file_read){point->sst->file, offset, size, buffer, 0};
    return read;
}

static void request_page(struct point_read_batch *batch, struct point_read *point) {
    for (const struct point_read *other = batch->rows; other < point; other++) {
        if (other->state == READ_NEEDS_PAGE && other->sst == point->sst &&
            other->position.page == point->position.page) {
            point->page = other->page;
            point->read = NULL;
            return;
        }
    }
    struct index_page *page = &batch->pages[batch->page_count++];
    uint64_t offset = point->sst->metadata.table_bytes + point->position.page * sizeof *page;
    point->page = page;
    point->read = add_read(batch, point, offset, sizeof *page, page);
}

/* The two reads overlap, so file_read() makes one disk read of them. */
static void request_entry(struct point_read_batch *batch, struct point_read *point) {
    uint64_t offset = point->match.offset;
    point->read = add_read(batch, point, offset, sizeof point->start, &point->start);
    add_read(batch, point, offset + sizeof point->start.prefix, point->row->size,
             point->row->bytes);
}

static embc_status damaged(const struct point_read *point, const char *part, embc_error *error) {
    return FAIL(error, EMBC_CORRUPT, "%s is damaged: %s does not match its checksum",
                sst_file_path(point->sst->sst).text, part);
}

static embc_status check_read(const struct point_read *point, const struct file_read *read,
                              embc_error *error) {
    return read->error ? disk_fail(error, read->error, "read", sst_file_path(point->sst->sst).text)
                       : EMBC_OK;
}

static embc_status receive_page(struct point_read_batch *batch, struct point_read *point,
                                embc_error *error) {
    const struct open_sst *sst = point->sst;
    uint32_t number = point->position.page;
    if (point->read) {
        TRY(check_read(point, point->read, error));
        if (point->read->size != sizeof *point->page ||
            !hash_index_page_is_valid(point->page, sst->metadata.tail_checksum, number))
            return damaged(point, "its hash index", error);
        index_cache_add(batch->cache, sst->first_page_id + number, point->page);
    }
    probe_page(point);
    return EMBC_OK;
}

static embc_status receive_entry(struct point_read *point, embc_error *error) {
    TRY(check_read(point, &point->read[0], error));
    TRY(check_read(point, &point->read[1], error));
    enum entry_verdict verdict =
        point->read[0].size == sizeof point->start
            ? entry_check(&point->start, point->match.fingerprint, point->row)
            : ENTRY_DAMAGED;
    if (verdict == ENTRY_DAMAGED)
        return damaged(point, "a row", error);
    point->state = verdict == ENTRY_WANTED ? READ_FOUND : READ_SEARCHING;
    point->skipped++;
    return EMBC_OK;
}

/* Each round takes every row as far as the cached index pages allow, and then does the disk reads
 * of all rows together. With those pages cached, one round of reads is nearly always enough. */
static embc_status read_batch(struct point_read_batch *batch, embc_error *error) {
    uint32_t run_count = run_list_run_count(batch->runs);
    for (;;) {
        index_cache_read_lock(batch->cache);
        for (uint32_t run = 0; run < run_count; run++)
            search_run(batch, run);
        index_cache_read_unlock(batch->cache);

        batch->read_count = batch->page_count = 0;
        for (struct point_read *point = batch->rows; point < batch->end; point++) {
            if (point->state == READ_NEEDS_PAGE)
                request_page(batch, point);
            else if (point->state == READ_NEEDS_ENTRY)
                request_entry(batch, point);
        }
        if (!batch->read_count)
            return EMBC_OK;
        file_read(batch->reads, batch->read_count);
        for (struct point_read *point = batch->rows; point < batch->end; point++) {
            if (point->state == READ_NEEDS_PAGE)
                TRY(receive_page(batch, point, error));
            else if (point->state == READ_NEEDS_ENTRY)
                TRY(receive_entry(point, error));
        }
    }
}

embc_status point_reader_read(struct point_reader *reader, const struct sortable_row *wanted,
                              size_t count, struct row_read *rows, embc_error *error) {
    assert(count <= POINT_READ_ROWS);
    struct point_read_batch batch; /* too large to be zeroed on each call */
    batch.cache = reader->cache;
    batch.runs = begin_read(reader);
    batch.end = batch.rows + count;
    for (size_t i = 0; i < count; i++)
        batch.rows[i] = (struct point_read){.row = &rows[wanted[i].place],
                                            .key = entry_key_of(wanted[i].table, wanted[i].key)};
    embc_status status = read_batch(&batch, error);
    end_read(reader, batch.runs);
    return status;
}
