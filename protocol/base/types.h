/* The types that the library, the wire and the daemon share. The numbers are on the wire and in
 * stores, so they never change. */
#ifndef EMBC_TYPES_H
#define EMBC_TYPES_H

#include <stdbool.h>
#include <stdint.h>

typedef enum embc_status {
    EMBC_OK = 0,
    EMBC_INVALID = 1,         /* an argument breaks a rule, which the message states */
    EMBC_NOT_FOUND = 2,       /* no such model, table, snapshot, ticket, buffer or scan */
    EMBC_CONFLICT = 3,        /* the name is in use, or the table was declared differently */
    EMBC_NOT_FINITE = 4,      /* a value is NaN or infinite, or so large that it could overflow */
    EMBC_CACHE_TOO_SMALL = 5, /* the message has the cache.size that the request needs */
    EMBC_LIMIT = 6,           /* a stated limit is reached, such as server.request_memory */
    EMBC_NO_MEMORY = 7,
    EMBC_IO = 8,            /* the disk is full or failing */
    EMBC_CORRUPT = 9,       /* a file is damaged or missing */
    EMBC_VERSION = 10,      /* a peer, store or file is of a version that this build cannot use */
    EMBC_DENIED = 11,       /* the model belongs to another user */
    EMBC_STALE = 12,        /* the model was restored or dropped: connect again */
    EMBC_DISCONNECTED = 13, /* no daemon, or the connection is dead */
    EMBC_TIMEOUT = 14,
    EMBC_INTERRUPTED = 15,
    EMBC_PROTOCOL = 16, /* a frame is malformed */
    EMBC_DEVICE = 17,   /* the GPU or its driver is absent or failed */
} embc_status;

typedef struct embc_error {
    embc_status status;
    char message[1024];
} embc_error;

typedef enum embc_optimizer {
    EMBC_SGD = 0,
    EMBC_ADAGRAD = 1,
    EMBC_ROWWISE_ADAGRAD = 2,
    EMBC_ADAM = 3,
    EMBC_PARTIAL_ROWWISE_ADAM = 4,
    EMBC_SPARSE_ADAM = 5,
    EMBC_FTRL = 6,
} embc_optimizer;

typedef enum embc_dtype { EMBC_FP32 = 0, EMBC_FP16 = 1, EMBC_BF16 = 2 } embc_dtype;
typedef enum embc_init { EMBC_UNIFORM = 0, EMBC_NORMAL = 1, EMBC_ZEROS = 2 } embc_init;
typedef enum embc_pooling { EMBC_SUM = 0, EMBC_MEAN = 1, EMBC_NONE = 2 } embc_pooling;
typedef enum embc_decay_mode { EMBC_DECOUPLED = 0, EMBC_L2 = 1 } embc_decay_mode;

enum {
    EMBC_MAX_DIM = 4096,
    EMBC_MAX_TABLE_NAME = 255, /* bytes of UTF-8 */
    EMBC_MAX_NAME = 128,       /* of a model or a snapshot */
    EMBC_MAX_STATES = 2,       /* an optimizer's state arrays in a row */
};

typedef enum embc_option_kind {
    EMBC_OPTION_COUNT = 0, /* also for a switch, as 0 or 1 */
    EMBC_OPTION_REAL = 1,
    EMBC_OPTION_TEXT = 2,
    EMBC_OPTION_POINTER = 3,
} embc_option_kind;

/* A named argument. No struct here ever changes, so what is new comes as an option. */
typedef struct embc_option {
    const char *name;
    embc_option_kind kind; /* which of the four values holds */
    uint64_t count;
    double real;
    const char *text;
    void *pointer;
} embc_option;

/* What a table is declared with, besides its options. */
typedef struct embc_table_spec {
    uint32_t dim;
    embc_optimizer optimizer;
    embc_dtype dtype;
    embc_dtype state_dtype; /* fp32 or bf16; row-wise scalars stay fp32 */
    embc_init init;
    double init_scale;
    uint64_t seed;
    double initial_accumulator; /* where `sum` starts, for the Adagrads and FTRL */
    uint64_t ttl_steps;         /* a row expires after this many steps without a change; 0: never */
} embc_table_spec;

typedef struct embc_table_info {
    uint32_t id; /* names the table in requests */
    char name[EMBC_MAX_TABLE_NAME + 1];
    embc_table_spec spec;
    uint64_t step;
    uint64_t rows; /* how many exist */
} embc_table_info;

/* One table's settings for one step. */
typedef struct embc_hyperparameters {
    double lr;
    double lr_decay;
    double beta1;
    double beta2;
    double eps;
    double weight_decay;
    double grad_scale;
    double max_gradient; /* 0: off */
    double max_norm;     /* 0: off */
    embc_decay_mode decay_mode;
    bool bias_correction;
} embc_hyperparameters;

typedef struct embc_model_info {
    char name[EMBC_MAX_NAME + 1];
    uint32_t owner_uid;
    uint32_t connections;
    uint64_t disk_bytes;
} embc_model_info;

/* One connection to the daemon. */
typedef struct embc_client_info {
    uint64_t id;  /* never given to another while the daemon runs */
    uint32_t pid; /* as the daemon sees it; 0 for a process outside its PID namespace */
    uint32_t uid;
    char model[EMBC_MAX_NAME + 1]; /* "" if it has none */
    bool self;                     /* it is the connection that asked */
    double age_seconds;
    double idle_seconds; /* since its last request came */
    uint64_t requests;
    uint64_t buffer_bytes; /* its shared buffers' part of server.request_memory */
    uint32_t tickets;
    uint32_t scans;
} embc_client_info;

/* What one model, or one table, has of the cache. */
typedef struct embc_usage_info {
    char name[EMBC_MAX_TABLE_NAME + 1];
    uint64_t cache_bytes;
    uint64_t host_bytes;
    uint64_t hits; /* of the first tier, as in the stats */
    uint64_t misses;
} embc_usage_info;

typedef struct embc_snapshot_info {
    char name[EMBC_MAX_NAME + 1];
    uint64_t step_count;
    int64_t created_unix_ns;
    uint64_t disk_bytes; /* files shared with other commits count in full */
} embc_snapshot_info;

typedef enum embc_stat_kind { EMBC_COUNT = 0, EMBC_REAL = 1, EMBC_TEXT = 2 } embc_stat_kind;

typedef struct embc_stat {
    char name[64];
    embc_stat_kind kind; /* which of the three values holds */
    uint64_t count;
    double real;
    char text[128];
} embc_stat;

/* One point of the estimated curve of hit rate against cache.size. */
typedef struct embc_advice {
    uint64_t cache_bytes;
    double hit_rate;
} embc_advice;

#endif
