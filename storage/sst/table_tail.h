/* The end of a RocksDB table of format_version 5: its properties, its list of meta blocks and its
 * footer.
 *
 * The change index has to lie within the table, since format 1 has room for nothing else, and a
 * property is the one way to have RocksDB write bytes of ours there. But RocksDB keeps the
 * properties of every open table in RAM. So the index is written as the first property, and the
 * list of meta blocks is then made to say that the properties begin after it. */
#ifndef EMBC_STORAGE_SST_TABLE_TAIL_H
#define EMBC_STORAGE_SST_TABLE_TAIL_H

#include <stdbool.h>
#include <stddef.h>
#include <stdint.h>

#ifdef __cplusplus
extern "C" {
#endif

enum { TABLE_FOOTER_BYTES = 53 };

/* It sorts before all of RocksDB's own. */
#define CHANGE_PROPERTY "embcache.changes"

/* `tail` is the last `size` bytes of a table of `table_bytes`, whose CHANGE_PROPERTY has a value of
 * `value_bytes`. Gives the offset of that value. Returns false if the table is not laid out as
 * expected, and then changes nothing. */
bool table_tail_hide_property(uint8_t *tail, size_t size, uint64_t table_bytes,
                              uint64_t value_bytes, uint64_t *value_offset);

#ifdef __cplusplus
}
#endif
#endif
