#include "client/files/scales.h"

#include "protocol/base/util.h"

#include <inttypes.h>

enum { LEAST_USUAL_BLOCK = 32, PIECE_SCALES = 2 * EMBC_MAX_DIM };

static bool fits(uint64_t length, uint64_t block, uint64_t count) {
    return block && length / block + (length % block != 0) == count;
}

/* The sizes that would cut a length into so many blocks: all alike, or of a power of two with the
 * last one short. They are equal unless both are plausible, and 0 if neither is. */
struct block_choice {
    uint64_t even;
    uint64_t power;
};

static struct block_choice choices_for(uint64_t length, uint64_t count) {
    if (count == 1 || !length)
        return (struct block_choice){max_u64(length, 1), max_u64(length, 1)};
    if (!count || count > length)
        return (struct block_choice){0};
    uint64_t even = length % count ? 0 : length / count;
    uint64_t power = UINT64_C(1) << log2_up(divide_up(length, count));
    if (!fits(length, power, count) || (even && power < LEAST_USUAL_BLOCK))
        power = even;
    return (struct block_choice){even ? even : power, power};
}

/* Tiles are square, so one side settles the other. 0 if it stays open. */
static uint64_t settle(struct block_choice side, struct block_choice other, bool tiles) {
    bool square = tiles && side.power == other.power;
    return side.even == side.power || square ? side.power : 0;
}

static embc_status fit(const struct tensor *grid, struct scale_block stated, uint64_t rows,
                       uint32_t dim, struct scale_block *block, embc_error *error) {
    if (fits(rows, stated.rows, grid->rows) && fits(dim, stated.columns, grid->width)) {
        *block = stated;
        return EMBC_OK;
    }
    struct block_choice down = choices_for(rows, grid->rows), along = choices_for(dim, grid->width);
    if (!down.even || !along.even || (grid->rank == 1 && grid->rows != 1 && grid->rows != rows))
        return FAIL(error, EMBC_INVALID,
                    "the %" PRIu64 " by %" PRIu64 " scales in \"%s\" do not fit %" PRIu64
                    " rows of dim %u",
                    grid->rows, grid->width, grid->name, rows, dim);
    *block = (struct scale_block){settle(down, along, grid->width > 1),
                                  settle(along, down, grid->rows > 1)};
    if (!block->rows || !block->columns)
        return FAIL(error, EMBC_INVALID,
                    "each scale in \"%s\" may be for %" PRIu64 " by %" PRIu64
                    " values or for %" PRIu64 " by %" PRIu64
                    ": state which as \"weight_block_size\" in a config.json beside it",
                    grid->name, down.even, along.even, down.power, along.power);
    return EMBC_OK;
}

embc_status scales_fit(struct tensor_set *set, struct scales *scales, uint64_t rows, uint32_t dim,
                       embc_error *error) {
    const struct tensor *grid = scales->grid->tensor;
    if (!tensor_has_scales(grid))
        return FAIL(
            error, EMBC_INVALID,
            "%s: the scales in \"%s\" must be floats, or exponents in F8_E8M0 or U8, not %s",
            scales->grid->file->path, grid->name, grid->dtype);
    struct scale_block stated = {0};
    if (grid->width > 1 || (grid->rows > 1 && grid->rows != rows))
        TRY(hub_config_read(&set->folder, &stated, error));
    return tensor_blame(scales->grid, fit(grid, stated, rows, dim, &scales->block, error), error);
}

static void scale_row(const float *restrict scales, uint64_t columns, uint32_t dim,
                      float *restrict values) {
    for (size_t start = 0, end; start < dim; start = end, scales++) {
        end = start + min_u64(columns, dim - start);
        for (size_t i = start; i < end; i++)
            values[i] *= *scales;
    }
}

embc_status scales_apply(struct tensor_set *set, const struct scales *scales, uint64_t first,
                         size_t count, uint32_t dim, float *values, embc_error *error) {
    const struct tensor *grid = scales->grid->tensor;
    float piece[PIECE_SCALES];
    uint64_t piece_start = 0, piece_end = 0; /* in rows of the grid */
    for (size_t i = 0; i < count; i++) {
        uint64_t at = (scales->first_row + first + i) / scales->block.rows;
        if (at >= piece_end) {
            piece_start = at;
            piece_end = min_u64(grid->rows, at + PIECE_SCALES / grid->width);
            TRY(tensor_set_read(set, scales->grid, at, piece_end - at, piece, error));
        }
        scale_row(piece + (at - piece_start) * grid->width, scales->block.columns, dim,
                  values + i * dim);
    }
    return EMBC_OK;
}
