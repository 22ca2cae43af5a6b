#include "daemon/cache/index.h"

#include "protocol/base/memory.h"
#include "protocol/base/util.h"

#include <assert.h>

static struct bucket *next_bucket(const struct index *index, struct bucket *bucket) {
    return bucket + 1 == index->buckets + index->bucket_count ? index->buckets : bucket + 1;
}

void index_free(struct index *index) {
    memory_unmap(index->buckets, index->bucket_count * sizeof *index->buckets);
    index->buckets = NULL;
    index->bucket_count = 0;
}

enum { REHASH_SLOTS = 4096 };

struct rehash {
    struct index *index;
    const struct slot *slots;
    uint32_t used;
};

static void rehash_block(void *context, uint32_t block, uint32_t thread) {
    enum { AHEAD = 16 };
    (void)thread;
    const struct rehash *rehash = context;
    struct index *index = rehash->index;
    const struct slot *slots = rehash->slots;
    uint64_t end = min_u64(((uint64_t)block + 1) * REHASH_SLOTS, rehash->used);
    for (uint32_t i = block * REHASH_SLOTS; i < end; i++) {
        const struct slot *later = &slots[min_u64((uint64_t)i + AHEAD, end - 1)];
        prefetch_to_write(index_home(index, index_hash(index, later->table, later->key)));
        if (slots[i].table && !(slots[i].flags & SLOT_LOST))
            index_insert(index, index_hash(index, slots[i].table, slots[i].key), i);
    }
}

bool index_reserve(struct index *index, struct pool *pool, uint64_t slot_count,
                   const struct slot *slots, uint32_t used) {
    if (index->buckets && slot_count <= index->bucket_count * BUCKET_LOAD)
        return true;
    uint64_t count = UINT64_C(1) << log2_up(max_u64(64, divide_up(slot_count, BUCKET_LOAD)));
    struct bucket *buckets = memory_map(count * sizeof *buckets);
    if (!buckets)
        return false;
    index_free(index);
    index->buckets = buckets;
    index->bucket_count = count;
    pool_spread(pool, (uint32_t)divide_up(used, REHASH_SLOTS), used, rehash_block,
                &(struct rehash){index, slots, used});
    return true;
}

uint32_t index_find(const struct index *index, const struct slot *slots, uint32_t table,
                    uint64_t key) {
    uint64_t hash = index_hash(index, table, key);
    struct bucket *bucket = index_home(index, hash);
    for (uint64_t visited = 0; visited < index->bucket_count; visited++) {
        for (uint32_t bits = bucket_match(bucket, index_tag(hash)); bits; bits &= bits - 1) {
            uint32_t slot = bucket->slots[__builtin_ctz(bits)];
            if (slots[slot].key == key && slots[slot].table == table)
                return slot;
        }
        if (!bucket->passed)
            break;
        bucket = next_bucket(index, bucket);
    }
    return NO_SLOT;
}

/* Whoever swaps its tag for the 0 owns the entry. */
void index_insert(struct index *index, uint64_t hash, uint32_t slot) {
    for (struct bucket *bucket = index_home(index, hash);; bucket = next_bucket(index, bucket)) {
        for (uint32_t bits = bucket_match(bucket, 0); bits; bits &= bits - 1) {
            uint8_t empty = 0;
            if (__atomic_compare_exchange_n(&bucket->tags[__builtin_ctz(bits)], &empty,
                                            index_tag(hash), false, __ATOMIC_RELAXED,
                                            __ATOMIC_RELAXED)) {
                bucket->slots[__builtin_ctz(bits)] = slot;
                return;
            }
        }
        __atomic_add_fetch(&bucket->passed, 1, __ATOMIC_RELAXED);
    }
}

void index_remove(struct index *index, uint64_t hash, uint32_t slot) {
    for (struct bucket *bucket = index_home(index, hash);; bucket = next_bucket(index, bucket)) {
        for (uint32_t bits = bucket_match(bucket, index_tag(hash)); bits; bits &= bits - 1) {
            if (bucket->slots[__builtin_ctz(bits)] == slot) {
                __atomic_store_n(&bucket->tags[__builtin_ctz(bits)], 0, __ATOMIC_RELAXED);
                return;
            }
        }
        uint32_t passed = __atomic_fetch_sub(&bucket->passed, 1, __ATOMIC_RELAXED);
        assert(passed > 0);
    }
}
