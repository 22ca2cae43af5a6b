/* Rows in the order that they have on disk: by table, then by key. */
#ifndef EMBC_STORAGE_ORDER_H
#define EMBC_STORAGE_ORDER_H

#include <stddef.h>
#include <stdint.h>

struct ordered {
    uint64_t key;
    uint32_t table;
    uint32_t place; /* where the caller has the row */
};

/* `items` has room for twice `count`. Returns the half that holds them sorted. */
struct ordered *order_rows(struct ordered *items, size_t count);

#endif
