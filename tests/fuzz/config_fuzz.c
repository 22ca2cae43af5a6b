/* The config file, --set, and the units within both. What --check-config prints of an accepted
 * file must read back, and print the same. */
#include "daemon/config/config.h"
#include "daemon/config/units.h"
#include "tests/fuzz/fuzz.h"

static char *printed(const struct config *config) {
    char *text = NULL;
    size_t size;
    FILE *out = open_memstream(&text, &size);
    REQUIRE(out);
    config_print(config, out);
    REQUIRE(fclose(out) == 0);
    return text;
}

static void require_round_trip(const struct config *config) {
    REQUIRE(config->cache.bytes >= 1 << 20 || config->cache.percent > 0);
    char *first = printed(config);
    struct config again;
    embc_error error;
    config_defaults(&again);
    if (config_parse("printed", first, strlen(first), &again, &error)) {
        /* The one guard that a valid value can meet. */
        REQUIRE(strstr(error.message, "too many dots"));
    } else {
        char *second = printed(&again);
        REQUIRE(strcmp(first, second) == 0);
        free(second);
    }
    free(first);
}

static void try_text(const char *text) {
    struct config config;
    embc_error error = {0};
    uint64_t amount;
    double percent;
    config_defaults(&config);
    refused(config_override(text, &config, &error), &error);
    refused(parse_size(text, &amount, &error), &error);
    refused(parse_duration(text, &amount, &error), &error);
    if (!refused(parse_percent(text, &percent, &error), &error))
        REQUIRE(percent > 0 && percent <= 100);
}

int LLVMFuzzerTestOneInput(const uint8_t *data, size_t size) {
    struct config config;
    embc_error error = {0};
    config_defaults(&config);
    if (!refused(config_parse("file", (const char *)data, size, &config, &error), &error))
        require_round_trip(&config);
    char *text = strndup((const char *)data, size);
    REQUIRE(text);
    try_text(text);
    free(text);
    return 0;
}
