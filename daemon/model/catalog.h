/* The catalog: what a commit holds of a model apart from its rows. Storage keeps it as opaque
 * bytes, under its own checksum. docs/storage.md has the format. */
#ifndef EMBC_CATALOG_H
#define EMBC_CATALOG_H

#include "protocol/base/table_spec.h"
#include "storage/storage.h"

/* The two kinds of key that a table counts. */
enum counted { COUNTED_ROWS, COUNTED_WAITING, COUNTED_KINDS };

struct table_record {
    struct table_info info;
    uint32_t store_id; /* what the store calls it; never used for another table */
    struct age_groups *groups[COUNTED_KINDS]; /* see row_count.h; NULL where none can expire */
};

struct model_record {
    uint64_t step_count;
    uint32_t last_store_id;
    uint32_t table_count;
    struct table_record *tables; /* by rising info.id */
    uint32_t format;             /* of the store that it needs; 0 stands for 1 */
};

/* Whether the first release could store a table that is declared so, and read its rows. */
bool fits_format_1(const struct table_spec *);

embc_status catalog_encode(const struct model_record *, struct catalog *, embc_error *);

/* An empty catalog is a model with no tables. Clear the record afterwards, also after a failure. */
embc_status catalog_decode(const void *bytes, size_t size, struct model_record *, embc_error *);
void model_record_clear(struct model_record *);

#endif
