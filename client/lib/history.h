/* Asking the daemon for a model's history. */
#ifndef EMBC_CLIENT_HISTORY_H
#define EMBC_CLIENT_HISTORY_H

#include "client/embcache.h"
#include "protocol/codec.h"

/* Sends a request, and hands its reply over. After a success, free that with reply_clear(). */
embc_status request_reply(embc_client *, struct request *, struct reply *, embc_error *);

/* As that, for the history of a scan, or else of a snapshot, or with NULL of the model. */
embc_status history_fetch(embc_client *, uint64_t scan, const char *snapshot, struct reply *,
                          embc_error *);

#endif
