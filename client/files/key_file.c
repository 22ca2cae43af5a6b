#include "client/files/key_file.h"

#include "client/files/file.h"
#include "client/files/shard.h"

#include <fcntl.h>
#include <inttypes.h>
#include <stdlib.h>
#include <string.h>
#include <unistd.h>

enum { TENSORS = 3, HEADER_BYTES = 512 };

/* In the order of the members of struct absent_key. */
static const char *const tensor_names[TENSORS] = {"keys", "stamps", "counts"};

uint64_t key_file_bytes(uint64_t keys) {
    return HEADER_BYTES + keys * sizeof(struct absent_key);
}

static uint64_t checksum_of(const struct manifest_entry *entry, const struct absent_key *keys) {
    return XXH3_64bits_withSeed(keys, entry->rows * sizeof *keys,
                                XXH3_64bits(entry->table, strlen(entry->table)));
}

static void encode(char *bytes, const struct absent_key *keys, uint64_t count) {
    uint64_t length = HEADER_BYTES - sizeof length, size = count * sizeof(uint64_t);
    char *at = mempcpy(bytes, &length, sizeof length), *end = bytes + HEADER_BYTES;
    for (uint64_t i = 0; i < TENSORS; i++)
        at += snprintf(at, (size_t)(end - at),
                       "%c\"%s\":{\"dtype\":\"I64\",\"shape\":[%" PRIu64
                       "],\"data_offsets\":[%" PRIu64 ",%" PRIu64 "]}",
                       i ? ',' : '{', tensor_names[i], count, i * size, (i + 1) * size);
    *at++ = '}';
    memset(at, ' ', (size_t)(end - at));
    uint64_t *columns = (uint64_t *)end;
    for (uint64_t i = 0; i < count; i++) {
        columns[i] = keys[i].key;
        columns[count + i] = keys[i].stamp;
        columns[2 * count + i] = keys[i].count;
    }
}

static embc_status write_new(const char *path, const char *bytes, size_t size, embc_error *error) {
    int file = open(path, O_WRONLY | O_CREAT | O_EXCL | O_CLOEXEC, 0666);
    if (file < 0)
        return file_failure("create", error);
    embc_status status = file_write(file, bytes, size, 0, error);
    if (!status && fdatasync(file))
        status = file_failure("sync", error);
    close(file);
    if (status)
        unlink(path);
    return status;
}

embc_status key_file_write(const char *folder, struct manifest_entry *entry,
                           const struct absent_key *keys, embc_error *error) {
    char path[PATH_MAX];
    TRY(file_path(path, folder, entry->file, error));
    char *bytes = malloc(key_file_bytes(entry->rows));
    if (!bytes)
        return FAIL_NO_MEMORY(error, "keys");
    encode(bytes, keys, entry->rows);
    entry->checksum = checksum_of(entry, keys);
    embc_status status = write_new(path, bytes, key_file_bytes(entry->rows), error);
    free(bytes);
    return file_blame(path, status, error);
}

static embc_status decode(const struct safetensors *file, const struct manifest_entry *entry,
                          uint64_t *column, struct absent_key *keys, embc_error *error) {
    for (size_t i = 0; i < TENSORS; i++) {
        const struct tensor *tensor = safetensors_find(file, tensor_names[i]);
        if (!tensor || !tensor_has_integers(tensor) || tensor->rank != 1 ||
            tensor->rows != entry->rows)
            return FAIL(error, EMBC_CORRUPT, "it must have a tensor \"%s\" of %" PRIu64 " integers",
                        tensor_names[i], entry->rows);
        TRY(tensor_read(file, tensor, 0, entry->rows, column, error));
        for (uint64_t at = 0; at < entry->rows; at++)
            memcpy((char *)&keys[at] + i * sizeof *column, &column[at], sizeof *column);
    }
    if (checksum_of(entry, keys) != entry->checksum)
        return FAIL(error, EMBC_CORRUPT, "it is damaged: its keys do not match their checksum");
    return EMBC_OK;
}

static embc_status read_open(int descriptor, uint64_t size, const struct manifest_entry *entry,
                             struct absent_key *keys, embc_error *error) {
    if (entry->rows > MOST_FILE_KEYS)
        return FAIL(error, EMBC_CORRUPT, "a key file has %d keys at most", MOST_FILE_KEYS);
    uint64_t *column = malloc((entry->rows + 1) * sizeof *column);
    if (!column)
        return FAIL_NO_MEMORY(error, "keys");
    struct safetensors file = {0};
    embc_status status = safetensors_open(descriptor, size, &file, error);
    if (!status)
        status = decode(&file, entry, column, keys, error);
    safetensors_close(&file);
    free(column);
    return status;
}

embc_status key_file_read(const char *folder, const struct manifest_entry *entry,
                          struct absent_key *keys, embc_error *error) {
    char path[PATH_MAX];
    int descriptor;
    uint64_t size = 0;
    TRY(file_path(path, folder, entry->file, error));
    TRY(file_blame(path, file_open(path, &descriptor, &size, error), error));
    embc_status status = read_open(descriptor, size, entry, keys, error);
    close(descriptor);
    return file_blame(path, status, error);
}
