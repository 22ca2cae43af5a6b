/* A file to import: its JSON header, a shard's metadata, and the rows that they describe. */
#include "client/files/source.h"
#include "protocol/base/util.h"
#include "tests/fuzz/fuzz.h"

#include <sys/mman.h>
#include <unistd.h>

static void read_rows(struct row_source *source) {
    embc_error error = {0};
    if (!source->is_shard) {
        struct table_spec spec = embc_default_spec(source->shard.table.spec.dim, EMBC_ADAM);
        if (refused(source_find_state(source, &spec, &error), &error))
            return;
    }
    uint64_t total = source->shard.table.rows;
    REQUIRE(total <= source->bytes);
    for (uint64_t first = 0, count; first < total; first += count) {
        count = min_u64(total - first, 1 + first);
        void *memory = malloc(count * source_row_bytes(source));
        struct row_set rows;
        embc_status status = source_read(source, first, count, memory, &rows, &error);
        free(memory);
        if (refused(status, &error))
            return;
        REQUIRE(rows.count == count && rows.keys && rows.weight);
    }
    refused(source_verify(source, &error), &error);
}

static void try_file(const uint8_t *data, size_t size) {
    int file = memfd_create("input", 0);
    REQUIRE(file >= 0 && write(file, data, size) == (ssize_t)size);
    for (int named = 0; named < 2; named++) {
        struct row_source source;
        embc_error error = {0};
        if (!refused(source_open(file, size, named ? "w" : NULL, &source, &error), &error)) {
            for (size_t i = 0; i < source.file.tensor_count; i++)
                REQUIRE(source.file.tensors[i].begin <= source.file.tensors[i].end &&
                        source.file.tensors[i].end <= size);
            read_rows(&source);
        }
        source_close(&source);
    }
    close(file);
}

/* Few mutations would keep the header's length in step, so the header also ends at a NUL. */
int LLVMFuzzerTestOneInput(const uint8_t *data, size_t size) {
    try_file(data, size);
    uint64_t length = strnlen((const char *)data, size);
    uint8_t *file = malloc(sizeof length + size);
    REQUIRE(file);
    memcpy(file, &length, sizeof length);
    memcpy(file + sizeof length, data, size);
    try_file(file, sizeof length + size);
    free(file);
    return 0;
}
