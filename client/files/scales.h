/* The scales of an fp8 matrix. They are a grid, and each multiplies one block of the matrix: all of
 * it, a row, a part of a row, or a tile. The last block in each direction may be cut short. */
#ifndef EMBC_SCALES_H
#define EMBC_SCALES_H

#include "client/files/tensor_set.h"

struct scales {
    struct named_tensor *grid; /* NULL if the matrix has none */
    struct scale_block block;
    uint64_t first_row; /* where the matrix starts among the rows that the grid covers */
};

/* Works the block out for a grid that covers `rows` rows of `dim`. Where the shapes leave it open,
 * the checkpoint's config.json has to tell. */
embc_status scales_fit(struct tensor_set *, struct scales *, uint64_t rows, uint32_t dim,
                       embc_error *error);

/* Multiplies the matrix's rows from `first` on. */
embc_status scales_apply(struct tensor_set *, const struct scales *, uint64_t first, size_t count,
                         uint32_t dim, float *values, embc_error *error);

#endif
