/* The name of a link in a published folder. One that is accepted leads back to that folder's entry.
 */
#include "client/embctl/links.h"
#include "tests/fuzz/fuzz.h"

int LLVMFuzzerTestOneInput(const uint8_t *data, size_t size) {
    char *name = strndup((const char *)data, size < NAME_MAX ? size : NAME_MAX);
    struct link_name link;
    if (name && link_parse_name(name, &link)) {
        REQUIRE(link.shard < link.shards && link.shards <= MOST_SHARDS && link.chain + 1 > 0);
        REQUIRE(!strchr(name, '/') && strcmp(link_path(".", &link).text + 2, name) == 0);
    }
    free(name);
    return 0;
}
