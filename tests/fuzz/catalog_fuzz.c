/* A commit's list of tables. One that decodes must come through being written and read again. */
#include "daemon/model/catalog.h"
#include "tests/fuzz/fuzz.h"

static void require_round_trip(const struct model_record *model) {
    struct catalog first, second;
    struct model_record again;
    REQUIRE(catalog_encode(model, &first, NULL) == EMBC_OK);
    REQUIRE(catalog_decode(first.bytes, first.size, &again, NULL) == EMBC_OK);
    REQUIRE(again.step_count == model->step_count && again.table_count == model->table_count);
    REQUIRE(catalog_encode(&again, &second, NULL) == EMBC_OK);
    REQUIRE(first.size == second.size && memcmp(first.bytes, second.bytes, first.size) == 0);
    free((void *)first.bytes);
    free((void *)second.bytes);
    model_record_clear(&again);
}

int LLVMFuzzerTestOneInput(const uint8_t *data, size_t size) {
    struct model_record model;
    embc_error error = {0};
    if (!refused(catalog_decode(data, size, &model, &error), &error))
        require_round_trip(&model);
    model_record_clear(&model);
    return 0;
}
