/* A commit's history, as if damage had got past its checksum. One that decodes must be written as
 * the same bytes. */
#include "daemon/model/history_record.h"
#include "tests/fuzz/fuzz.h"

int LLVMFuzzerTestOneInput(const uint8_t *data, size_t size) {
    struct catalog catalog = {copy_of(data, size), .history = {.origin = 1, .size = size}};
    struct catalog again = {0};
    struct history_record record;
    embc_error error = {0};
    if (!refused(history_decode(&catalog, &(struct model_record){0}, &record, &error), &error)) {
        REQUIRE(record.lineage.branch_count > 0);
        REQUIRE(history_append(&record, &again, NULL) == EMBC_OK);
        REQUIRE(!size || (again.history.size == size && memcmp(again.bytes, data, size) == 0));
    }
    history_record_clear(&record);
    free(again.bytes);
    free(catalog.bytes);
    return 0;
}
