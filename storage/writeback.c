#include "storage/writeback.h"

#include "protocol/base/memory.h"
#include "protocol/base/util.h"
#include "storage/sst/change_index.h"

#include <assert.h>
#include <stdatomic.h>
#include <stdlib.h>
#include <string.h>

enum { PAGE_BYTES = WRITEBACK_PAGE_BYTES, PLACE_BYTES = 8, BYTES_PER_BUCKET = 128 };
/* Beyond the buffer's size, for stores that have no page when others have taken all. */
enum { EXTRA_PAGES = 16 };
#define MAX_BYTES (16 * GIB)              /* so that a place fits in 32 bits */
#define MAX_OPEN_PAGES (GIB / PAGE_BYTES) /* so that an offset in an SST file fits in 32 bits */
#define NOWHERE UINT32_MAX

/* A row's place is its offset in the buffer, in units of PLACE_BYTES. Only the newest version of a
 * row is in the hash table. */
struct buffered_row {
    uint64_t key;
    uint32_t table; /* 0 once a later entry of another size has replaced it within its batch */
    uint32_t next;  /* the place of the next in its bucket */
    uint64_t size;  /* 0 if its bytes are an absence */
    uint64_t stamp;
    char bytes[];
};

struct buffer_page {
    struct buffer_page *next;
    struct write_batch *batch;
    uint32_t used_bytes;
};

struct writeback {
    char *memory;
    uint32_t *buckets;
    uint64_t bucket_count;
    struct buffer_page *pages, *free_pages;
    uint32_t page_count; /* with the extra ones */
    uint32_t open_pages, reserved_pages;
    _Atomic uint32_t used_pages;
    struct write_batch *batches; /* as many as pages */
    STAILQ_HEAD(, write_batch) free_batches;
    LIST_HEAD(, backlog) backlogs;
};

static uint32_t pages_in(uint64_t bytes) {
    return (uint32_t)max_u64(min_u64(bytes, MAX_BYTES) / PAGE_BYTES, 2) + EXTRA_PAGES;
}

static uint64_t most_open_pages(uint64_t pages) {
    return min_u64((pages - EXTRA_PAGES) / 2, MAX_OPEN_PAGES);
}

uint64_t writeback_memory_bound(uint64_t bytes) {
    uint64_t pages = pages_in(bytes), rows = pages * PAGE_BYTES;
    uint64_t writing = most_open_pages(pages) * PAGE_BYTES /
                       (sizeof(struct buffered_row) + PLACE_BYTES) *
                       (2 * sizeof(struct sortable_row) + INDEX_BUILDER_BYTES_PER_ROW +
                        CHANGE_INDEX_BYTES_PER_ROW);
    return rows + rows / BYTES_PER_BUCKET * sizeof(uint32_t) + writing +
           pages * (sizeof(struct buffer_page) + sizeof(struct write_batch));
}

struct writeback *writeback_create(uint64_t bytes) {
    struct writeback *buffer = memory_new(1, sizeof *buffer);
    if (!buffer)
        return NULL;
    uint32_t count = buffer->page_count = pages_in(bytes);
    buffer->bucket_count = (uint64_t)count * PAGE_BYTES / BYTES_PER_BUCKET;
    buffer->memory = memory_map((size_t)count * PAGE_BYTES);
    buffer->buckets = memory_map(buffer->bucket_count * sizeof(uint32_t));
    buffer->pages = memory_new(count, sizeof(struct buffer_page));
    buffer->batches = memory_new(count, sizeof(struct write_batch));
    if (!buffer->memory || !buffer->buckets || !buffer->pages || !buffer->batches) {
        writeback_destroy(buffer);
        return NULL;
    }
    memset(buffer->buckets, 0xff, buffer->bucket_count * sizeof(uint32_t));
    STAILQ_INIT(&buffer->free_batches);
    for (uint32_t i = count; i-- > 0;) {
        buffer->pages[i].next = buffer->free_pages;
        buffer->free_pages = &buffer->pages[i];
        STAILQ_INSERT_HEAD(&buffer->free_batches, &buffer->batches[i], queue);
    }
    return buffer;
}

void writeback_destroy(struct writeback *buffer) {
    if (!buffer)
        return;
    if (buffer->memory)
        memory_unmap(buffer->memory, (size_t)buffer->page_count * PAGE_BYTES);
    if (buffer->buckets)
        memory_unmap(buffer->buckets, buffer->bucket_count * sizeof(uint32_t));
    free(buffer->pages);
    free(buffer->batches);
    free(buffer);
}

uint64_t writeback_used_bytes(const struct writeback *buffer) {
    return (uint64_t)buffer->used_pages * PAGE_BYTES;
}

static uint32_t pages_to_grant(const struct writeback *buffer, const struct backlog *backlog,
                               bool background) {
    uint32_t own = backlog->pages + backlog->reserved_pages;
    uint32_t taken = buffer->used_pages + buffer->reserved_pages;
    uint32_t size = buffer->page_count - EXTRA_PAGES;
    uint32_t share = size - (uint32_t)min_u64(taken - own, size);
    bool alone = LIST_FIRST(&buffer->backlogs) == backlog && !LIST_NEXT(backlog, all);
    share -= share / (alone ? 16 : 4);
    share -= background ? share / 4 : 0;
    if (share > own)
        return share - own;
    return !own && taken < buffer->page_count;
}

uint32_t writeback_reserve(struct writeback *buffer, struct backlog *backlog, uint32_t pages,
                           bool background) {
    uint32_t granted = (uint32_t)min_u64(pages, pages_to_grant(buffer, backlog, background));
    buffer->reserved_pages += granted;
    backlog->reserved_pages += granted;
    if (pages && !granted && !backlog->reserved_pages && STAILQ_EMPTY(&backlog->sealed)) {
        if (backlog->open_for_checkpoint)
            writeback_seal_checkpoint(buffer, backlog);
        else
            writeback_seal(buffer, backlog);
    }
    return granted;
}

void writeback_unreserve(struct writeback *buffer, struct backlog *backlog, uint32_t pages) {
    buffer->reserved_pages -= pages;
    backlog->reserved_pages -= pages;
}

static struct buffered_row *entry_at(const struct writeback *buffer, uint32_t place) {
    return (struct buffered_row *)(buffer->memory + (size_t)place * PLACE_BYTES);
}

static struct write_batch *batch_at(const struct writeback *buffer, uint32_t place) {
    return buffer->pages[place / (PAGE_BYTES / PLACE_BYTES)].batch;
}

static uint32_t place_in(const struct writeback *buffer, const struct buffer_page *page,
                         uint32_t offset) {
    return (uint32_t)(((size_t)(page - buffer->pages) * PAGE_BYTES + offset) / PLACE_BYTES);
}

static uint32_t entry_bytes(uint64_t size) {
    return (uint32_t)(sizeof(struct buffered_row) +
                      round_up(entry_body_bytes((uint32_t)size), PLACE_BYTES));
}

uint32_t writeback_page_rows(uint32_t row_size) {
    return PAGE_BYTES / entry_bytes(row_size);
}

/* The link to a row's entry, or the end of its bucket. */
static uint32_t *link_to(const struct writeback *buffer, const struct backlog *backlog,
                         uint32_t table, uint64_t key) {
    const uint64_t odd = 0x9e3779b97f4a7c15;
    uint64_t hash = (key + ((uintptr_t)backlog + table) * odd) * odd;
    hash = (hash ^ hash >> 32) * odd;
    uint32_t *link = &buffer->buckets[(hash >> 32) * buffer->bucket_count >> 32];
    while (*link != NOWHERE) {
        struct buffered_row *entry = entry_at(buffer, *link);
        if (entry->key == key && entry->table == table &&
            batch_at(buffer, *link)->backlog == backlog)
            break;
        link = &entry->next;
    }
    return link;
}

static void seal(struct writeback *buffer, struct write_batch **open) {
    struct write_batch *batch = *open;
    if (!batch)
        return;
    *open = NULL;
    buffer->open_pages -= batch->pages;
    STAILQ_INSERT_TAIL(&batch->backlog->sealed, batch, queue);
    batch->backlog->sealed_count++;
}

void writeback_seal_checkpoint(struct writeback *buffer, struct backlog *backlog) {
    seal(buffer, &backlog->open_for_checkpoint);
}

/* A row's version for the checkpoint is the older one, so it is written first. */
void writeback_seal(struct writeback *buffer, struct backlog *backlog) {
    writeback_seal_checkpoint(buffer, backlog);
    seal(buffer, &backlog->open);
}

static uint32_t pages_of(const struct write_batch *batch) {
    return batch ? batch->pages : 0;
}

static void seal_largest(struct writeback *buffer) {
    struct backlog *backlog, *largest = NULL;
    uint64_t most = 0;
    LIST_FOREACH(backlog, &buffer->backlogs, all) {
        uint64_t pages = max_u64(pages_of(backlog->open), pages_of(backlog->open_for_checkpoint));
        if (pages > most) {
            most = pages;
            largest = backlog;
        }
    }
    assert(largest);
    if (pages_of(largest->open_for_checkpoint) == most)
        writeback_seal_checkpoint(buffer, largest);
    else
        writeback_seal(buffer, largest);
}

static void add_page(struct writeback *buffer, struct backlog *backlog, struct write_batch **open,
                     uint64_t checkpoint) {
    struct buffer_page *page = buffer->free_pages;
    assert(page);
    buffer->free_pages = page->next;
    if (*open) {
        (*open)->last->next = page;
    } else {
        *open = STAILQ_FIRST(&buffer->free_batches);
        STAILQ_REMOVE_HEAD(&buffer->free_batches, queue);
        **open = (struct write_batch){.backlog = backlog, .checkpoint = checkpoint, .first = page};
        (*open)->sequence = checkpoint ? backlog->checkpoint_sequence : backlog->sequence;
    }
    *page = (struct buffer_page){.batch = *open};
    (*open)->last = page;
    (*open)->pages++;
    buffer->open_pages++;
    buffer->used_pages++;
    backlog->pages++;
}

bool writeback_put(struct writeback *buffer, struct backlog *backlog, const struct stored_row *row,
                   uint64_t checkpoint) {
    bool sealed = false;
    struct write_batch **open = checkpoint ? &backlog->open_for_checkpoint : &backlog->open;
    uint32_t *link = link_to(buffer, backlog, row->table, row->key);
    bool in_open = *link != NOWHERE && batch_at(buffer, *link) == *open;
    if (!in_open || entry_at(buffer, *link)->size != row->size) {
        if (in_open) {
            entry_at(buffer, *link)->table = 0;
            (*open)->entries--;
            (*open)->absences -= !entry_at(buffer, *link)->size;
        }
        uint32_t bytes = entry_bytes(row->size);
        assert(bytes <= PAGE_BYTES);
        if (!*open || (*open)->last->used_bytes + bytes > PAGE_BYTES) {
            sealed = buffer->open_pages >= most_open_pages(buffer->page_count);
            if (sealed)
                seal_largest(buffer);
            add_page(buffer, backlog, open, checkpoint);
        }
        uint32_t place = place_in(buffer, (*open)->last, (*open)->last->used_bytes);
        uint32_t next = *link == NOWHERE ? NOWHERE : entry_at(buffer, *link)->next;
        *entry_at(buffer, place) = (struct buffered_row){row->key, row->table, next, row->size, 0};
        *link = place;
        (*open)->last->used_bytes += bytes;
        (*open)->entries++;
        (*open)->absences += !row->size;
        (*open)->bytes += bytes;
    }
    struct buffered_row *entry = entry_at(buffer, *link);
    entry->stamp = row->stamp;
    memcpy(entry->bytes, entry_body(row), entry_body_bytes(row->size));
    (*open)->has_deletions |= !row->size && row->absence.deletion;
    return sealed;
}

bool writeback_get(const struct writeback *buffer, const struct backlog *backlog,
                   struct row_read *row) {
    uint32_t place = *link_to(buffer, backlog, row->table, row->key);
    row->found = row->absent = false;
    if (place == NOWHERE)
        return false;
    const struct buffered_row *entry = entry_at(buffer, place);
    assert(!entry->size || entry->size == row->size);
    row->stamp = entry->stamp;
    row->found = entry->size;
    row->absent = !entry->size;
    memcpy(row->found ? row->bytes : &row->absence, entry->bytes,
           entry_body_bytes((uint32_t)entry->size));
    return true;
}

void writeback_list(const struct writeback *buffer, const struct write_batch *batch,
                    struct sortable_row *rows) {
    for (const struct buffer_page *page = batch->first; page; page = page->next) {
        for (uint32_t offset = 0; offset < page->used_bytes;) {
            uint32_t place = place_in(buffer, page, offset);
            const struct buffered_row *entry = entry_at(buffer, place);
            if (entry->table)
                *rows++ = (struct sortable_row){entry->key, entry->table, place};
            offset += entry_bytes(entry->size);
        }
    }
}

struct stored_row writeback_row(const struct writeback *buffer, uint32_t place) {
    const struct buffered_row *entry = entry_at(buffer, place);
    struct stored_row row = {
        entry->table, (uint32_t)entry->size, entry->key, entry->stamp, {entry->bytes}};
    if (!row.size)
        memcpy(&row.absence, entry->bytes, sizeof row.absence);
    return row;
}

void writeback_prefetch(const struct writeback *buffer, uint32_t place, uint32_t likely_size) {
    enum { LINE_BYTES = 64 };
    for (uint64_t at = 0; at < min_u64(entry_bytes(likely_size), KIB); at += LINE_BYTES)
        __builtin_prefetch((const char *)entry_at(buffer, place) + at, 0, 2);
}

bool writeback_retire_page(struct writeback *buffer, struct backlog *backlog) {
    struct write_batch *batch = STAILQ_FIRST(&backlog->sealed);
    struct buffer_page *page = batch->first;
    for (uint32_t offset = 0; offset < page->used_bytes;) {
        uint32_t place = place_in(buffer, page, offset);
        const struct buffered_row *entry = entry_at(buffer, place);
        uint32_t *link = link_to(buffer, backlog, entry->table, entry->key);
        if (*link == place)
            *link = entry->next;
        offset += entry_bytes(entry->size);
    }
    batch->first = page->next;
    page->next = buffer->free_pages;
    buffer->free_pages = page;
    buffer->used_pages--;
    backlog->pages--;
    if (batch->first)
        return true;
    STAILQ_REMOVE_HEAD(&backlog->sealed, queue);
    STAILQ_INSERT_HEAD(&buffer->free_batches, batch, queue);
    backlog->written_count++;
    return false;
}

void writeback_join(struct writeback *buffer, struct backlog *backlog) {
    *backlog = (struct backlog){0};
    STAILQ_INIT(&backlog->sealed);
    LIST_INSERT_HEAD(&buffer->backlogs, backlog, all);
}

void writeback_leave(struct writeback *buffer, struct backlog *backlog) {
    writeback_seal(buffer, backlog);
    while (!STAILQ_EMPTY(&backlog->sealed))
        writeback_retire_page(buffer, backlog);
    LIST_REMOVE(backlog, all);
}
