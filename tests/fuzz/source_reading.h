/* Reads files to import from start to end, as an import does. */
#ifndef EMBC_FUZZ_SOURCE_READING_H
#define EMBC_FUZZ_SOURCE_READING_H

#include "client/files/source.h"
#include "protocol/base/util.h"
#include "tests/fuzz/fuzz.h"

#include <math.h>

static inline embc_status read_rows(struct row_source *source, embc_error *error) {
    uint32_t dim = source->shard.table.spec.dim;
    if (!source->is_shard) {
        struct table_spec spec = {.dim = dim, .optimizer = EMBC_PARTIAL_ROWWISE_ADAM};
        TRY(source_find_state(source, &spec, error));
    }
    uint64_t total = source->shard.table.rows;
    REQUIRE(total <= source->bytes);
    for (uint64_t first = 0, count; first < total; first += count) {
        count = min_u64(total - first, 1 + first);
        void *memory = malloc(count * source_row_bytes(source));
        struct row_set rows;
        embc_status status = source_read(source, first, count, memory, &rows, error);
        REQUIRE(status || (rows.count == count && isfinite(rows.weight[count * dim - 1])));
        free(memory);
        TRY(status);
    }
    embc_tensor_report *report = NULL;
    TRY(source_report(source, &report, error));
    REQUIRE(report->used_count + report->left_out_count == source->tensors.count);
    free(report);
    return source_verify(source, error);
}

static inline void read_source(const char *path, const char *weight) {
    struct row_source source;
    embc_error error = {0};
    if (!refused(source_open(path, weight, &source, &error), &error)) {
        for (size_t i = 0; i < source.tensors.count; i++) {
            const struct named_tensor *named = &source.tensors.tensors[i];
            REQUIRE(!named->tensor ||
                    (named->tensor->begin <= named->tensor->end &&
                     named->tensor->end <= (uint64_t)named->file->identity.st_size));
        }
        refused(read_rows(&source, &error), &error);
    }
    source_close(&source);
}

#endif
