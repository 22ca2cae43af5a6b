/* A commit's own file, which lists its SST files, as if damage had got past its checksum. One that
 * decodes must come through being written and read again. */
#include "storage/commit_manifest.h"
#include "tests/fuzz/fuzz.h"

static void require_round_trip(const struct commit_manifest *manifest,
                               struct sst_registry *registry) {
    struct bytes first, second;
    struct commit_manifest again;
    REQUIRE(commit_manifest_encode(manifest, &first, NULL) == EMBC_OK);
    REQUIRE(commit_manifest_decode(first, "again", registry, &again, NULL) == EMBC_OK);
    REQUIRE(live_files_bytes(&again.files) == live_files_bytes(&manifest->files));
    REQUIRE(memcmp(watermarks_get(&again.watermarks, 1), watermarks_get(&manifest->watermarks, 1),
                   sizeof(struct expiry)) == 0);
    REQUIRE(memcmp(&again.catalog.history, &manifest->catalog.history,
                   sizeof again.catalog.history) == 0);
    REQUIRE(commit_manifest_encode(&again, &second, NULL) == EMBC_OK);
    REQUIRE(first.size == second.size && memcmp(first.data, second.data, first.size) == 0);
    free(first.data);
    free(second.data);
    commit_manifest_free(&again);
}

int LLVMFuzzerTestOneInput(const uint8_t *data, size_t size) {
    struct sst_registry *registry = sst_registry_create(NULL, "/nonexistent", NULL, NULL);
    struct bytes bytes = {copy_of(data, size), size};
    struct commit_manifest manifest;
    embc_error error = {0};
    REQUIRE(registry);
    if (!refused(commit_manifest_decode(bytes, "commit", registry, &manifest, &error), &error)) {
        require_round_trip(&manifest, registry);
        commit_manifest_free(&manifest);
    }
    free(bytes.data);
    sst_registry_destroy(registry);
    return 0;
}
