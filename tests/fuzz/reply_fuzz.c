/* What the library does with a daemon's bytes. A frame that decodes must come through being
 * encoded and decoded. */
#include "tests/fuzz/fuzz.h"

int LLVMFuzzerTestOneInput(const uint8_t *data, size_t size) {
    uint8_t *frame = framed_copy(data, size);
    struct reply reply, again;
    embc_error error = {0};
    if (!refused(reply_decode(frame, size, &reply, &error), &error)) {
        struct byte_buffer first = {0}, second = {0};
        REQUIRE(reply_encode(&reply, &first, &error) == EMBC_OK);
        REQUIRE(reply_decode(first.bytes, first.size, &again, &error) == EMBC_OK);
        REQUIRE(reply_encode(&again, &second, &error) == EMBC_OK);
        require_settled(size, &first, &second);
        reply_clear(&again);
        reply_clear(&reply);
    }
    free(frame);
    return 0;
}
