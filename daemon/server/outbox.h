/* Replies that the socket has not taken yet, and the descriptors that go with them. */
#ifndef EMBC_OUTBOX_H
#define EMBC_OUTBOX_H

#include "protocol/codec.h"

/* Zero it to start. */
struct outbox {
    struct byte_buffer frames;
    size_t sent;
    struct byte_buffer attachments; /* struct attachment[], in the order of their frames */
};

/* Takes over `descriptor` unless it is -1. A reply that cannot be encoded becomes a refusal that
 * says so; false if that fails too. */
bool outbox_add(struct outbox *, const struct reply *, int descriptor);

/* Sends what the socket takes without waiting. False, with errno, if it is broken. */
bool outbox_send(struct outbox *, int socket);

static inline bool outbox_is_empty(const struct outbox *outbox) {
    return outbox->frames.size == 0;
}

/* Drops all that it holds. It can be used again. */
void outbox_clear(struct outbox *);

#endif
