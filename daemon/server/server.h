/* The server: accepts connections, and moves frames between them and the engine. All of it runs on
 * the loop's thread, and none of it waits. */
#ifndef EMBC_SERVER_H
#define EMBC_SERVER_H

#include "daemon/config/config.h"

struct server;

embc_status server_start(uv_loop_t *, struct engine *, const struct config *, struct server **,
                         embc_error *);

/* Removes the socket and closes every connection. The loop frees what is left. */
void server_stop(struct server *);

/* The most that frames on their way in and out can take. */
uint64_t server_memory_bound(void);

#endif
