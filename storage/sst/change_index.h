/* The change index of an SST file: for each entry, the sequence number of the change that made it.
 * A delta finds its rows there, and a compaction merges those of its inputs for its output. An
 * entry that the index does not list, as in a file that has none, has sequence number 0.
 *
 * It has three lists, each in key order: the newest entries, up to a 1,024th of the file's; the
 * next, up to a 32nd; and the rest. So reading the changes after some number costs little more than
 * those changes. A list is pages that end with a checksum. docs/storage.md has the bytes. */
#ifndef EMBC_STORAGE_SST_CHANGE_INDEX_H
#define EMBC_STORAGE_SST_CHANGE_INDEX_H

#include "storage/sst/hash_index.h"

#ifdef __cplusplus
extern "C" {
#endif

enum {
    CHANGE_LISTS = 3,
    CHANGE_PAGE_BYTES = 16 << 10,
    /* The most that one change takes, and so how far change_page_next() may read past a page. */
    MOST_CHANGE_BYTES = 48,
    /* The RAM that a row takes until its file is finished, with RocksDB's two copies. */
    CHANGE_INDEX_BYTES_PER_ROW = 36,
};

struct change {
    uint32_t table;
    uint64_t key;
    uint64_t sequence;
    struct index_value entry;
};

struct change_list {
    uint64_t offset, bytes;
    uint64_t oldest, newest; /* of its sequence numbers; 0 if it is empty */
};

/* Where a file has its change index. It is stored as it is, after the hash index. */
struct change_directory {
    struct change_list lists[CHANGE_LISTS];
    uint64_t seed;     /* of the pages' checksums; it depends on all of the file's entries */
    uint64_t checksum; /* of the fields above, seeded as the hash index is */
};

/* ---- Building ---- */

/* The sequence numbers of the entries of an index builder. All zeros is an empty one. */
struct change_builder {
    uint64_t common;     /* that of every entry, while `sequences` is NULL */
    uint64_t *sequences; /* [count] */
    size_t count, capacity;
    struct change_directory directory; /* with offsets from the start of the index */
    uint64_t bytes;                    /* of the index, once it is encoded */
    int error;                         /* the first, as an errno value */
};

/* Call it once for each call of index_builder_add(). */
void change_builder_add(struct change_builder *, uint64_t sequence);
/* The index, or no bytes if no entry is listed or after an error. Release them with free(). */
struct bytes change_builder_encode(struct change_builder *, const struct index_builder *);
/* The directory of an index that begins at `offset` in its file. */
struct change_directory change_builder_directory(const struct change_builder *, uint64_t offset,
                                                 uint64_t file_seed);
void change_builder_free(struct change_builder *);

/* ---- Reading ---- */

bool change_directory_is_valid(const struct change_directory *, uint64_t file_seed);

/* A place in a page. Each change is stored as its difference from the one before. */
struct change_page {
    const uint8_t *at, *end;
    uint64_t newest;
    bool uniform; /* all have the list's newest sequence number, so it is not stored */
    uint32_t gap; /* between the last two entries */
    struct change change;
};

/* The number of bytes in a list's page, which is 0 after the last. */
size_t change_page_bytes(const struct change_list *, uint64_t number);
/* Returns false if the page's checksum does not match. */
bool change_page_open(struct change_page *, const struct change_directory *, unsigned list,
                      uint64_t number, const uint8_t *bytes);
/* Moves `change` to the next one, or returns false at the page's end. */
bool change_page_next(struct change_page *);

#ifdef __cplusplus
}
#endif
#endif
