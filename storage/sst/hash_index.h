/* The hash index of an SST file: an immutable hash table from each key to the offset of its entry.
 * It follows RocksDB's table in the file. It does the work of both a Bloom filter and a block
 * index, nearly always with one cache line.
 *
 * It is an array of pages, and a key can be in one page only. Within a page it is a bucketed hash
 * table with linear probing, which stores a 16-bit tag in place of each key:
 *
 *     hash   = XXH3(key, seed)
 *     page   = (hash >> 32) * page_count >> 32
 *     bucket = (hash >> 16 & 0xffff) * 63 >> 16
 *     tag    = hash & 0xffff
 */
#ifndef EMBC_STORAGE_SST_HASH_INDEX_H
#define EMBC_STORAGE_SST_HASH_INDEX_H

#include "storage/io/disk.h"
#include "storage/sst/entry.h"

#ifdef __cplusplus
extern "C" {
#endif

enum {
    INDEX_BUCKET_SLOTS = 8,
    INDEX_PAGE_BUCKETS = 63,
    /* The RAM that building an index takes: 20 bytes for the builder's record, 11 for the pages. */
    INDEX_BUILDER_BYTES_PER_ROW = 31,
};

/* If a key's own bucket is full, it goes into the next that is not, wrapping around in the page. */
struct index_bucket {
    uint16_t tags[INDEX_BUCKET_SLOTS];
    uint16_t fingerprints[INDEX_BUCKET_SLOTS]; /* see entry_fingerprint() */
    uint32_t offsets[INDEX_BUCKET_SLOTS];      /* filled from the first slot on; 0 in a free slot */
};

struct index_page {
    struct index_bucket buckets[INDEX_PAGE_BUCKETS];
    char zeros[56];
    uint64_t checksum; /* of the page up to here */
};

/* What the index stores for a key. */
struct index_value {
    uint32_t offset; /* of the entry in the file */
    uint16_t fingerprint;
};

/* ---- Reading ---- */

/* Where a key hashes to. */
struct index_position {
    uint32_t page;
    uint16_t bucket;
    uint16_t tag;
};

struct index_position hash_index_position(const struct entry_key *, uint64_t seed,
                                          uint32_t page_count);
/* Checks the checksum of the page that has this number in its index. */
bool hash_index_page_is_valid(const struct index_page *, uint64_t seed, uint32_t number);

/* Returns the next value with the key's tag after skipping `skipped` such, or offset 0 if there is
 * none. About one probe in 7,000 matches another key's tag, so the caller must check the entry. */
struct index_value hash_index_probe(const struct index_page *, struct index_position,
                                    uint32_t skipped);

/* ---- Building ---- */

struct index_record {
    struct entry_key key;
    struct index_value value;
};

/* Collects the keys of a file while it is written. All zeros is an empty builder. */
struct index_builder {
    struct index_record *records;
    size_t count, capacity;
    int error; /* the first, as an errno value; index_builder_finish() returns it */
};

void index_builder_add(struct index_builder *, const struct entry_key *, uint64_t offset,
                       uint16_t fingerprint);
/* Returns 0 or an errno value. Release the pages with free(). */
int index_builder_finish(const struct index_builder *, uint64_t seed, struct bytes *pages);
void index_builder_free(struct index_builder *);

#ifdef __cplusplus
}
#endif
#endif
