#include "daemon/engine/dedup.h"

#include "daemon/cache/hash.h"
#include "protocol/base/util.h"

#include <string.h>

uint64_t dedup_table_size(uint32_t key_count) {
    return UINT64_C(1) << log2_up(3 * (uint64_t)key_count + 2);
}

uint32_t dedup_keys(const uint64_t *restrict keys, uint32_t count, uint64_t seed,
                    uint32_t *restrict table, uint32_t *restrict rows,
                    uint64_t *restrict distinct) {
    uint64_t size = dedup_table_size(count);
    unsigned shift = 64 - log2_up(size);
    memset(table, 0xff, size * sizeof *table);

    /* First, where each key was first used. Whether a key is new cannot be predicted, so an empty
     * entry reads as this very use, and only a collision branches. */
    for (uint32_t i = 0; i < count; i++) {
        uint64_t key = keys[i];
        uint64_t at = hash_key(key, seed) >> shift;
        uint32_t first = table[at] < i ? table[at] : i;
        while (__builtin_expect(keys[first] != key, 0)) {
            at = (at + 1) & (size - 1);
            first = table[at] < i ? table[at] : i;
        }
        table[at] = rows[i] = first;
    }

    uint32_t row_count = 0;
    for (uint32_t i = 0; i < count; i++) {
        uint32_t first = rows[i];
        rows[i] = row_count;
        distinct[row_count] = keys[i];
        row_count += first == i;
        rows[i] = rows[first];
    }
    return row_count;
}

uint32_t dedup_transpose(uint32_t *restrict rows, uint32_t begin, uint32_t end, uint32_t first_row,
                         uint32_t row_count, uint32_t *restrict starts, struct use_arrays in,
                         struct use_arrays out) {
    memset(starts, 0, row_count * sizeof *starts);
    for (uint32_t i = begin; i < end; i++)
        starts[rows[i]]++;

    /* With a transpose, each start is at first its row's end, and moves back as uses are placed. */
    uint32_t most = 0;
    uint32_t total = begin;
    for (uint32_t row = 0; row < row_count; row++) {
        uint32_t uses = starts[row];
        most = uses > most ? uses : most;
        starts[row] = out.bags ? total + uses : total;
        total += uses;
    }

    if (!out.bags) {
        for (uint32_t i = begin; i < end; i++)
            rows[i] += first_row;
        return most;
    }
    for (uint32_t i = end; i-- > begin;) {
        uint32_t to = --starts[rows[i]];
        rows[i] += first_row;
        out.bags[to] = in.bags[i];
        if (out.features)
            out.features[to] = in.features[i];
        if (out.scales)
            out.scales[to] = in.scales[i];
    }
    return most;
}
