/* A commit's own file, which lists its runs, as if damage had got past its checksum. One that
 * decodes must come through being written and read again. */
#include "storage/image.h"
#include "tests/fuzz/fuzz.h"

static void require_round_trip(const struct image *image, struct runs *runs) {
    struct bytes first, second;
    struct image again;
    REQUIRE(image_encode(image, &first, NULL) == EMBC_OK);
    REQUIRE(image_decode(first, "again", runs, &again, NULL) == EMBC_OK);
    REQUIRE(image_bytes(&again) == image_bytes(image));
    REQUIRE(floors_get(&again.floors, 1) == floors_get(&image->floors, 1));
    REQUIRE(image_encode(&again, &second, NULL) == EMBC_OK);
    REQUIRE(first.size == second.size && memcmp(first.data, second.data, first.size) == 0);
    free(first.data);
    free(second.data);
    image_free(&again);
}

int LLVMFuzzerTestOneInput(const uint8_t *data, size_t size) {
    struct runs *runs = runs_create(NULL, "/nonexistent", NULL, NULL);
    struct bytes bytes = {copy_of(data, size), size};
    struct image image;
    embc_error error = {0};
    REQUIRE(runs);
    if (!refused(image_decode(bytes, "commit", runs, &image, &error), &error)) {
        require_round_trip(&image, runs);
        image_free(&image);
    }
    free(bytes.data);
    runs_destroy(runs);
    return 0;
}
