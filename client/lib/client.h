/* What the library's files share: a connection's state. One mutex guards all that changes. It is
 * never held while waiting or copying. A function whose name ends in _locked needs it held. */
#ifndef EMBC_CLIENT_H
#define EMBC_CLIENT_H

#include "client/embcache.h"
#include "client/lib/buffers.h"
#include "client/lib/channel.h"
#include "protocol/address.h"

#include <pthread.h>
#include <stdatomic.h>

struct embc_table {
    struct embc_table *next;
    embc_client *client;
    uint32_t id;            /* follows from the name and the spec, so it outlasts a restore */
    struct table_spec spec; /* as it was when the handle was made */
    embc_table_spec public_spec;
    char name[EMBC_MAX_TABLE_NAME + 1];
};

struct embc_client {
    embc_client *next; /* in the list of this process's connections */
    bool inherited;    /* came through fork(), where the mutex may stay locked: touch nothing */
    embc_options options;
    embc_daemon_info daemon;
    uint32_t version; /* of the protocol */
    char socket_path[PATH_MAX];
    char snapshot_of[EMBC_MAX_NAME + 1]; /* the model, on a connection to a snapshot */
    atomic_size_t references; /* 1 until closed, and 1 for each batch, scan and allocation */
    pthread_mutex_t mutex;
    struct channel channel;
    struct buffers buffers;
    embc_table *tables;
};

/* Fails, without the lock, on a connection that is dead or inherited. */
embc_status client_lock(embc_client *client, embc_error *error);
void client_unlock(embc_client *client);

void client_retain(embc_client *client);
void client_release(embc_client *client);

/* Rises at each fork of this process. */
unsigned fork_count(void);

/* The id that names `table` in a request on `client`. */
embc_status table_id(const embc_client *client, const embc_table *table, uint32_t *id,
                     embc_error *error);

/* As embc_declare_table() and embc_describe_details(), with the library's own structs. */
embc_status table_declare(embc_client *client, const char *name, const struct table_spec *spec,
                          embc_table **table, embc_error *error);
embc_status tables_describe(embc_client *client, const embc_table *table,
                            struct table_info **tables, size_t *count, embc_error *error);

/* Fills the name field of a request; `what` is "model" or "snapshot". */
embc_status name_copy(const char *what, const char *name, char copy[EMBC_MAX_NAME + 1],
                      embc_error *error);

/* Sends a request, and copies the list that its reply has into memory for the caller to free. */
embc_status request_list(embc_client *client, struct request *request, void **items, size_t *count,
                         embc_error *error);

/* Sends a request whose reply is a number, or nothing. `handle` may be NULL. */
embc_status request_handle(embc_client *client, struct request *request, uint64_t *handle,
                           embc_error *error);

#endif
