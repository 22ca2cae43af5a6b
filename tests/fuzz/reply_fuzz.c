/* What the library does with a daemon's bytes. A frame that decodes must encode to the same
 * message. */
#include "tests/fuzz/fuzz.h"

static bool has_several_encodings(const struct reply *reply) {
    switch (reply->type) {
    case MESSAGE_DECLARE_TABLE:
    case MESSAGE_ALTER:
    case MESSAGE_DESCRIBE:
    case MESSAGE_OPEN_SCAN:
        return true;
    default:
        return false;
    }
}

int LLVMFuzzerTestOneInput(const uint8_t *data, size_t size) {
    uint8_t *frame = framed_copy(data, size);
    struct reply reply, again;
    embc_error error = {0};
    if (!refused(reply_decode(frame, size, &reply, &error), &error)) {
        struct byte_buffer first = {0}, second = {0};
        REQUIRE(reply_encode(&reply, &first, &error) == EMBC_OK);
        REQUIRE(reply_decode(first.bytes, first.size, &again, &error) == EMBC_OK);
        REQUIRE(reply_encode(&again, &second, &error) == EMBC_OK);
        require_same_message(frame, size, has_several_encodings(&reply), &first, &second);
        reply_clear(&again);
        reply_clear(&reply);
    }
    free(frame);
    return 0;
}
