#include "storage/guide.h"

#include "protocol/base/memory.h"
#include "protocol/base/util.h"

#include <errno.h>
#include <stdlib.h>
#include <xxhash.h>

/* Three quarters of what a page holds, on average: six deviations short of filling it. */
enum { ROWS_PER_PAGE = 378, MOST_TRIES = 16 };

_Static_assert(sizeof(struct guide_page) == 4096, "a bucket is a cache line");

struct guide_note {
    struct entry_key key;
    struct guide_lead lead;
};

struct guide_spot guide_spot_of(const struct entry_key *key, uint64_t seed, uint32_t page_count) {
    uint64_t hash = XXH3_64bits_withSeed(key, sizeof *key, seed);
    return (struct guide_spot){(uint32_t)((hash >> 32) * page_count >> 32),
                               (uint16_t)(hash >> 16) * GUIDE_PAGE_BUCKETS >> 16, (uint16_t)hash};
}

static uint64_t page_checksum(const struct guide_page *page, uint64_t seed, uint32_t number) {
    return XXH3_64bits_withSeed(page, offsetof(struct guide_page, checksum), seed + number);
}

bool guide_page_is_whole(const struct guide_page *page, uint64_t seed, uint32_t number) {
    return page->checksum == page_checksum(page, seed, number);
}

static bool is_full(const struct guide_bucket *bucket) {
    return bucket->offsets[GUIDE_BUCKET_ENTRIES - 1] != 0;
}

struct guide_lead guide_candidate(const struct guide_page *page, struct guide_spot spot,
                                  uint32_t passed) {
    for (uint32_t step = 0; step < GUIDE_PAGE_BUCKETS; step++) {
        const struct guide_bucket *bucket =
            &page->buckets[(spot.bucket + step) % GUIDE_PAGE_BUCKETS];
#pragma GCC unroll 8
        for (uint32_t i = 0; i < GUIDE_BUCKET_ENTRIES; i++)
            if (bucket->tags[i] == spot.tag && passed-- == 0)
                return (struct guide_lead){bucket->offsets[i], bucket->proofs[i]};
        if (!is_full(bucket))
            break;
    }
    return (struct guide_lead){0};
}

void guide_draft_add(struct guide_draft *draft, const struct entry_key *key, uint64_t offset,
                     uint16_t proof) {
    if (offset > UINT32_MAX)
        draft->error = EFBIG;
    if (!draft->error && draft->count == draft->capacity) {
        draft->capacity = max_u64(2 * draft->capacity, 1024);
        struct guide_note *notes = memory_resize(draft->notes, draft->capacity, sizeof *notes);
        if (notes)
            draft->notes = notes;
        else
            draft->error = ENOMEM;
    }
    if (!draft->error)
        draft->notes[draft->count++] = (struct guide_note){*key, {(uint32_t)offset, proof}};
}

static bool enter(struct guide_page *page, struct guide_spot spot, struct guide_lead lead) {
    for (uint32_t step = 0; step < GUIDE_PAGE_BUCKETS; step++) {
        struct guide_bucket *bucket = &page->buckets[(spot.bucket + step) % GUIDE_PAGE_BUCKETS];
        uint32_t used = 0;
        for (uint32_t i = 0; i < GUIDE_BUCKET_ENTRIES; i++)
            used += bucket->offsets[i] != 0;
        if (used < GUIDE_BUCKET_ENTRIES) {
            bucket->tags[used] = spot.tag;
            bucket->proofs[used] = lead.proof;
            bucket->offsets[used] = lead.offset;
            return true;
        }
    }
    return false;
}

static bool enter_all(const struct guide_draft *draft, uint64_t seed, struct guide_page *pages,
                      uint32_t page_count) {
    enum { GROUP = 32 };
    for (size_t first = 0; first < draft->count; first += GROUP) {
        const struct guide_note *notes = draft->notes + first;
        struct guide_spot spots[GROUP];
        size_t count = min_u64(draft->count - first, GROUP);
        for (size_t i = 0; i < count; i++) {
            spots[i] = guide_spot_of(&notes[i].key, seed, page_count);
            __builtin_prefetch(pages[spots[i].page].buckets[spots[i].bucket].offsets, 1);
        }
        for (size_t i = 0; i < count; i++)
            if (!enter(&pages[spots[i].page], spots[i], notes[i].lead))
                return false;
    }
    return true;
}

int guide_draft_finish(const struct guide_draft *draft, uint64_t seed, struct bytes *out) {
    if (draft->error)
        return draft->error;
    uint32_t count = (uint32_t)(draft->count / ROWS_PER_PAGE + 1);
    for (int tries = 0; tries < MOST_TRIES; tries++, count += count / 8 + 1) {
        struct guide_page *pages = memory_new(count, sizeof *pages);
        if (!pages)
            return ENOMEM;
        if (enter_all(draft, seed, pages, count)) {
            for (uint32_t i = 0; i < count; i++)
                pages[i].checksum = page_checksum(&pages[i], seed, i);
            *out = (struct bytes){pages, count * sizeof *pages};
            return 0;
        }
        free(pages);
    }
    return EOVERFLOW;
}

void guide_draft_free(struct guide_draft *draft) {
    free(draft->notes);
    *draft = (struct guide_draft){0};
}
