/* The engine's state, for this folder and the request handlers. Only the loop's thread touches it.
 */
#ifndef EMBC_STATE_H
#define EMBC_STATE_H

#include "daemon/engine/connection.h"
#include "daemon/engine/row_staging.h"
#include "daemon/engine/served_model.h"
#include "protocol/base/util.h"

struct engine {
    uv_loop_t *loop;
    struct pool *pool;
    struct backend *backend;
    struct storage *storage;
    struct tiering *tiering;
    struct planner planner;
    struct budget budget;
    struct row_stagings stagings;
    uint64_t write_buffer_bytes;
    uint64_t live_bytes_ns; /* when the stores were last told theirs */
    uint64_t commit_interval_ms;
    uint64_t slow_request_ms;

    struct job_list jobs;
    bool moved; /* something has happened since the waiting jobs were last called */
    bool pumping;
    uint64_t progress; /* rises with each round of the pump in which something moved */
    uv_async_t wake;   /* other threads ask for a pump with this */
    uv_idle_t soon;
    uv_timer_t tick;

    TAILQ_HEAD(, served_model) models;
    uint32_t open_models;
    uint32_t opening_models;
    struct table_registry tables;
    TAILQ_HEAD(, connection) connections; /* oldest first */
    uint32_t connection_count;
    uint64_t last_connection_id;
    uint64_t last_handle; /* the number of the newest ticket or scan */
    struct prefetches prefetches;

    uint64_t started_ns;
    struct daemon_statistics statistics;

    struct {
        void (*stopped)(void *context, bool committed); /* NULL until engine_stop() */
        void *context;
        bool committing; /* the last commits have been started */
        bool closing;    /* another thread is closing the stores, so nothing may touch them */
        bool failed;
        uv_work_t thread;
        uint32_t open_handles;
    } stop;
};

/* The pump calls tiering and every job, round after round, until nothing moves. A call from inside
 * the pump only asks for another round. */
void engine_pump(struct engine *);
/* Pumps once the loop has polled its sockets. */
void engine_pump_soon(struct engine *);

/* Gives the tiers their first sizes, and applies the other options that a reload can change. */
embc_status engine_configure(struct engine *, const struct engine_options *, embc_error *);

#endif
