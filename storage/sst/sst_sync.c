#include "storage/sst/sst_sync.h"

#include "storage/io/file_read.h"
#include "storage/io/file_writer.h"
#include "storage/sst/sst_check.h"

#include <errno.h>

static int copy(struct file *from, struct file_writer *to, struct sst_metadata metadata) {
    char buffer[64 << 10];
    struct file_read read = {.file = from, .size = sizeof buffer, .buffer = buffer};
    uint64_t size, checksum;
    for (; read.offset < metadata.size; read.offset += read.size) {
        file_read(&read, 1);
        if (read.error || !read.size)
            return read.error ? read.error : EIO;
        int number = file_writer_append(to, buffer, read.size);
        if (number)
            return number;
    }
    int number = file_writer_finish(to, &size, &checksum);
    return number || checksum == metadata.checksum ? number : EIO;
}

/* Each byte is written over itself, so those who are reading the file see no change. */
static embc_status write_again(const struct sst_file *sst, embc_error *error) {
    struct path path = sst_file_path(sst);
    struct file *file = NULL;
    struct file_writer *writer;
    int number = file_open(sst_file_io(sst), path.text, &file);
    if (!number)
        number = file_writer_open(sst_file_io(sst), path.text, &writer);
    if (!number) {
        number = copy(file, writer, sst_file_metadata(sst));
        file_writer_close(writer);
    }
    file_close(file);
    return number ? disk_fail(error, number, "write", path.text) : EMBC_OK;
}

embc_status sst_sync(struct sst_file *sst, struct progress_hook progress, embc_error *error) {
    struct sst_notes notes = sst_file_notes(sst);
    if (notes.durable)
        return EMBC_OK;
    if (notes.sync_failed) {
        TRY(sst_check_contents(sst, progress, error));
        TRY(write_again(sst, error));
    }
    embc_status status = disk_sync(sst_file_path(sst).text, "sync-sst", error);
    sst_file_note_sync(sst, status == EMBC_OK);
    return status;
}
