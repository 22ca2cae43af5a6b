/* An export's manifest.json. One that is accepted must name files in its own folder alone.
 * Few mutations keep its checksum, so whatever was parsed must also come through being printed. */
#include "client/files/manifest.h"
#include "tests/fuzz/fuzz.h"

static void require_in_folder(const struct manifest_entry *entries, size_t count, size_t size) {
    for (size_t i = 0; i < count; i++) {
        REQUIRE(entries[i].file[0] && !strchr(entries[i].file, '/'));
        REQUIRE(strlen(entries[i].table) < size);
    }
}

static char *printed(const struct manifest *manifest, size_t *size) {
    char *text;
    FILE *out = open_memstream(&text, size);
    REQUIRE(out && manifest_print(out, manifest, NULL) == EMBC_OK && fclose(out) == 0);
    return text;
}

static void require_round_trip(const struct manifest *manifest) {
    size_t size, again_size;
    char *text = printed(manifest, &size);
    struct manifest again = {0};
    REQUIRE(manifest_parse(copy_of((uint8_t *)text, size), size, &again, NULL) == EMBC_OK);
    char *again_text = printed(&again, &again_size);
    REQUIRE(size == again_size && memcmp(text, again_text, size) == 0);
    manifest_free(&again);
    free(again_text);
    free(text);
}

int LLVMFuzzerTestOneInput(const uint8_t *data, size_t size) {
    struct manifest manifest = {0};
    embc_error error = {0};
    if (!refused(manifest_parse(copy_of(data, size), size, &manifest, &error), &error)) {
        REQUIRE(manifest.snapshot[0] != '.' && !strchr(manifest.snapshot, '/'));
        require_in_folder(manifest.entries, manifest.count, size);
        require_in_folder(manifest.key_files, manifest.key_file_count, size);
    }
    if (manifest.link.source && (!error.status || strstr(error.message, "link_checksum")))
        require_round_trip(&manifest);
    manifest_free(&manifest);
    return 0;
}
