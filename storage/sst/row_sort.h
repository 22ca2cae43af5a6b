/* Sorts rows into the order that they have in an SST file: by table, then by key. */
#ifndef EMBC_STORAGE_SST_ROW_SORT_H
#define EMBC_STORAGE_SST_ROW_SORT_H

#include <stddef.h>
#include <stdint.h>

struct sortable_row {
    uint64_t key;
    uint32_t table;
    uint32_t place; /* the caller's own index or address of the row */
};

/* `items` has room for twice `count`, and the rows are in its first half. Returns whichever half
 * holds them sorted. */
struct sortable_row *sort_rows(struct sortable_row *items, size_t count);

#endif
