#include "client/files/writer.h"

#include "client/files/file.h"
#include "protocol/base/util.h"

#include <fcntl.h>
#include <inttypes.h>
#include <unistd.h>

/* Rows are packed, hashed and copied in pieces that stay in the processor's cache. */
enum { PIECE_BYTES = 32 << 10 };

_Static_assert((int)COLUMN_COUNT <= SPOOL_STREAMS, "each column is a stream");
_Static_assert(EMBC_MAX_DIM * sizeof(float) <= PIECE_BYTES, "a piece holds a row");

embc_status writer_open(struct writer *writer, const char *path, const struct shard *shard,
                        uint64_t capacity, embc_error *error) {
    writer->shard = *shard;
    writer->shard.table.rows = 0;
    writer->capacity = capacity;
    digest_start(&writer->digest);
    if ((writer->file = open(path, O_RDWR | O_CREAT | O_EXCL | O_CLOEXEC, 0666)) < 0)
        return file_failure("create", error);
    spool_open(&writer->spool, writer->file);
    embc_status status = EMBC_OK;
    for (enum column column = 0; !status && column < shard_columns(shard); column++)
        status = spool_add_stream(&writer->spool, shard_offset(shard, column, capacity),
                                  capacity * shard_column_bytes(shard, column), error);
    if (status) {
        writer_close(writer);
        unlink(path);
    }
    return status;
}

static embc_status pack_weights(const struct shard *shard, const struct row_set *rows, size_t first,
                                size_t count, char *packed, embc_error *error) {
    uint32_t dim = shard->table.spec.dim, bytes = packed_bytes(shard->packing, dim);
    for (size_t i = first; i < first + count; i++, packed += bytes)
        if (!pack_row(shard->packing, rows->weight + i * dim, dim, packed))
            return FAIL(error, EMBC_NOT_FINITE,
                        "key %" PRId64 " of table \"%s\" has a weight too large for %s",
                        (int64_t)rows->keys[i], shard->table.name, packing_name(shard->packing));
    return EMBC_OK;
}

static embc_status append_column(struct writer *writer, const struct row_set *rows,
                                 enum column column, size_t first, size_t count,
                                 embc_error *error) {
    const struct shard *shard = &writer->shard;
    const char *array = columns_of(rows).arrays[column];
    size_t bytes = shard_column_bytes(shard, column);
    uint16_t packed[PIECE_BYTES / sizeof(uint16_t)];
    for (size_t at = first, more; at < first + count; at += more) {
        more = min_u64(first + count - at, PIECE_BYTES / bytes);
        const void *piece = shard_packs(shard, column) ? (char *)packed : array + at * bytes;
        if (shard_packs(shard, column))
            TRY(pack_weights(shard, rows, at, more, (char *)packed, error));
        TRY(spool_append(&writer->spool, column, piece, more * bytes, error));
        digest_add(&writer->digest, column, piece, more * bytes);
    }
    return EMBC_OK;
}

embc_status writer_append(struct writer *writer, const struct row_set *rows, size_t first,
                          size_t count, embc_error *error) {
    for (enum column column = 0; column < shard_columns(&writer->shard); column++)
        TRY(append_column(writer, rows, column, first, count, error));
    writer->shard.table.rows += count;
    return EMBC_OK;
}

embc_status writer_finish(struct writer *writer, embc_error *error) {
    struct shard *shard = &writer->shard;
    uint64_t rows = shard->table.rows;
    TRY(spool_drain(&writer->spool, error));
    for (enum column column = 0; column < shard_columns(shard); column++)
        TRY(spool_place(&writer->spool, column, shard_offset(shard, column, rows), error));
    if (rows < writer->capacity &&
        ftruncate(writer->file, (off_t)shard_offset(shard, shard_columns(shard), rows)))
        return file_failure("shorten", error);
    shard->checksum = digest_finish(&writer->digest, shard);
    char header[SHARD_HEADER_BYTES];
    TRY(shard_encode(shard, header, error));
    TRY(file_write(writer->file, header, sizeof header, 0, error));
    if (fdatasync(writer->file))
        return file_failure("write", error);
    posix_fadvise(writer->file, 0, 0, POSIX_FADV_DONTNEED);
    return EMBC_OK;
}

void writer_close(struct writer *writer) {
    spool_close(&writer->spool);
    close(writer->file);
}
