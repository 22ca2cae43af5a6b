/* The engine: it schedules the requests of all connections over models, plans and tiering.
 *
 * It lives on the server's libuv loop, and every function here is called from that thread. It
 * computes there, with the pool's help, but never waits there: a request that needs the disk or the
 * device is set aside, and others go on. */
#ifndef EMBC_ENGINE_H
#define EMBC_ENGINE_H

#include "protocol/base/error.h"
#include "protocol/messages.h"

#include <uv.h>

struct engine;
struct connection;

enum device_choice { DEVICE_AUTO, DEVICE_CPU, DEVICE_CUDA };

struct engine_options {
    /* These need a restart. */
    uint32_t threads; /* 0: the CPUs that the process may use */
    enum device_choice device;
    int gpu_ordinal;
    const char *storage_path;
    uint64_t write_buffer_bytes; /* 0: half of the cache, 128 MiB at most */
    uint64_t index_bytes;

    /* engine_reconfigure() changes these. */
    uint64_t cache_bytes;
    double cache_percent; /* of the device's memory; where above 0, it replaces cache_bytes */
    uint64_t host_bytes;
    uint64_t request_bytes;
    uint64_t commit_interval_ms;
    uint64_t slow_request_ms;   /* 0: none is logged */
    uint64_t model_limit_bytes; /* 0: none */
};

/* The most memory that a daemon with these options takes. */
struct engine_footprint {
    char device[128];
    bool on_gpu;
    uint64_t cache_bytes;       /* on the device */
    uint64_t host_bytes;        /* the RAM tier */
    uint64_t bookkeeping_bytes; /* slots and indexes of both tiers, with the smallest rows */
    uint64_t staging_bytes;
    uint64_t storage_bytes;
    uint64_t request_bytes;
    uint64_t gpu_transfer_bytes;
    uint64_t gpu_bytes; /* those, the cache and request_bytes; 0 without a GPU */
    uint64_t ram_bytes; /* all of the above that is in RAM, and the program itself */

    /* These are no bounds. The first two have full tiers and a full write-back buffer. */
    uint64_t least_ram_bytes;
    uint64_t usual_ram_bytes;   /* also the slots of 256-byte rows, and one trainer's requests */
    uint64_t allowed_ram_bytes; /* by the machine and the cgroup */
};

/* Chooses the device as a start would, but touches no store. */
embc_status engine_footprint(const struct engine_options *, struct engine_footprint *,
                             embc_error *);

embc_status engine_create(uv_loop_t *, const struct engine_options *, struct engine **,
                          embc_error *);

/* Applies the options that can change, in the background, while requests go on. `done` gets NULL,
 * or why the old sizes stay. One at a time. */
void engine_reconfigure(struct engine *, const struct engine_options *,
                        void (*done)(void *context, const embc_error *), void *context);

/* Commits every model, closes the engine's handles and frees it. Close all connections first.
 * `stopped` is told whether every commit worked. */
void engine_stop(struct engine *, void (*stopped)(void *context, bool committed), void *context);

/* For a watchdog: `progress` rises whenever work gets on, and `busy` says that some is waiting. */
struct engine_pulse {
    uint64_t progress;
    bool busy;
};
struct engine_pulse engine_pulse(const struct engine *);
/* Whether any model has trouble with its disk. If so, `cause` says what the worst is. */
bool engine_trouble(const struct engine *, embc_error *cause);
/* Logs what each job waits for. */
void engine_log_waiting(const struct engine *);

/* Gets one answer for each request, and maybe progress replies before it, perhaps from inside
 * the call that hands the request in. The reply is borrowed. `descriptor` is -1, or is to be sent
 * with the reply and closed. It must not call the engine. */
typedef void connection_reply(void *context, const struct reply *, int descriptor);

/* The process at a connection's other end. */
struct caller {
    uint32_t uid;
    uint32_t pid;
    /* Has connection_close() called soon. It must not call the engine itself. */
    void (*hang_up)(void *context);
};

/* NULL when out of memory. */
struct connection *connection_open(struct engine *, struct caller, connection_reply *,
                                   void *context);

/* No reply comes after this. Requests that have not begun are dropped. */
void connection_close(struct connection *);

#endif
