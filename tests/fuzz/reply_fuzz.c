/* What the library does with a daemon's bytes. A frame that decodes must encode to the same. */
#include "tests/fuzz/fuzz.h"

int LLVMFuzzerTestOneInput(const uint8_t *data, size_t size) {
    uint8_t *frame = framed_copy(data, size);
    struct reply reply;
    embc_error error = {0};
    if (!refused(reply_decode(frame, size, &reply, &error), &error)) {
        struct byte_buffer again = {0};
        REQUIRE(reply_encode(&reply, &again, &error) == EMBC_OK);
        REQUIRE(again.size == size && memcmp(again.bytes, frame, size) == 0);
        free(again.bytes);
        reply_clear(&reply);
    }
    free(frame);
    return 0;
}
