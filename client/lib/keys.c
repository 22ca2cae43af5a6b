/* Keys for ids that are strings. Stores depend on them, so they never change. */
#include "client/embcache.h"

#define XXH_INLINE_ALL
#include <xxhash.h>

uint64_t embc_key_of(const char *id, size_t bytes) {
    return XXH3_64bits(id, bytes);
}

void embc_keys_of(const char *ids, const int64_t *offsets, size_t count, uint64_t *keys) {
    for (size_t i = 0; i < count; i++)
        keys[i] = embc_key_of(ids + offsets[i], (size_t)(offsets[i + 1] - offsets[i]));
}
