/* The tensors that hold one table's rows. Each part is a matrix of weights, with the tensors that
 * belong to it. docs/embctl.md has the rules by which they are chosen. Every error names its file.
 */
#ifndef EMBC_TABLE_PARTS_H
#define EMBC_TABLE_PARTS_H

#include "client/files/scales.h"
#include "client/lib/rows.h"

struct table_part {
    struct named_tensor *columns[COLUMN_COUNT]; /* NULL for those that it lacks */
    struct scales scales;
    uint64_t rows;
};

/* Start it zeroed, and free `items`. All parts have the same columns. */
struct table_parts {
    struct table_part *items;
    size_t count;
    uint64_t rows;
    uint32_t dim;
};

/* Chooses the weights of a foreign checkpoint, with their scales and keys. `name` may be a pattern,
 * or NULL for the only matrix. */
embc_status parts_choose(struct tensor_set *, const char *name, struct table_parts *,
                         embc_error *error);

/* Adds the tensors that hold this spec's optimizer state, if there are any. */
embc_status parts_find_state(struct tensor_set *, const struct table_spec *, struct table_parts *,
                             embc_error *error);

/* Takes a tensor as a column other than the weights, if its dtype and shape are right. */
embc_status part_take(struct tensor_set *, struct table_part *, const struct table_spec *,
                      enum column, struct named_tensor *, embc_error *error);

#endif
