#include "storage/sst/row_sort.h"

enum { KEY_DIGITS = 8, DIGITS = 12 };

static inline uint8_t digit_of(const struct sortable_row *item, unsigned digit) {
    return (uint8_t)(digit < KEY_DIGITS ? item->key >> 8 * digit
                                        : item->table >> 8 * (digit - KEY_DIGITS));
}

/* An LSD radix sort with 8-bit digits. It skips each digit that is the same in all rows. */
struct sortable_row *sort_rows(struct sortable_row *items, size_t count) {
    struct sortable_row varying = {0}, *from = items, *to = items + count;
    for (size_t i = 1; i < count; i++) {
        varying.key |= items[i].key ^ items[0].key;
        varying.table |= items[i].table ^ items[0].table;
    }
    for (unsigned digit = 0; digit < DIGITS; digit++) {
        if (!digit_of(&varying, digit))
            continue;
        size_t starts[257] = {0};
        for (size_t i = 0; i < count; i++)
            starts[digit_of(&from[i], digit) + 1]++;
        for (unsigned value = 1; value < 256; value++)
            starts[value] += starts[value - 1];
        for (size_t i = 0; i < count; i++)
            to[starts[digit_of(&from[i], digit)]++] = from[i];
        struct sortable_row *sorted = to;
        to = from;
        from = sorted;
    }
    return from;
}
