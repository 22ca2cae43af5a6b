/* Which shard owns a key. Stores depend on it, so it never changes. */
#include "client/embcache.h"

/* SplitMix64's output function, whose top 32 bits are scaled to `shards`. */
void embc_shard_of(const uint64_t *keys, size_t count, uint32_t shards, int64_t *owners) {
    for (size_t i = 0; i < count; i++) {
        uint64_t mixed = (keys[i] ^ keys[i] >> 30) * 0xBF58476D1CE4E5B9;
        mixed = (mixed ^ mixed >> 27) * 0x94D049BB133111EB;
        owners[i] = (int64_t)(((mixed ^ mixed >> 31) >> 32) * shards >> 32);
    }
}

void embc_split_bags(const uint64_t *keys, const int64_t *owners, const int64_t *offsets,
                     size_t bag_count, uint32_t shards, uint64_t *split_keys,
                     int64_t *split_offsets) {
    /* Until the end, a shard's first offset is where its next key goes. */
    size_t stride = bag_count + 1;
    for (size_t shard = 0; shard < shards; shard++)
        split_offsets[shard * stride] = 0;
    for (int64_t i = 0, count = offsets[bag_count]; i < count; i++)
        split_offsets[owners[i] * stride]++;
    for (size_t shard = 0, start = 0; shard < shards; shard++) {
        size_t count = (size_t)split_offsets[shard * stride];
        split_offsets[shard * stride] = (int64_t)start;
        start += count;
    }
    for (size_t bag = 0; bag < bag_count; bag++) {
        for (int64_t i = offsets[bag], end = offsets[bag + 1]; i < end; i++)
            split_keys[split_offsets[owners[i] * stride]++] = keys[i];
        for (size_t shard = 0; shard < shards; shard++)
            split_offsets[shard * stride + bag + 1] = split_offsets[shard * stride];
    }
    int64_t start = 0;
    for (int64_t *own = split_offsets; own < split_offsets + shards * stride; own += stride) {
        int64_t end = own[0];
        own[0] = 0;
        for (size_t bag = 1; bag <= bag_count; bag++)
            own[bag] -= start;
        start = end;
    }
}
