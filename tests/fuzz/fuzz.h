/* What the libFuzzer targets share. */
#ifndef EMBC_FUZZ_H
#define EMBC_FUZZ_H

#include "protocol/codec.h"

#include <stdio.h>
#include <stdlib.h>
#include <string.h>

int LLVMFuzzerTestOneInput(const uint8_t *data, size_t size);

#define REQUIRE(condition)                                                                         \
    ((condition) ? (void)0                                                                         \
                 : (fprintf(stderr, "%s:%d: %s\n", __FILE__, __LINE__, #condition), abort()))

/* A failure must come with its status and a message. */
static inline bool refused(embc_status status, const embc_error *error) {
    REQUIRE(status == EMBC_OK || (error->status == status && error->message[0]));
    return status != EMBC_OK;
}

static inline bool holds(const struct byte_buffer *buffer, const void *bytes, size_t size) {
    return buffer->size == size && memcmp(buffer->bytes, bytes, size) == 0;
}

/* `first` is `frame`, decoded and encoded again, and `second` is the same of `first`. Both are
 * freed. A message with a tail or options has several encodings, since defaults may be spelled out
 * and options come in any order. Every other message must give the bytes of `frame` back. */
static inline void require_same_message(const uint8_t *frame, size_t size, bool several_encodings,
                                        struct byte_buffer *first, struct byte_buffer *second) {
    REQUIRE(several_encodings ? first->size <= size : holds(first, frame, size));
    REQUIRE(holds(second, first->bytes, first->size));
    free(first->bytes);
    free(second->bytes);
}

/* With no slack after it. */
static inline void *copy_of(const uint8_t *data, size_t size) {
    void *copy = malloc(size ? size : 1);
    REQUIRE(copy);
    return memcpy(copy, data, size);
}

/* A copy whose header states its true size: few mutations would keep the two in step. */
static inline uint8_t *framed_copy(const uint8_t *data, size_t size) {
    uint8_t *frame = copy_of(data, size);
    if (size >= FRAME_HEADER_BYTES)
        memcpy(frame, &(uint32_t){(uint32_t)size}, sizeof(uint32_t));
    return frame;
}

#endif
