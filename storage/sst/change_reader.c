#include "storage/sst/change_reader.h"

#include "protocol/base/memory.h"
#include "protocol/base/util.h"
#include "storage/io/file_read.h"
#include "storage/sst/change_index.h"
#include "storage/sst/table_tail.h"

#include <errno.h>
#include <stdlib.h>

struct change_file {
    struct listed_sst listed;
    struct file *opened; /* NULL until it is needed */
    struct change_directory directory;
};

/* One of the three lists, through all files of one run. */
struct change_lane {
    struct change_file *file, *end;
    unsigned list;
    uint64_t next_page;
    uint8_t *buffer;
    struct change_page page;
};

struct found_change {
    struct change change;
    const struct change_file *file;
};

struct change_reader {
    uint64_t after;
    struct change_file *files;
    size_t file_count;
    struct change_lane *lanes;
    size_t lane_count;
    bool started;
    struct change_lane **heap; /* the lanes that have a change, with the first key on top */
    size_t heap_count;
    /* The entries that were read together. */
    char *entries;
    struct found_change found[MAX_FILE_READS];
    struct file_read reads[MAX_FILE_READS];
    unsigned read_count, given;
};

struct change_reader *change_reader_create(const struct listed_sst *files, size_t count,
                                           uint64_t after) {
    size_t runs = 0;
    for (size_t i = 0; i < count; i++)
        runs += !i || files[i].run != files[i - 1].run;
    struct change_reader *reader = memory_new(1, sizeof *reader);
    if (!reader || !(reader->files = memory_new(count, sizeof *reader->files)) ||
        !(reader->lanes = memory_new(runs * CHANGE_LISTS, sizeof *reader->lanes)) ||
        !(reader->heap = memory_new(runs * CHANGE_LISTS, sizeof(struct change_lane *)))) {
        change_reader_destroy(reader);
        return NULL;
    }
    reader->after = after;
    reader->file_count = count;
    for (size_t first = 0, end = 0; first < count; first = end) {
        for (; end < count && files[end].run == files[first].run; end++)
            reader->files[end].listed = files[end];
        for (unsigned list = 0; list < CHANGE_LISTS; list++)
            reader->lanes[reader->lane_count++] = (struct change_lane){
                .file = reader->files + first, .end = reader->files + end, .list = list};
    }
    return reader;
}

void change_reader_destroy(struct change_reader *reader) {
    if (!reader)
        return;
    for (size_t i = 0; reader->files && i < reader->file_count; i++)
        file_close(reader->files[i].opened);
    for (size_t i = 0; reader->lanes && i < reader->lane_count; i++)
        free(reader->lanes[i].buffer);
    free(reader->files);
    free(reader->lanes);
    free(reader->heap);
    free(reader->entries);
    free(reader);
}

/* ---- One lane ---- */

static embc_status damaged(const struct change_file *file, const char *part, embc_error *error) {
    return FAIL(error, EMBC_CORRUPT, "%s is damaged: %s does not match its checksum",
                sst_file_path(file->listed.sst).text, part);
}

static embc_status read_index(struct change_file *file, uint64_t offset, size_t size, void *buffer,
                              embc_error *error) {
    struct file_read read = {file->opened, offset, size, buffer, 0};
    file_read(&read, 1);
    if (read.error)
        return disk_fail(error, read.error, "read", sst_file_path(file->listed.sst).text);
    return read.size == size ? EMBC_OK : damaged(file, "its change index", error);
}

static embc_status open_file(struct change_file *file, embc_error *error) {
    struct sst_metadata metadata = sst_file_metadata(file->listed.sst);
    size_t after_pages = (metadata.size - metadata.table_bytes) % sizeof(struct index_page);
    if (file->opened || after_pages == TABLE_FOOTER_BYTES)
        return EMBC_OK;
    struct path path = sst_file_path(file->listed.sst);
    int number = file_open(sst_file_io(file->listed.sst), path.text, &file->opened);
    if (number)
        return disk_fail(error, number, "open", path.text);
    TRY(read_index(file, metadata.size - after_pages, sizeof file->directory, &file->directory,
                   error));
    return change_directory_is_valid(&file->directory, metadata.tail_checksum)
               ? EMBC_OK
               : damaged(file, "its change index", error);
}

static embc_status read_page(struct change_lane *lane, size_t bytes, embc_error *error) {
    const struct change_directory *directory = &lane->file->directory;
    if (!lane->buffer && !(lane->buffer = memory_new(CHANGE_PAGE_BYTES + MOST_CHANGE_BYTES, 1)))
        return FAIL_NO_MEMORY(error, "a change index");
    uint64_t number = lane->next_page++;
    TRY(read_index(lane->file, directory->lists[lane->list].offset + number * CHANGE_PAGE_BYTES,
                   bytes, lane->buffer, error));
    return change_page_open(&lane->page, directory, lane->list, number, lane->buffer)
               ? EMBC_OK
               : damaged(lane->file, "its change index", error);
}

static bool is_before(const struct change *change, uint32_t table, uint64_t key) {
    return change->table != table ? change->table < table : change->key < key;
}

/* Moves on to the next change that is not before the key, or else to the lane's end. */
static embc_status advance(struct change_lane *lane, uint64_t after, uint32_t table, uint64_t key,
                           embc_error *error) {
    while (lane->file < lane->end) {
        while (change_page_next(&lane->page))
            if (lane->page.change.sequence > after && !is_before(&lane->page.change, table, key))
                return EMBC_OK;
        struct entry_key wanted = entry_key_of(table, key);
        const struct change_list *list = &lane->file->directory.lists[lane->list];
        size_t bytes = 0;
        if (!entry_key_before(&lane->file->listed.last, &wanted)) {
            TRY(open_file(lane->file, error));
            bytes = list->newest > after ? change_page_bytes(list, lane->next_page) : 0;
        }
        if (bytes) {
            TRY(read_page(lane, bytes, error));
        } else {
            lane->file++;
            lane->next_page = 0;
        }
    }
    return EMBC_OK;
}

/* ---- Merging ---- */

/* Of two changes of one key, that of the newer run comes first. */
static bool comes_first(const struct change_lane *a, const struct change_lane *b) {
    const struct change *left = &a->page.change, *right = &b->page.change;
    if (left->table == right->table && left->key == right->key)
        return a < b;
    return is_before(left, right->table, right->key);
}

static void sift_down(struct change_reader *reader, size_t at) {
    struct change_lane **heap = reader->heap, *lane = heap[at];
    for (size_t child; (child = 2 * at + 1) < reader->heap_count; at = child) {
        child += child + 1 < reader->heap_count && comes_first(heap[child + 1], heap[child]);
        if (!comes_first(heap[child], lane))
            break;
        heap[at] = heap[child];
    }
    heap[at] = lane;
}

static embc_status start(struct change_reader *reader, uint32_t table, uint64_t key,
                         embc_error *error) {
    reader->started = true;
    for (struct change_lane *lane = reader->lanes; lane < reader->lanes + reader->lane_count;
         lane++) {
        TRY(advance(lane, reader->after, table, key, error));
        if (lane->file < lane->end)
            reader->heap[reader->heap_count++] = lane;
    }
    for (size_t at = reader->heap_count / 2; at-- > 0;)
        sift_down(reader, at);
    return EMBC_OK;
}

/* NULL if no change is left. */
static const struct change *first_change(const struct change_reader *reader) {
    return reader->heap_count ? &reader->heap[0]->page.change : NULL;
}

embc_status change_reader_skip(struct change_reader *reader, uint32_t table, uint64_t key,
                               embc_error *error) {
    reader->read_count = reader->given = 0;
    if (!reader->started)
        return start(reader, table, key, error);
    while (reader->heap_count && is_before(first_change(reader), table, key)) {
        struct change_lane *lane = reader->heap[0];
        TRY(advance(lane, reader->after, table, key, error));
        if (lane->file == lane->end)
            reader->heap[0] = reader->heap[--reader->heap_count];
        sift_down(reader, 0);
    }
    return EMBC_OK;
}

embc_status change_reader_find(struct change_reader *reader, uint32_t table, uint64_t key,
                               uint64_t *sequence, embc_error *error) {
    TRY(change_reader_skip(reader, table, key, error));
    const struct change *change = first_change(reader);
    *sequence = change && change->table == table && change->key == key ? change->sequence : 0;
    return EMBC_OK;
}

/* ---- Entries ---- */

static embc_status read_entries(struct change_reader *reader, uint32_t table, uint32_t size,
                                embc_error *error) {
    if (!reader->entries && !(reader->entries = memory_new(CHANGE_READER_BYTES, 1)))
        return FAIL_NO_MEMORY(error, "a scan");
    size_t bytes = max_u64(sizeof(struct entry_prefix) + size, sizeof(struct entry_start));
    size_t most = min_u64(CHANGE_READER_BYTES / bytes, MAX_FILE_READS);
    unsigned count = 0;
    for (; count < most && reader->heap_count && first_change(reader)->table == table; count++) {
        const struct found_change *found = &reader->found[count];
        reader->found[count] = (struct found_change){*first_change(reader), reader->heap[0]->file};
        reader->reads[count] = (struct file_read){found->file->opened, found->change.entry.offset,
                                                  bytes, reader->entries + count * bytes, 0};
        uint64_t next = found->change.key + 1;
        TRY(change_reader_skip(reader, next ? table : table + 1, next, error));
    }
    file_read(reader->reads, count);
    reader->read_count = count;
    reader->given = 0;
    return EMBC_OK;
}

embc_status change_reader_next(struct change_reader *reader, uint32_t table, uint32_t size,
                               struct stored_row *row, embc_error *error) {
    *row = (struct stored_row){0};
    if (reader->given == reader->read_count)
        TRY(read_entries(reader, table, size, error));
    if (!reader->read_count)
        return EMBC_OK;
    const struct found_change *found = &reader->found[reader->given];
    const struct file_read *read = &reader->reads[reader->given++];
    if (read->error)
        return disk_fail(error, read->error, "read", sst_file_path(found->file->listed.sst).text);
    struct row_read wanted = {.table = table,
                              .size = size,
                              .key = found->change.key,
                              .bytes = read->buffer + sizeof(struct entry_prefix)};
    if (entry_check((const struct entry_start *)read->buffer, found->change.entry.fingerprint,
                    &wanted) != ENTRY_WANTED)
        return damaged(found->file, "a row", error);
    *row = (struct stored_row){table, size, wanted.key, wanted.stamp, {wanted.bytes}};
    if (wanted.absent) {
        row->size = 0;
        row->absence = wanted.absence;
    }
    return EMBC_OK;
}
