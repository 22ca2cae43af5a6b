#include "client/files/writer.h"

#include "client/files/file.h"
#include "protocol/base/util.h"

#include <fcntl.h>
#include <stdlib.h>
#include <unistd.h>

#define MOVE_BYTES MIB

embc_status writer_open(struct writer *writer, const char *path, const struct shard *shard,
                        uint64_t capacity, embc_error *error) {
    writer->shard = *shard;
    writer->shard.table.rows = 0;
    writer->capacity = capacity;
    digest_start(&writer->digest);
    writer->file = open(path, O_RDWR | O_CREAT | O_EXCL | O_CLOEXEC, 0666);
    return writer->file < 0 ? file_failure("create", error) : EMBC_OK;
}

embc_status writer_append(struct writer *writer, const struct row_set *rows, size_t first,
                          size_t count, embc_error *error) {
    struct shard *shard = &writer->shard;
    struct columns columns = columns_of(rows);
    for (enum column column = 0; column < shard_columns(shard); column++) {
        size_t row_bytes = column_bytes(&shard->table.spec, column);
        const char *bytes = (const char *)columns.arrays[column] + first * row_bytes;
        uint64_t offset =
            shard_offset(shard, column, writer->capacity) + shard->table.rows * row_bytes;
        digest_add(&writer->digest, column, bytes, count * row_bytes);
        TRY(file_write(writer->file, bytes, count * row_bytes, offset, error));
        sync_file_range(writer->file, (off_t)offset, (off_t)(count * row_bytes),
                        SYNC_FILE_RANGE_WRITE);
    }
    shard->table.rows += count;
    return EMBC_OK;
}

static embc_status move_columns(struct writer *writer, char *piece, embc_error *error) {
    const struct shard *shard = &writer->shard;
    for (enum column column = 1; column < shard_columns(shard); column++) {
        uint64_t from = shard_offset(shard, column, writer->capacity);
        uint64_t to = shard_offset(shard, column, shard->table.rows);
        uint64_t bytes = shard_offset(shard, column + 1, shard->table.rows) - to;
        for (uint64_t done = 0; done < bytes; done += MOVE_BYTES) {
            size_t size = min_u64(MOVE_BYTES, bytes - done);
            TRY(file_read(writer->file, piece, size, from + done, error));
            TRY(file_write(writer->file, piece, size, to + done, error));
        }
    }
    return EMBC_OK;
}

static embc_status close_gaps(struct writer *writer, embc_error *error) {
    const struct shard *shard = &writer->shard;
    char *piece = malloc(MOVE_BYTES);
    embc_status status = piece ? move_columns(writer, piece, error) : FAIL_NO_MEMORY(error, "rows");
    free(piece);
    uint64_t size = shard_offset(shard, shard_columns(shard), shard->table.rows);
    if (!status && ftruncate(writer->file, (off_t)size))
        return file_failure("shorten", error);
    return status;
}

embc_status writer_finish(struct writer *writer, embc_error *error) {
    struct shard *shard = &writer->shard;
    if (shard->table.rows < writer->capacity)
        TRY(close_gaps(writer, error));
    shard->checksum = digest_finish(&writer->digest, shard);
    char header[SHARD_HEADER_BYTES];
    TRY(shard_encode(shard, header, error));
    TRY(file_write(writer->file, header, sizeof header, 0, error));
    if (fdatasync(writer->file))
        return file_failure("write", error);
    /* An export must not push the trainers' data out of the page cache. */
    posix_fadvise(writer->file, 0, 0, POSIX_FADV_DONTNEED);
    return EMBC_OK;
}

void writer_close(struct writer *writer) {
    close(writer->file);
}
