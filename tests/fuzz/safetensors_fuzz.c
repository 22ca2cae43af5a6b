/* A file to import: its JSON header, a shard's metadata, and the rows that they describe. */
#include "tests/fuzz/source_reading.h"

#include <sys/mman.h>
#include <unistd.h>

static void try_file(const uint8_t *data, size_t size) {
    int file = memfd_create("input", 0);
    REQUIRE(file >= 0 && write(file, data, size) == (ssize_t)size);
    char path[32];
    snprintf(path, sizeof path, "/proc/self/fd/%d", file);
    read_source(path, NULL);
    read_source(path, "w*");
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
