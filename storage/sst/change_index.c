#include "storage/sst/change_index.h"

#include "protocol/base/memory.h"
#include "protocol/base/util.h"
#include "storage/sst/varint.h"

#include <assert.h>
#include <errno.h>
#include <stdlib.h>
#include <xxhash.h>

/* Each list but the last has at most this share of the entries that the next one completes. */
enum { LIST_RATIO_BITS = 5 };

/* The low bits of a change's first number. A page's padding is zeros, which say neither. */
enum { SAME_TABLE = 1, NEW_TABLE = 2, KIND_BITS = 2 };

static uint64_t page_checksum(const uint8_t *page, size_t bytes, uint64_t seed, unsigned list,
                              uint64_t number) {
    return XXH3_64bits_withSeed(page, bytes, seed + number * CHANGE_LISTS + list);
}

static uint64_t directory_checksum(const struct change_directory *directory, uint64_t file_seed) {
    return XXH3_64bits_withSeed(directory, offsetof(struct change_directory, checksum), file_seed);
}

/* ---- Building ---- */

void change_builder_add(struct change_builder *builder, uint64_t sequence) {
    if (!builder->count)
        builder->common = sequence;
    bool differs = builder->sequences || sequence != builder->common;
    if (differs && !builder->error && builder->count >= builder->capacity) {
        builder->capacity = UINT64_C(1) << log2_up(builder->count + 1024);
        uint64_t *grown = memory_resize(builder->sequences, builder->capacity, sizeof *grown);
        for (size_t i = 0; grown && !builder->sequences && i < builder->count; i++)
            grown[i] = builder->common;
        builder->sequences = grown ? grown : builder->sequences;
        builder->error = grown ? 0 : ENOMEM;
    }
    if (builder->sequences && !builder->error)
        builder->sequences[builder->count] = sequence;
    builder->count++;
}

static uint64_t sequence_at(const struct change_builder *builder, size_t at) {
    return builder->sequences ? builder->sequences[at] : builder->common;
}

/* The lowest number that at most `most` entries are above. It is `high` at most. */
static uint64_t threshold_for(const struct change_builder *builder, size_t most, uint64_t high) {
    uint64_t low = builder->sequences ? 0 : high;
    while (low < high) {
        uint64_t middle = low + (high - low) / 2;
        size_t above = 0;
        for (size_t i = 0; i < builder->count; i++)
            above += builder->sequences[i] > middle;
        if (above <= most)
            high = middle;
        else
            low = middle + 1;
    }
    return low;
}

/* The index as it grows. */
struct change_output {
    uint8_t *bytes;
    size_t size, capacity;
    size_t page_start;
    struct change_page page; /* only what the next change is stored against */
};

static bool begin_page(struct change_output *out, const struct change_list *list) {
    out->page_start = out->size;
    out->page =
        (struct change_page){.newest = list->newest, .uniform = list->oldest == list->newest};
    if (out->size + CHANGE_PAGE_BYTES <= out->capacity)
        return true;
    out->capacity += out->capacity / 4 + CHANGE_PAGE_BYTES;
    uint8_t *grown = memory_resize(out->bytes, out->capacity, 1);
    out->bytes = grown ? grown : out->bytes;
    return grown != NULL;
}

static void end_page(struct change_output *out, const struct change_directory *directory,
                     unsigned list, size_t bytes) {
    uint8_t *page = out->bytes + out->page_start;
    size_t used = out->size - out->page_start;
    memset(page + used, 0, bytes - used);
    uint64_t number = (out->page_start - directory->lists[list].offset) / CHANGE_PAGE_BYTES;
    uint64_t checksum = page_checksum(page, bytes, directory->seed, list, number);
    memcpy(page + bytes, &checksum, sizeof checksum);
    out->size = out->page_start + bytes + sizeof checksum;
}

static void put_change(struct change_output *out, struct change change) {
    struct change_page *page = &out->page;
    uint32_t gap = change.entry.offset - page->change.entry.offset;
    int64_t bend = (int64_t)gap - page->gap;
    uint64_t zigzag = bend < 0 ? (uint64_t)-bend * 2 - 1 : (uint64_t)bend * 2;
    bool same = change.table == page->change.table;
    uint8_t *at =
        varint_put(out->bytes + out->size, zigzag << KIND_BITS | (same ? SAME_TABLE : NEW_TABLE));
    if (!same)
        at = varint_put(at, change.table);
    at = varint_put(at, change.key - (same ? page->change.key : 0));
    if (!page->uniform)
        at = varint_put(at, page->newest - change.sequence);
    at = mempcpy(at, &change.entry.fingerprint, sizeof change.entry.fingerprint);
    out->size = (size_t)(at - out->bytes);
    page->gap = gap;
    page->change = change;
}

static struct change change_of(const struct index_record *record, uint64_t sequence) {
    uint32_t table;
    uint64_t key;
    memcpy(&table, record->key.bytes, sizeof table);
    memcpy(&key, record->key.bytes + sizeof table, sizeof key);
    return (struct change){be32toh(table), be64toh(key), sequence, record->value};
}

/* Lists the entries whose sequence numbers are above `low`, and `high` at most. */
static bool encode_list(struct change_builder *builder, const struct index_builder *index,
                        unsigned which, uint64_t low, uint64_t high, struct change_output *out) {
    enum { BODY_BYTES = CHANGE_PAGE_BYTES - CHECKSUM_BYTES };
    struct change_list *list = &builder->directory.lists[which];
    struct change_list found = {.offset = out->size, .oldest = UINT64_MAX};
    for (size_t i = 0; low < high && i < builder->count; i++) {
        uint64_t sequence = sequence_at(builder, i);
        if (sequence > low && sequence <= high) {
            found.oldest = min_u64(found.oldest, sequence);
            found.newest = max_u64(found.newest, sequence);
        }
    }
    if (!found.newest)
        return true;
    *list = found;
    if (!begin_page(out, list))
        return false;
    for (size_t i = 0; i < builder->count; i++) {
        uint64_t sequence = sequence_at(builder, i);
        if (sequence <= low || sequence > high)
            continue;
        if (out->size - out->page_start + MOST_CHANGE_BYTES > BODY_BYTES) {
            end_page(out, &builder->directory, which, BODY_BYTES);
            if (!begin_page(out, list))
                return false;
        }
        put_change(out, change_of(&index->records[i], sequence));
    }
    end_page(out, &builder->directory, which, out->size - out->page_start);
    list->bytes = out->size - list->offset;
    return true;
}

struct bytes change_builder_encode(struct change_builder *builder,
                                   const struct index_builder *index) {
    if (builder->error || index->error)
        return (struct bytes){0};
    assert(builder->count == index->count);
    uint64_t high = 0, seed = 0;
    for (size_t i = 0; i < builder->count; i++) {
        uint64_t sequence = sequence_at(builder, i);
        high = max_u64(high, sequence);
        seed = (seed + sequence + index->records[i].value.fingerprint) * 0x9e3779b97f4a7c15;
    }
    builder->directory = (struct change_directory){.seed = seed};
    struct change_output out = {0};
    for (unsigned list = 0; list < CHANGE_LISTS; list++) {
        unsigned bits = LIST_RATIO_BITS * (CHANGE_LISTS - 1 - list);
        uint64_t low = bits ? threshold_for(builder, builder->count >> bits, high) : 0;
        if (!encode_list(builder, index, list, low, high, &out)) {
            builder->error = ENOMEM;
            free(out.bytes);
            return (struct bytes){0};
        }
        high = low;
    }
    builder->bytes = out.size;
    return (struct bytes){out.bytes, out.size};
}

struct change_directory change_builder_directory(const struct change_builder *builder,
                                                 uint64_t offset, uint64_t file_seed) {
    struct change_directory directory = builder->directory;
    for (unsigned list = 0; list < CHANGE_LISTS; list++)
        directory.lists[list].offset += offset;
    directory.checksum = directory_checksum(&directory, file_seed);
    return directory;
}

void change_builder_free(struct change_builder *builder) {
    free(builder->sequences);
    *builder = (struct change_builder){0};
}

/* ---- Reading ---- */

bool change_directory_is_valid(const struct change_directory *directory, uint64_t file_seed) {
    return directory->checksum == directory_checksum(directory, file_seed);
}

size_t change_page_bytes(const struct change_list *list, uint64_t number) {
    return min_u64(list->bytes - min_u64(list->bytes, number * CHANGE_PAGE_BYTES),
                   CHANGE_PAGE_BYTES);
}

bool change_page_open(struct change_page *page, const struct change_directory *directory,
                      unsigned which, uint64_t number, const uint8_t *bytes) {
    const struct change_list *list = &directory->lists[which];
    size_t size = change_page_bytes(list, number);
    uint64_t checksum;
    if (size < sizeof checksum)
        return false;
    size -= sizeof checksum;
    memcpy(&checksum, bytes + size, sizeof checksum);
    *page = (struct change_page){.at = bytes,
                                 .end = bytes + size,
                                 .newest = list->newest,
                                 .uniform = list->oldest == list->newest};
    return checksum == page_checksum(bytes, size, directory->seed, which, number);
}

bool change_page_next(struct change_page *page) {
    if (page->at >= page->end || !*page->at)
        return false;
    struct change *change = &page->change;
    uint64_t first = varint_take(&page->at), zigzag = first >> KIND_BITS;
    page->gap += (uint32_t)(zigzag & 1 ? ~(zigzag >> 1) : zigzag >> 1);
    change->entry.offset += page->gap;
    if (first & NEW_TABLE) {
        change->table = (uint32_t)varint_take(&page->at);
        change->key = 0;
    }
    change->key += varint_take(&page->at);
    change->sequence = page->newest - (page->uniform ? 0 : varint_take(&page->at));
    memcpy(&change->entry.fingerprint, page->at, sizeof change->entry.fingerprint);
    page->at += sizeof change->entry.fingerprint;
    return true;
}
