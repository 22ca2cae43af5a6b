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

/* A frame may have a tail of defaults, or its options in any order, so its own bytes need not come
 * back. Those that it is encoded to are no more, and must. */
static inline void require_settled(size_t size, struct byte_buffer *first,
                                   struct byte_buffer *second) {
    REQUIRE(first->size <= size && first->size == second->size);
    REQUIRE(memcmp(first->bytes, second->bytes, first->size) == 0);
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
