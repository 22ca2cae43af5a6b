/* Requests and replies on the socket. Any number of calls may be in flight. There is no thread of
 * our own: one of the waiting threads reads, and hands each reply to its call. */
#ifndef EMBC_CHANNEL_H
#define EMBC_CHANNEL_H

#include "client/embcache.h"
#include "protocol/codec.h"

#include <pthread.h>

enum { MAX_QUEUED_DESCRIPTORS = 64 };

/* One request. Start it zeroed, and finish it with call_end() or call_abandon(). */
struct call {
    struct call *next;
    uint64_t id;
    bool in_flight;
    bool answered;  /* a sent call that is neither this nor in flight lost its connection */
    bool abandoned; /* nobody waits for it: it is on the heap, and the channel frees it */
    struct reply reply;
    int descriptor; /* that came with a new buffer; the caller's to close */

    /* Blocks of shared memory that the daemon may use until it answers. */
    void **holds;
    size_t hold_count;
    size_t hold_capacity;
    void *staging;      /* the block of copied arrays, which lasts until the call ends */
    size_t input_bytes; /* of a prefetch's arrays */
};

struct channel {
    int socket;
    embc_error death; /* why the connection died; EMBC_OK until then */
    uint64_t last_id;
    uint64_t frames_heard;
    struct call *first; /* in flight, oldest first */
    struct call *last;
    size_t abandoned_count;
    size_t abandoned_bytes; /* their input_bytes */
    struct byte_buffer out; /* what the socket has not taken yet */
    bool asking;            /* the interrupt hook is running */
    uint64_t asked_ns;
    pthread_cond_t read_ended;

    /* While `reading`, the reader alone uses what follows, and may do so without the lock. */
    bool reading;
    struct byte_buffer in;
    int descriptors[MAX_QUEUED_DESCRIPTORS];
    size_t descriptor_count;
};

void channel_init(struct channel *channel);
void channel_destroy(struct channel *channel);

/* Connects the socket that the channel was given. */
embc_status channel_connect(embc_client *client, const char *path, embc_error *error);

/* Fails every call in flight with `cause`. The first cause stays. */
void channel_kill_locked(embc_client *client, const embc_error *cause);

/* Sends a request whose answer does not matter. It never waits. */
void channel_post(embc_client *client, enum message_type type, uint64_t handle);
void channel_post_locked(embc_client *client, enum message_type type, uint64_t handle);

/* Reads the replies that have come for abandoned calls. Waits only if those that are due are many,
 * or hold much shared memory. */
embc_status channel_catch_up(embc_client *client, embc_error *error);

/* Asks the interrupt hook. Long work calls this, because its waits may all be too short to ask. */
embc_status channel_check_interrupt(embc_client *client, embc_error *error);

/* Returns once the socket has taken the request. */
embc_status call_send(embc_client *client, struct call *call, struct request *request,
                      embc_error *error);

/* Waits for the reply and gives its status. Even on failure, the call is no longer in flight. */
embc_status call_wait(embc_client *client, struct call *call, embc_error *error);

/* call_send(), then call_wait(). */
embc_status call_run(embc_client *client, struct call *call, struct request *request,
                     embc_error *error);

/* Frees what a call that is not in flight has, and leaves it zeroed. */
void call_end(embc_client *client, struct call *call);

/* Ends and frees a call on the heap, now or when it is answered. A ticket in the answer is
 * released. */
void call_abandon(embc_client *client, struct call *call);

#endif
