#include "storage/image.h"

#include "protocol/base/memory.h"
#include "protocol/base/util.h"

#include <inttypes.h>
#include <stdlib.h>
#include <string.h>

_Static_assert(__BYTE_ORDER__ == __ORDER_LITTLE_ENDIAN__, "fields are stored as they lie");

static const char magic[8] = "embcache";

/* The runs, the floors, the manifest, the catalog and the seal follow it. */
struct header {
    char magic[8];
    uint64_t format;
    uint64_t step_count;
    int64_t unix_ns;
    uint64_t manifest_number;
    uint64_t run_count, floor_count, manifest_bytes, catalog_bytes;
};

struct stored_run {
    struct run_facts facts;
    uint64_t number;
};

bool image_add_run(struct image *image, struct run *run, uint64_t number) {
    struct image_run *runs = memory_resize(image->runs, image->run_count + 1, sizeof *runs);
    if (!runs)
        return false;
    runs[image->run_count++] = (struct image_run){run_hold(run), number};
    image->runs = runs;
    return true;
}

uint64_t image_bytes(const struct image *image) {
    uint64_t bytes = 0;
    for (size_t i = 0; i < image->run_count; i++)
        bytes += run_facts(image->runs[i].run).size;
    return bytes;
}

void image_free(struct image *image) {
    free(image->manifest.data);
    free(image->floors.items);
    free(image->catalog.bytes);
    for (size_t i = 0; i < image->run_count; i++)
        run_release(image->runs[i].run);
    free(image->runs);
    *image = (struct image){0};
}

static uint64_t file_bytes(const struct header *header) {
    return sizeof *header + header->run_count * sizeof(struct stored_run) +
           header->floor_count * sizeof(struct floor) + header->manifest_bytes +
           header->catalog_bytes + SEAL_BYTES;
}

static char *append(char *at, const void *data, size_t size) {
    return size ? mempcpy(at, data, size) : at;
}

embc_status image_encode(const struct image *image, struct bytes *bytes, embc_error *error) {
    struct header header = {.format = STORAGE_FORMAT,
                            .step_count = image->catalog.step_count,
                            .unix_ns = image->unix_ns,
                            .manifest_number = image->manifest_number,
                            .run_count = image->run_count,
                            .floor_count = image->floors.count,
                            .manifest_bytes = image->manifest.size,
                            .catalog_bytes = image->catalog.size};
    memcpy(header.magic, magic, sizeof magic);
    *bytes = (struct bytes){memory_new(file_bytes(&header), 1), file_bytes(&header)};
    if (!bytes->data)
        return FAIL_NO_MEMORY(error, "a commit");
    char *at = append(bytes->data, &header, sizeof header);
    for (size_t i = 0; i < image->run_count; i++) {
        struct stored_run run = {run_facts(image->runs[i].run), image->runs[i].number};
        at = append(at, &run, sizeof run);
    }
    at = append(at, image->floors.items, image->floors.count * sizeof(struct floor));
    at = append(at, image->manifest.data, image->manifest.size);
    append(at, image->catalog.bytes, image->catalog.size);
    bytes_seal(*bytes);
    return EMBC_OK;
}

static void *take(const char **at, size_t size) {
    void *copy = memory_new(size, 1);
    if (copy)
        memcpy(copy, *at, size);
    *at += size;
    return copy;
}

static bool decode_parts(const struct header *header, const char *at, struct runs *runs,
                         struct image *image) {
    for (size_t i = 0; i < header->run_count; i++, at += sizeof(struct stored_run)) {
        struct stored_run stored;
        memcpy(&stored, at, sizeof stored);
        struct run *run = run_find(runs, stored.facts);
        bool added = run && image_add_run(image, run, stored.number);
        run_release(run);
        if (!added)
            return false;
    }
    image->floors.count = header->floor_count;
    image->floors.items = take(&at, header->floor_count * sizeof(struct floor));
    image->manifest = (struct bytes){take(&at, header->manifest_bytes), header->manifest_bytes};
    image->manifest_number = header->manifest_number;
    image->catalog = (struct catalog){take(&at, header->catalog_bytes), header->catalog_bytes,
                                      header->step_count};
    image->unix_ns = header->unix_ns;
    return image->floors.items && image->manifest.data && image->catalog.bytes;
}

embc_status image_decode(struct bytes bytes, const char *path, struct runs *runs,
                         struct image *image, embc_error *error) {
    *image = (struct image){0};
    struct header header;
    if (bytes.size < sizeof header || memcmp(bytes.data, magic, sizeof magic) != 0)
        return FAIL(error, EMBC_CORRUPT, "%s is damaged: it is not a commit", path);
    memcpy(&header, bytes.data, sizeof header);
    if (header.format != STORAGE_FORMAT)
        return FAIL(error, EMBC_VERSION, "%s has format %" PRIu64 ", and this build reads %d", path,
                    header.format, STORAGE_FORMAT);
    uint64_t largest = max_u64(max_u64(header.run_count, header.floor_count),
                               max_u64(header.manifest_bytes, header.catalog_bytes));
    if (largest > bytes.size || file_bytes(&header) != bytes.size)
        return FAIL(error, EMBC_CORRUPT, "%s is damaged: its parts do not add up", path);
    if (decode_parts(&header, (char *)bytes.data + sizeof header, runs, image))
        return EMBC_OK;
    image_free(image);
    return FAIL_NO_MEMORY(error, path);
}

/* Where the table is, or would go. */
static size_t place_of(const struct floors *floors, uint32_t table) {
    size_t low = 0, high = floors->count;
    while (low < high) {
        size_t middle = (low + high) / 2;
        if (floors->items[middle].table < table)
            low = middle + 1;
        else
            high = middle;
    }
    return low;
}

uint64_t floors_get(const struct floors *floors, uint32_t table) {
    size_t at = place_of(floors, table);
    return at < floors->count && floors->items[at].table == table ? floors->items[at].stamp : 0;
}

bool floors_raise(struct floors *floors, uint32_t table, uint64_t stamp) {
    size_t at = place_of(floors, table);
    if (at == floors->count || floors->items[at].table != table) {
        struct floor *items = memory_resize(floors->items, floors->count + 1, sizeof *items);
        if (!items)
            return false;
        memmove(items + at + 1, items + at, (floors->count++ - at) * sizeof *items);
        items[at] = (struct floor){table, 0};
        floors->items = items;
    }
    floors->items[at].stamp = max_u64(floors->items[at].stamp, stamp);
    return true;
}

bool floors_copy(struct floors *to, const struct floors *from) {
    *to = (struct floors){memory_new(from->count, sizeof *from->items), 0};
    if (to->items && from->count)
        memcpy(to->items, from->items, (to->count = from->count) * sizeof *from->items);
    return to->items != NULL;
}
