/* An export's file of keys with no row. Only the keys that the manifest's checksum is of may come
 * out of it. Those are the keys of the seed. */
#include "client/files/key_file.h"
#include "client/files/shard.h"
#include "tests/fuzz/fuzz.h"

#include <sys/mman.h>
#include <unistd.h>

int LLVMFuzzerTestOneInput(const uint8_t *data, size_t size) {
    static const struct absent_key expected[] = {{1, 0, 0}, {2, 2, 1}};
    static struct absent_key keys[MOST_FILE_KEYS];
    struct manifest_entry entry = {
        .table = "t",
        .rows = 2,
        .checksum = XXH3_64bits_withSeed(expected, sizeof expected, XXH3_64bits("t", 1))};
    int file = memfd_create("input", 0);
    REQUIRE(file >= 0 && write(file, data, size) == (ssize_t)size);
    snprintf(entry.file, sizeof entry.file, "%d", file);
    embc_error error = {0};
    if (!refused(key_file_read("/proc/self/fd", &entry, keys, &error), &error))
        REQUIRE(memcmp(keys, expected, sizeof expected) == 0);
    close(file);
    return 0;
}
