/* An export's manifest.json. One that is accepted must name files in its own folder alone. */
#include "client/files/manifest.h"
#include "tests/fuzz/fuzz.h"

int LLVMFuzzerTestOneInput(const uint8_t *data, size_t size) {
    struct manifest manifest = {0};
    embc_error error = {0};
    if (!refused(manifest_parse(copy_of(data, size), size, &manifest, &error), &error)) {
        REQUIRE(manifest.snapshot[0] != '.' && !strchr(manifest.snapshot, '/'));
        for (size_t i = 0; i < manifest.count; i++) {
            const struct manifest_entry *entry = &manifest.entries[i];
            REQUIRE(entry->file[0] && !strchr(entry->file, '/'));
            REQUIRE(strlen(entry->table) < size);
        }
    }
    manifest_free(&manifest);
    return 0;
}
