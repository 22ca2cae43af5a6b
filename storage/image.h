/* An image: all that is needed to open a model's rows as they were at one cut. With a catalog, it
 * is what the file of a commit or a snapshot holds. */
#ifndef EMBC_STORAGE_IMAGE_H
#define EMBC_STORAGE_IMAGE_H

#include "storage/runs.h"
#include "storage/storage.h"

#ifdef __cplusplus
extern "C" {
#endif

enum { STORAGE_FORMAT = 1 };

struct image_run {
    struct run *run; /* held */
    uint64_t number; /* in the manifest; or 0 for a run to ingest on top, in this order */
};

/* A merge may drop the table's rows with stamps below this. A dropped table's is UINT64_MAX. */
struct floor {
    uint64_t table;
    uint64_t stamp;
};

struct floors {
    struct floor *items; /* sorted by table */
    size_t count;
};

/* All zeros is the image of no rows. */
struct image {
    struct bytes manifest; /* RocksDB's */
    uint64_t manifest_number;
    struct image_run *runs;
    size_t run_count;
    struct floors floors;
    struct catalog catalog;
    int64_t unix_ns;
};

/* Takes a hold of its own. False when out of memory. */
bool image_add_run(struct image *, struct run *, uint64_t number);
uint64_t image_bytes(const struct image *);
void image_free(struct image *);

/* The sealed bytes of its file. Release them with free(). */
embc_status image_encode(const struct image *, struct bytes *, embc_error *);
/* The seal is not checked here. `path` is for messages. */
embc_status image_decode(struct bytes, const char *path, struct runs *, struct image *,
                         embc_error *);

/* These two return false when out of memory. */
bool floors_raise(struct floors *, uint32_t table, uint64_t stamp);
bool floors_copy(struct floors *to, const struct floors *from);
uint64_t floors_get(const struct floors *, uint32_t table);

#ifdef __cplusplus
}
#endif
#endif
