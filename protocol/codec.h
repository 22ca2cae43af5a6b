/* Messages to frames and back. Decoding trusts nothing. It checks form alone: validate.h checks
 * meaning. */
#ifndef EMBC_CODEC_H
#define EMBC_CODEC_H

#include "protocol/base/error.h"
#include "protocol/messages.h"

enum { FRAME_HEADER_BYTES = 16 };

/* Bytes that grow. Zero it to start, and free(bytes) to end. */
struct byte_buffer {
    uint8_t *bytes;
    size_t size;
    size_t capacity;
};

/* Makes room for `more` bytes after `size`; false when out of memory. */
bool byte_buffer_reserve(struct byte_buffer *, size_t more);

/* The size of the whole frame that starts with `header`. If that is impossible, the stream has
 * lost its framing and must be closed. */
embc_status frame_size(const uint8_t header[FRAME_HEADER_BYTES], size_t *size, embc_error *error);

/* Each appends one frame, or nothing on failure. */
embc_status request_encode(const struct request *request, struct byte_buffer *out,
                           embc_error *error);
embc_status reply_encode(const struct reply *reply, struct byte_buffer *out, embc_error *error);

/* Each decodes one whole frame. The message owns its arrays until it is cleared. On failure it owns
 * nothing, but has its id and type, so that the sender can be told. A HELLO of another version
 * fails with EMBC_VERSION, whatever follows its first field. */
embc_status request_decode(const uint8_t *frame, size_t size, struct request *request,
                           embc_error *error);
embc_status reply_decode(const uint8_t *frame, size_t size, struct reply *reply, embc_error *error);

void request_clear(struct request *request);
void reply_clear(struct reply *reply);

#endif
