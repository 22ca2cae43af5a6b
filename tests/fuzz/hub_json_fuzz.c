/* A checkpoint's index and its config.json. An index that is accepted stays within its folder. */
#include "client/files/hub_folder.h"
#include "tests/fuzz/fuzz.h"

int LLVMFuzzerTestOneInput(const uint8_t *data, size_t size) {
    embc_error error = {0};
    struct index_entry *entries;
    size_t count;
    char *text = copy_of(data, size);
    if (!refused(hub_index_parse(text, size, &entries, &count, &error), &error)) {
        for (size_t i = 0; i < count; i++) {
            const char *file = entries[i].file;
            REQUIRE(strlen(entries[i].tensor) < size && file[0] && file[0] != '/');
            REQUIRE(strncmp(file, "../", 3) != 0 && !strstr(file, "/../"));
        }
    }
    free(entries);
    refused(hub_config_parse(memcpy(text, data, size), size, &(struct scale_block){0}, &error),
            &error);
    free(text);
    return 0;
}
