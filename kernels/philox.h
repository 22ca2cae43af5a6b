/* Philox4x32-10, the counter-based generator of Salmon et al., "Parallel Random Numbers: As Easy as
 * 1, 2, 3" (2011). Its rounds are written out, so that a loop over counters can be vectorised. */
#ifndef EMBC_PHILOX_H
#define EMBC_PHILOX_H

#include "kernels/lanes.h"

struct philox_block {
    uint32_t words[4];
};

SHARED struct philox_block philox_round(struct philox_block in, uint64_t key, uint32_t round) {
    uint64_t first = UINT64_C(0xD2511F53) * in.words[0];
    uint64_t second = UINT64_C(0xCD9E8D57) * in.words[2];
    uint32_t low_key = (uint32_t)key + round * 0x9E3779B9U;
    uint32_t high_key = (uint32_t)(key >> 32) + round * 0xBB67AE85U;
    struct philox_block out = {{(uint32_t)(second >> 32) ^ in.words[1] ^ low_key, (uint32_t)second,
                                (uint32_t)(first >> 32) ^ in.words[3] ^ high_key, (uint32_t)first}};
    return out;
}

SHARED struct philox_block philox(struct philox_block block, uint64_t key) {
    block = philox_round(block, key, 0);
    block = philox_round(block, key, 1);
    block = philox_round(block, key, 2);
    block = philox_round(block, key, 3);
    block = philox_round(block, key, 4);
    block = philox_round(block, key, 5);
    block = philox_round(block, key, 6);
    block = philox_round(block, key, 7);
    block = philox_round(block, key, 8);
    return philox_round(block, key, 9);
}

#endif
