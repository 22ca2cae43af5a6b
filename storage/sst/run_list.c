#include "storage/sst/run_list.h"

#include "protocol/base/memory.h"
#include "storage/sst/index_cache.h"

#include <assert.h>
#include <errno.h>
#include <stdlib.h>

struct run_member {
    struct entry_key first, last;
    struct open_sst *open;
};

struct run_list {
    struct index_cache *cache;
    uint32_t run_count;
    size_t count;               /* of files */
    size_t *run_starts;         /* [run_count + 1], indexes into `members` */
    struct run_member *members; /* [count], by run and then by key */
    struct open_sst **by_id;    /* [count], the same files by id */
};

static embc_status open_file(struct index_cache *cache, struct sst_file *sst, struct open_sst **out,
                             embc_error *error) {
    struct sst_metadata metadata = sst_file_metadata(sst);
    struct path path = sst_file_path(sst);
    struct open_sst *open = memory_new(1, sizeof *open);
    int number = open ? file_open(sst_file_io(sst), path.text, &open->file) : ENOMEM;
    if (number) {
        free(open);
        return disk_fail(error, number, "open", path.text);
    }
    open->sst = sst_file_ref(sst);
    open->metadata = metadata;
    /* What follows the hash index is smaller than a page, so the division drops it. */
    open->page_count =
        (uint32_t)((metadata.size - metadata.table_bytes) / sizeof(struct index_page));
    open->first_page_id = index_cache_reserve_ids(cache, open->page_count);
    *out = open;
    return EMBC_OK;
}

static void close_file(struct index_cache *cache, struct open_sst *open) {
    index_cache_forget(cache, open->first_page_id, open->page_count);
    file_close(open->file);
    sst_file_unref(open->sst);
    free(open);
}

static int by_id(const void *left, const void *right) {
    uint64_t a = (*(struct open_sst *const *)left)->metadata.id;
    uint64_t b = (*(struct open_sst *const *)right)->metadata.id;
    return (a > b) - (a < b);
}

static struct open_sst *find_open(const struct run_list *list, const struct sst_file *sst) {
    const struct open_sst *wanted = &(struct open_sst){.metadata = sst_file_metadata(sst)};
    struct open_sst **found =
        list ? bsearch(&wanted, list->by_id, list->count, sizeof(struct open_sst *), by_id) : NULL;
    return found ? *found : NULL;
}

static void append(struct run_list *list, const struct listed_sst *listed, struct open_sst *open) {
    bool starts_run = listed->run == list->run_count;
    assert(starts_run || listed->run + 1 == list->run_count);
    /* Two files of a run could share a key at their boundary, but never overlap further. */
    assert(starts_run || !entry_key_before(&listed->first, &list->members[list->count - 1].last));
    open->lists++;
    list->by_id[list->count] = open;
    list->members[list->count++] = (struct run_member){listed->first, listed->last, open};
    list->run_count = listed->run + 1;
    list->run_starts[list->run_count] = list->count;
}

static embc_status fill(struct run_list *list, const struct run_list *previous,
                        const struct listed_sst *files, size_t count, embc_error *error) {
    if (!(list->run_starts = memory_new(count + 1, sizeof(size_t))) ||
        !(list->members = memory_new(count, sizeof(struct run_member))) ||
        !(list->by_id = memory_new(count, sizeof(struct open_sst *))))
        return FAIL_NO_MEMORY(error, "the list of SST files");
    for (size_t i = 0; i < count; i++) {
        struct open_sst *open = find_open(previous, files[i].sst);
        if (!open)
            TRY(open_file(list->cache, files[i].sst, &open, error));
        append(list, &files[i], open);
    }
    qsort(list->by_id, count, sizeof(struct open_sst *), by_id);
    return EMBC_OK;
}

embc_status run_list_create(struct index_cache *cache, const struct run_list *previous,
                            const struct listed_sst *files, size_t count, struct run_list **out,
                            embc_error *error) {
    struct run_list *list = memory_new(1, sizeof *list);
    if (!list)
        return FAIL_NO_MEMORY(error, "the list of SST files");
    list->cache = cache;
    embc_status status = fill(list, previous, files, count, error);
    if (status == EMBC_OK)
        *out = list;
    else
        run_list_free(list);
    return status;
}

void run_list_free(struct run_list *list) {
    if (!list)
        return;
    for (size_t i = 0; i < list->count; i++)
        if (--list->members[i].open->lists == 0)
            close_file(list->cache, list->members[i].open);
    free(list->run_starts);
    free(list->members);
    free(list->by_id);
    free(list);
}

uint32_t run_list_run_count(const struct run_list *list) {
    return list->run_count;
}

/* A binary search for the first file that does not end before the key. */
const struct open_sst *run_list_find(const struct run_list *list, uint32_t run,
                                     const struct entry_key *key) {
    const struct run_member *low = list->members + list->run_starts[run];
    const struct run_member *end = list->members + list->run_starts[run + 1];
    for (const struct run_member *high = end; low < high;) {
        const struct run_member *middle = low + (high - low) / 2;
        if (entry_key_before(&middle->last, key))
            low = middle + 1;
        else
            high = middle;
    }
    return low < end && !entry_key_before(key, &low->first) ? low->open : NULL;
}
