/* A run's guide: a hash table from each key to where its entry lies in the file. It follows
 * RocksDB's table there, in pages, and a key is looked for in one page only. So one look, nearly
 * always at one cache line, does the work of a filter and of an index. */
#ifndef EMBC_STORAGE_GUIDE_H
#define EMBC_STORAGE_GUIDE_H

#include "storage/disk.h"
#include "storage/entry.h"

#ifdef __cplusplus
extern "C" {
#endif

enum {
    GUIDE_BUCKET_ENTRIES = 8,
    GUIDE_PAGE_BUCKETS = 63,
    GUIDE_DRAFT_BYTES_PER_ROW = 31, /* of RAM, while its run is written */
};

/* A key whose own bucket is full is in the next one that was not, going round within the page. */
struct guide_bucket {
    uint16_t tags[GUIDE_BUCKET_ENTRIES];
    uint16_t proofs[GUIDE_BUCKET_ENTRIES];  /* see entry_proof() */
    uint32_t offsets[GUIDE_BUCKET_ENTRIES]; /* filled from the first; 0 where there is none */
};

struct guide_page {
    struct guide_bucket buckets[GUIDE_PAGE_BUCKETS];
    char zeros[56];
    uint64_t checksum; /* of the page up to here */
};

struct guide_lead {
    uint32_t offset; /* of an entry in the file */
    uint16_t proof;
};

/* ---- Reading ---- */

/* Where a key belongs. */
struct guide_spot {
    uint32_t page;
    uint16_t bucket;
    uint16_t tag;
};

struct guide_spot guide_spot_of(const struct entry_key *, uint64_t seed, uint32_t page_count);
bool guide_page_is_whole(const struct guide_page *, uint64_t seed, uint32_t number);

/* An entry that may be the key's, after passing over `passed` such; or offset 0. About one look in
 * 7,000 gives another key's. */
struct guide_lead guide_candidate(const struct guide_page *, struct guide_spot, uint32_t passed);

/* ---- Writing ---- */

/* All zeros is an empty one. */
struct guide_draft {
    struct guide_note *notes;
    size_t count, capacity;
    int error; /* the first, as an errno value */
};

void guide_draft_add(struct guide_draft *, const struct entry_key *, uint64_t offset,
                     uint16_t proof);
/* Gives 0 or an errno value. Release the pages with free(). */
int guide_draft_finish(const struct guide_draft *, uint64_t seed, struct bytes *pages);
void guide_draft_free(struct guide_draft *);

#ifdef __cplusplus
}
#endif
#endif
