#include "storage/sst/sst_check.h"

#include "protocol/base/util.h"
#include "storage/io/readahead.h"

#include <errno.h>
#include <inttypes.h>
#include <sys/stat.h>
#include <xxhash.h>

embc_status sst_check_size(const struct sst_file *sst, embc_error *error) {
    struct path path = sst_file_path(sst);
    uint64_t size = sst_file_metadata(sst).size;
    struct stat about;
    if (stat(path.text, &about) != 0)
        return disk_fail(error, errno, "read", path.text);
    if ((uint64_t)about.st_size != size)
        return FAIL(error, EMBC_CORRUPT, "%s is damaged: it has %" PRIu64 " bytes, not %" PRIu64,
                    path.text, (uint64_t)about.st_size, size);
    return EMBC_OK;
}

embc_status sst_check_tail(const struct sst_file *sst, struct file *opened, embc_error *error) {
    struct sst_metadata metadata = sst_file_metadata(sst);
    char tail[SST_TAIL_BYTES];
    size_t bytes = min_u64(metadata.table_bytes, sizeof tail);
    struct file_read read = {opened, metadata.table_bytes - bytes, bytes, tail, 0};
    file_read(&read, 1);
    if (read.error)
        return disk_fail(error, read.error, "read", sst_file_path(sst).text);
    if (XXH3_64bits(tail, read.size) != metadata.tail_checksum)
        return FAIL(error, EMBC_CORRUPT,
                    "%s is damaged: its table's end does not match its checksum",
                    sst_file_path(sst).text);
    return EMBC_OK;
}

static int hash_file(struct file *file, XXH3_state_t *hash) {
    char buffer[64 << 10];
    struct file_read read = {.file = file, .size = sizeof buffer, .buffer = buffer};
    XXH3_64bits_reset(hash);
    for (; read.size == sizeof buffer && !read.error; read.offset += read.size) {
        readahead_read(&read);
        XXH3_64bits_update(hash, buffer, read.error ? 0 : read.size);
    }
    return read.error;
}

embc_status sst_check_contents(const struct sst_file *sst, struct progress_hook progress,
                               embc_error *error) {
    TRY(sst_check_size(sst, error));
    struct path path = sst_file_path(sst);
    struct readahead *ahead = readahead_create(sst_file_io(sst), 1, progress);
    XXH3_state_t *hash = XXH3_createState();
    struct file *file = NULL;
    int number = ahead && hash ? file_open(sst_file_io(sst), path.text, &file) : ENOMEM;
    readahead_use(ahead);
    if (!number)
        number = hash_file(file, hash);
    readahead_use(NULL);
    bool matches = !number && XXH3_64bits_digest(hash) == sst_file_metadata(sst).checksum;
    readahead_destroy(ahead);
    file_close(file);
    XXH3_freeState(hash);
    if (number)
        return disk_fail(error, number, "read", path.text);
    if (!matches)
        return FAIL(error, EMBC_CORRUPT, "%s is damaged: its checksum does not match", path.text);
    return EMBC_OK;
}
