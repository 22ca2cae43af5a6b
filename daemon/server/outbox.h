/* Replies that the socket has not taken yet, and the descriptors that go with them. */
#ifndef EMBC_OUTBOX_H
#define EMBC_OUTBOX_H

#include "protocol/codec.h"

/* Zero it to start. */
struct outbox {
    struct byte_buffer frames;
    size_t sent;
    struct byte_buffer attachments; /* struct attachment[], in the order of their frames */
    uint32_t unread_descriptors;    /* sent since the client was last seen to have read all */
};

enum outbox_outcome {
    OUTBOX_FLOWING, /* all is sent, or the socket will say when it has room */
    OUTBOX_HELD,    /* a descriptor must wait, and no event will say for how long */
    OUTBOX_BROKEN,  /* errno says why */
};

/* Takes over `descriptor` unless it is -1. A reply that cannot be encoded becomes a refusal that
 * says so; false if that fails too. */
bool outbox_add(struct outbox *, const struct reply *, int descriptor);

/* Sends what the socket takes without waiting. The kernel limits the descriptors that a user has in
 * transit over all sockets together, so each client may leave only `most_unread` of them unread. */
enum outbox_outcome outbox_send(struct outbox *, int socket, uint32_t most_unread);

static inline bool outbox_is_empty(const struct outbox *outbox) {
    return outbox->frames.size == 0;
}

/* Drops all that it holds. It can be used again. */
void outbox_clear(struct outbox *);

#endif
