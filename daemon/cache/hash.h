/* The hash of a key, for tables in memory. Seeds are random, so that no client can choose keys
 * that collide. */
#ifndef EMBC_HASH_H
#define EMBC_HASH_H

#include <stdint.h>

static inline uint64_t hash_key(uint64_t key, uint64_t seed) {
    const uint64_t factor = UINT64_C(0x9e3779b97f4a7c15);
    uint64_t high = (uint64_t)((unsigned __int128)(key ^ seed) * factor >> 64);
    return ((key ^ seed) * factor ^ high) * UINT64_C(0xd1342543de82ef95);
}

#endif
