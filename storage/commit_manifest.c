#include "storage/commit_manifest.h"

#include "protocol/base/memory.h"
#include "protocol/base/util.h"

#include <inttypes.h>
#include <stdlib.h>
#include <string.h>
#include <xxhash.h>

_Static_assert(__BYTE_ORDER__ == __ORDER_LITTLE_ENDIAN__, "fields are stored as they lie");

static const char magic[8] = "embcache";

/* The files, the watermarks, RocksDB's MANIFEST, the catalog and the checksum follow it. */
struct manifest_header {
    char magic[8];
    uint64_t format;
    uint64_t step_count;
    int64_t unix_ns;
    uint64_t manifest_number;
    uint64_t file_count, watermark_count, manifest_bytes, catalog_bytes;
};

struct stored_file {
    struct sst_metadata metadata;
    uint64_t number;
};

/* Format 1 has no place for a history, so it is stored as further watermarks of a table that cannot
 * exist: this head, and then the engine's bytes. A daemon that keeps no history copies those into
 * its own commits, where the seal shows that they are out of date. */
#define HISTORY_TABLE UINT64_MAX

struct history_head {
    uint64_t seal; /* the checksum of the header and the list of files */
    struct catalog_history history;
};

void commit_manifest_free(struct commit_manifest *manifest) {
    live_files_free(&manifest->files);
    watermarks_free(&manifest->watermarks);
    free(manifest->catalog.bytes);
    *manifest = (struct commit_manifest){0};
}

/* Format 1 has only the table and the stamp of its rows. */
static size_t watermark_bytes(const struct manifest_header *header) {
    return header->format == 1 ? offsetof(struct table_watermark, expiry.rows.rank)
                               : sizeof(struct table_watermark);
}

/* What one watermark holds of a history. */
static size_t piece_bytes(const struct manifest_header *header) {
    return watermark_bytes(header) - sizeof(uint64_t);
}

static uint64_t seal_of(const struct manifest_header *header, const void *file) {
    return XXH3_64bits(file, sizeof *header + header->file_count * sizeof(struct stored_file));
}

static uint64_t file_bytes(const struct manifest_header *header) {
    return sizeof *header + header->file_count * sizeof(struct stored_file) +
           header->watermark_count * watermark_bytes(header) + header->manifest_bytes +
           header->catalog_bytes + CHECKSUM_BYTES;
}

static char *append(char *at, const void *data, size_t size) {
    return size ? mempcpy(at, data, size) : at;
}

static struct manifest_header header_of(const struct commit_manifest *manifest) {
    struct manifest_header header = {.format = max_u64(manifest->catalog.format, 1),
                                     .step_count = manifest->catalog.step_count,
                                     .unix_ns = manifest->unix_ns,
                                     .manifest_number = manifest->files.manifest_number,
                                     .file_count = manifest->files.count,
                                     .watermark_count = manifest->watermarks.count,
                                     .manifest_bytes = manifest->files.manifest.size,
                                     .catalog_bytes = manifest->catalog.size};
    memcpy(header.magic, magic, sizeof magic);
    const struct catalog_history *history = &manifest->catalog.history;
    if (history->origin)
        header.watermark_count +=
            divide_up(sizeof(struct history_head) + history->size, piece_bytes(&header));
    return header;
}

uint64_t commit_manifest_bytes(const struct commit_manifest *manifest) {
    struct manifest_header header = header_of(manifest);
    return file_bytes(&header);
}

/* Where this byte of a history is, from the start of its first watermark. */
static size_t place_of(const struct manifest_header *header, size_t at) {
    return at + (at / piece_bytes(header) + 1) * sizeof(uint64_t);
}

static char *append_history(char *at, const struct manifest_header *header, const void *file,
                            const struct catalog *catalog) {
    struct history_head head = {seal_of(header, file), catalog->history};
    size_t size = sizeof head + head.history.size;
    char stored[sizeof head];
    memcpy(stored, &head, sizeof head);
    for (size_t i = 0; i < sizeof head; i++)
        at[place_of(header, i)] = stored[i];
    for (size_t i = 0; i < head.history.size; i++)
        at[place_of(header, sizeof head + i)] = ((const char *)catalog->bytes)[catalog->size + i];
    for (size_t done = 0; done < size; done += piece_bytes(header), at += watermark_bytes(header))
        memcpy(at, &(uint64_t){HISTORY_TABLE}, sizeof(uint64_t));
    return at;
}

embc_status commit_manifest_encode(const struct commit_manifest *manifest, struct bytes *bytes,
                                   embc_error *error) {
    struct manifest_header header = header_of(manifest);
    *bytes = (struct bytes){memory_new(file_bytes(&header), 1), file_bytes(&header)};
    if (!bytes->data)
        return FAIL_NO_MEMORY(error, "a commit");
    char *at = append(bytes->data, &header, sizeof header);
    for (size_t i = 0; i < manifest->files.count; i++) {
        struct stored_file file = {sst_file_metadata(manifest->files.items[i].sst),
                                   manifest->files.items[i].number};
        at = append(at, &file, sizeof file);
    }
    for (size_t i = 0; i < manifest->watermarks.count; i++)
        at = append(at, &manifest->watermarks.items[i], watermark_bytes(&header));
    if (manifest->catalog.history.origin)
        at = append_history(at, &header, bytes->data, &manifest->catalog);
    at = append(at, manifest->files.manifest.data, manifest->files.manifest.size);
    append(at, manifest->catalog.bytes, manifest->catalog.size);
    bytes_set_checksum(*bytes);
    return EMBC_OK;
}

static void *take(const char **at, size_t size) {
    void *copy = memory_new(size, 1);
    if (copy)
        memcpy(copy, *at, size);
    *at += size;
    return copy;
}

/* `pieces` are the watermarks that hold its history, and `at` is the catalog. */
static bool decode_catalog(const struct manifest_header *header, const void *file,
                           const char *pieces, size_t piece_count, const char *at,
                           struct catalog *catalog) {
    struct history_head head = {0};
    size_t size = piece_count * piece_bytes(header);
    for (size_t i = 0; i < min_u64(size, sizeof head); i++)
        ((char *)&head)[i] = pieces[place_of(header, i)];
    head.history.forked_from[EMBC_MAX_NAME] = '\0';
    if (size < sizeof head || head.history.size > size - sizeof head || !head.history.origin ||
        head.seal != seal_of(header, file))
        head.history = (struct catalog_history){
            .origin =
                XXH3_64bits_withSeed(at, header->catalog_bytes, (uint64_t)header->unix_ns) | 1,
            .sequence = head.history.sequence};
    char *bytes = memory_new(header->catalog_bytes + head.history.size, 1);
    if (!bytes)
        return false;
    memcpy(bytes, at, header->catalog_bytes);
    for (size_t i = 0; i < head.history.size; i++)
        bytes[header->catalog_bytes + i] = pieces[place_of(header, sizeof head + i)];
    *catalog = (struct catalog){bytes, header->catalog_bytes, header->step_count,
                                (uint32_t)header->format, head.history};
    return true;
}

static bool decode_parts(const struct manifest_header *header, const char *file_start,
                         struct sst_registry *registry, struct commit_manifest *manifest) {
    const char *at = file_start + sizeof *header;
    for (size_t i = 0; i < header->file_count; i++, at += sizeof(struct stored_file)) {
        struct stored_file stored;
        memcpy(&stored, at, sizeof stored);
        struct sst_file *file = sst_file_find(registry, stored.metadata);
        bool added = file && live_files_add(&manifest->files, file, stored.number);
        sst_file_unref(file);
        if (!added)
            return false;
    }
    manifest->watermarks.version = 1;
    manifest->watermarks.items =
        memory_new(header->watermark_count, sizeof(struct table_watermark));
    if (!manifest->watermarks.items)
        return false;
    size_t left = header->watermark_count;
    for (; left && memcmp(at, &(uint64_t){HISTORY_TABLE}, sizeof(uint64_t)) != 0; left--) {
        memcpy(&manifest->watermarks.items[manifest->watermarks.count++], at,
               watermark_bytes(header));
        at += watermark_bytes(header);
    }
    const char *pieces = at;
    at += left * watermark_bytes(header);
    manifest->files.manifest =
        (struct bytes){take(&at, header->manifest_bytes), header->manifest_bytes};
    manifest->files.manifest_number = header->manifest_number;
    manifest->unix_ns = header->unix_ns;
    return manifest->files.manifest.data &&
           decode_catalog(header, file_start, pieces, left, at, &manifest->catalog);
}

embc_status commit_manifest_decode(struct bytes bytes, const char *path,
                                   struct sst_registry *registry, struct commit_manifest *manifest,
                                   embc_error *error) {
    *manifest = (struct commit_manifest){0};
    struct manifest_header header;
    if (bytes.size < sizeof header || memcmp(bytes.data, magic, sizeof magic) != 0)
        return FAIL(error, EMBC_CORRUPT, "%s is damaged: it is not a commit", path);
    memcpy(&header, bytes.data, sizeof header);
    if (header.format < 1 || header.format > STORAGE_FORMAT)
        return FAIL(error, EMBC_VERSION, "%s has format %" PRIu64 ", and this build reads 1 to %d",
                    path, header.format, STORAGE_FORMAT);
    uint64_t largest = max_u64(max_u64(header.file_count, header.watermark_count),
                               max_u64(header.manifest_bytes, header.catalog_bytes));
    if (largest > bytes.size || file_bytes(&header) != bytes.size)
        return FAIL(error, EMBC_CORRUPT, "%s is damaged: its parts do not add up", path);
    if (decode_parts(&header, bytes.data, registry, manifest))
        return EMBC_OK;
    commit_manifest_free(manifest);
    return FAIL_NO_MEMORY(error, path);
}
