#include "storage/order.h"

enum { KEY_DIGITS = 8, DIGITS = 12 };

static inline uint8_t digit_of(const struct ordered *item, unsigned digit) {
    return (uint8_t)(digit < KEY_DIGITS ? item->key >> 8 * digit
                                        : item->table >> 8 * (digit - KEY_DIGITS));
}

/* A radix sort, which skips the digits that all rows share. */
struct ordered *order_rows(struct ordered *items, size_t count) {
    struct ordered varying = {0}, *from = items, *to = items + count;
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
        struct ordered *sorted = to;
        to = from;
        from = sorted;
    }
    return from;
}
