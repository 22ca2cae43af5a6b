/* The daemon's settings: defaults, then the file, then --set. docs/configuration.md lists them. */
#ifndef EMBC_CONFIG_H
#define EMBC_CONFIG_H

#include "daemon/engine/engine.h"
#include "protocol/base/log.h"

#include <linux/limits.h>
#include <stdio.h>

#define NO_GROUP UINT32_MAX

struct cache_size {
    uint64_t bytes;
    double percent; /* where above 0, it replaces `bytes` */
};

struct cache_device {
    enum device_choice choice;
    int ordinal;
};

struct listen_address {
    char host[64]; /* a numeric address; "": off */
    uint32_t port; /* 0: any free one */
};

/* Plain data. Unused bytes of its strings are zero, so that fields compare as memory. */
struct config {
    char socket[PATH_MAX];
    uint32_t socket_mode;
    uint32_t socket_group;
    uint32_t threads;
    uint64_t request_bytes;
    struct cache_device device;
    struct cache_size cache;
    uint64_t host_bytes;
    char storage_path[PATH_MAX];
    uint64_t commit_interval_ms;
    uint64_t model_limit_bytes;  /* 0: none */
    uint64_t write_buffer_bytes; /* 0: auto */
    uint64_t index_bytes;
    enum log_level log_level;
    uint64_t slow_request_ms;
    struct listen_address metrics;
};

/* What the command line names, kept for reloads. */
struct config_source {
    const char *path;             /* NULL: no file */
    const char *const *overrides; /* each KEY=VALUE */
    size_t override_count;
};

embc_status config_load(const struct config_source *, struct config *, embc_error *);

/* The steps of config_load(). `name` is the file's, for messages. */
void config_defaults(struct config *);
embc_status config_parse(const char *name, const char *text, size_t size, struct config *,
                         embc_error *);
embc_status config_override(const char *assignment, struct config *, embc_error *);

/* Gives `fresh` the running value of each key that needs a restart, and lists those that differed
 * in `keys`, which is "" if none did. */
void config_keep_fixed(const struct config *running, struct config *fresh, char *keys, size_t size);

/* As TOML that config_parse() reads back to the same values. */
void config_print(const struct config *, FILE *);

/* It borrows the path from `config`. */
struct engine_options config_engine_options(const struct config *);

#endif
