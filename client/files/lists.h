/* Arrays that grow one item at a time, and need no field for their capacity. */
#ifndef EMBC_LISTS_H
#define EMBC_LISTS_H

#include <stdbool.h>
#include <stdlib.h>
#include <string.h>

/* Makes room for one more item; the capacity doubles at each power of two. Pass the address of the
 * array's pointer. Returns false when out of memory. */
static inline bool list_grow(void *items_address, size_t count, size_t item_bytes) {
    void *items;
    memcpy(&items, items_address, sizeof items);
    if ((count & (count - 1)) == 0 && !(items = reallocarray(items, 2 * count + 1, item_bytes)))
        return false;
    memcpy(items_address, &items, sizeof items);
    return true;
}

#endif
