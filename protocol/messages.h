/* Requests and replies, decoded. codec.h turns them into frames and back, and docs/protocol.md
 * describes the bytes. Bulk data is not in a message: it names extents of shared buffers. */
#ifndef EMBC_MESSAGES_H
#define EMBC_MESSAGES_H

#include "protocol/base/table_spec.h"
#include "protocol/history.h"

#include <stddef.h>

enum { PROTOCOL_VERSION = 2 };

/* Each comment names the member of struct request that the message uses and, after "->", the member
 * of struct reply that answers it. */
enum message_type {
    MESSAGE_HELLO = 1,            /* hello -> hello; first, and once */
    MESSAGE_CREATE_BUFFER = 2,    /* create_buffer -> buffer, and a descriptor */
    MESSAGE_DESTROY_BUFFER = 3,   /* handle */
    MESSAGE_DECLARE_TABLE = 4,    /* declare -> tables (one) */
    MESSAGE_DESCRIBE = 5,         /* table.id (0: all; NO_TABLES: none) -> tables */
    MESSAGE_DROP_TABLE = 6,       /* table.id */
    MESSAGE_LOOKUP = 7,           /* lookup -> handle (the ticket; 0 unless training) */
    MESSAGE_PREFETCH = 8,         /* lookup, without outputs; answered once the keys are copied */
    MESSAGE_STEP = 9,             /* step -> handle (the model's new step count) */
    MESSAGE_MEASURE = 10,         /* step -> norms, in the order of step.tables */
    MESSAGE_RELEASE = 11,         /* handle (a ticket; one that has ended is no error) */
    MESSAGE_READ = 12,            /* rows */
    MESSAGE_WRITE = 13,           /* rows */
    MESSAGE_OPEN_SCAN = 14,       /* snapshot.name ("": as it is now) -> tables, with .scan */
    MESSAGE_SCAN = 15,            /* rows -> scanned */
    MESSAGE_CLOSE_SCAN = 16,      /* handle */
    MESSAGE_STATS = 17,           /* -> stats; the daemon's on a connection without a model */
    MESSAGE_COMMIT = 18,          /* -> handle (the step count committed) */
    MESSAGE_SNAPSHOT = 19,        /* snapshot -> handle (the step count committed) */
    MESSAGE_RESTORE = 20,         /* snapshot.name -> handle (the step count restored) */
    MESSAGE_LIST_SNAPSHOTS = 21,  /* -> snapshots, oldest first */
    MESSAGE_DELETE_SNAPSHOT = 22, /* snapshot.name */
    MESSAGE_LIST_MODELS = 23,     /* -> models that the user may open */
    MESSAGE_DROP_MODEL = 24,
    MESSAGE_VERIFY = 25,  /* -> handle (bytes checked) */
    MESSAGE_ADVISE = 26,  /* -> advice, by rising size */
    MESSAGE_ADVANCE = 27, /* table: raises its step count, or with id 0 the model's, to .step */
    MESSAGE_LIST_CLIENTS = 28, /* -> clients that the user may end, oldest first */
    MESSAGE_END_CLIENT = 29,   /* handle */
    MESSAGE_CREATE_MODEL = 30, /* hello.model and hello.owner_uid */
    MESSAGE_USAGE = 31,        /* -> usage of each table; without a model, of each open model */
    MESSAGE_FORK = 32,         /* hello.model, the new one, and hello.snapshot */
    MESSAGE_DELETE = 34,       /* rows, with keys alone */
    MESSAGE_ALTER = 35,        /* alter -> tables (one) */
    MESSAGE_COMPACT = 36,      /* -> handle (the step count committed) */
    MESSAGE_HISTORY = 38,      /* history -> history */
    MESSAGE_SCAN_ENTRIES = 39, /* entries -> scanned */
    MESSAGE_GROUPS = 40,       /* rows.scan and rows.table -> groups */
    MESSAGE_STAGE_ABSENT = 41, /* entries.absent, with .rows as for STAGE_ROWS */
    MESSAGE_OPEN_STAGE = 42,   /* -> handle */
    MESSAGE_STAGE_TABLE = 43,  /* staged_table -> handle (its index in the stage) */
    MESSAGE_STAGE_ROWS = 44,   /* rows, with the stage in .scan and that index in .table */
    MESSAGE_SWITCH = 45,       /* switch_in; it ends the stage, even if it fails */
    MESSAGE_CLOSE_STAGE = 46,  /* handle */
    MESSAGE_HOLD = 47,         /* handle (a step count) -> handle (the model's) */
};

#define NO_TABLES UINT32_MAX

/* Where an array starts. Buffer 0 means that there is none. Aligned to the element's size. */
struct extent {
    uint32_t buffer;
    uint64_t offset;
};

struct feature_request {
    uint32_t table;
    embc_pooling pooling;
    uint32_t key_count;
    uint32_t bag_count;    /* equals key_count with EMBC_NONE */
    struct extent keys;    /* u64 [key_count], in a host buffer */
    struct extent offsets; /* i64 [bag_count + 1], in a host buffer; none with EMBC_NONE */
    struct extent weights; /* f32 [key_count], in a host buffer; optional */
    struct extent output;  /* f32 [bag_count, dim], in a host or a device buffer */
};

struct ticket_request {
    uint64_t ticket;
    uint32_t feature_count; /* must equal its lookup's */
};

struct gradient_request {
    bool present;
    struct extent values; /* f32 [bag_count, dim], host or device; may be none if that is empty */
};

struct table_request {
    uint32_t table;
    struct hyperparameters hyperparameters;
};

struct lookup_request {
    bool train;
    uint32_t feature_count;
    struct feature_request *features;
};

struct step_request {
    uint32_t ticket_count;
    struct ticket_request *tickets;
    uint32_t gradient_count; /* the tickets' features, in order */
    struct gradient_request *gradients;
    uint32_t table_count; /* covers every table with a gradient; others are ignored */
    struct table_request *tables;
};

/* All arrays are in host buffers. A read or a scan fills those that are given. A write needs keys
 * and weight; state left out is reset, and stamps left out are the table's step count. */
struct rows_request {
    uint32_t table;
    uint32_t count;       /* for a scan, the most that fit */
    uint64_t scan;        /* scans alone: goes on in `table`, or starts it if it is another one */
    uint64_t since_step;  /* scans alone: skips rows with a lower stamp */
    struct extent keys;   /* u64 [count] */
    struct extent stamps; /* u64 [count]; read as ABSENT_STAMP for a row that does not exist */
    struct extent weight; /* f32 [count, dim] */
    struct extent states[MAX_STATES]; /* f32 [count, state_width] */
};

/* A key with no row, as SCAN_ENTRIES gives it. */
struct absent_key {
    uint64_t key, stamp;
    uint64_t count; /* of its steps, if it waits to be admitted; 0 if it was deleted */
};

/* A scan that also gives keys with no row, and can be of changes alone. */
struct entries_request {
    struct rows_request rows;
    struct extent absent;     /* struct absent_key [rows.count] */
    bool waiting;             /* gives the keys that wait */
    bool changes;             /* gives only what has changed since these two, deletions too */
    uint64_t after_sequence;  /* of the model */
    uint64_t after_deletions; /* of the table */
};

#define ABSENT_STAMP UINT64_MAX

struct alter_request {
    uint32_t table;
    struct {
        bool ttl_steps, admit_after, max_rows;
    } named;                 /* the others stay */
    struct retention values; /* admit_after is from 1 here */
};

struct staged_table_request {
    uint64_t stage;
    enum table_action action;
    struct table_info table; /* the name alone to drop it; its counts mean nothing */
    bool adopts; /* the table takes those watermarks and these groups, and not those of its ttl */
    struct group_starts groups;
};

struct switch_request {
    uint64_t stage;
    uint64_t step_count; /* the model's is raised to this */
    bool whole;          /* it is set to this, and the tables that were not staged are dropped */
    bool restores;       /* the model's other connections fail, as after a restore */
    struct import_marks expected; /* it is refused unless the model still has these */
    struct import_marks marks;    /* those that it brings */
};

struct request {
    uint64_t id;
    enum message_type type;
    union {
        struct hello_request {
            uint32_t version;
            bool create;                   /* the model, if it does not exist */
            char model[EMBC_MAX_NAME + 1]; /* "": none, for stats, advice and the model list */
            uint32_t owner_uid;
            char snapshot[EMBC_MAX_NAME + 1]; /* "": the model as it is */
        } hello;
        struct {
            uint64_t bytes;
            bool device;
        } create_buffer;
        struct {
            char name[EMBC_MAX_TABLE_NAME + 1];
            struct table_spec spec;
        } declare;
        struct {
            uint32_t id;
            uint64_t step;
        } table;
        struct {
            char name[EMBC_MAX_NAME + 1];
            bool replace;
        } snapshot;
        uint64_t handle;
        struct lookup_request lookup;
        struct step_request step;
        struct rows_request rows;
        struct alter_request alter;
        struct entries_request entries; /* `rows` is its first member */
        struct {
            uint64_t scan;                    /* of that scan's state, or with 0 ... */
            char snapshot[EMBC_MAX_NAME + 1]; /* ... of this snapshot, or with "" of the model */
        } history;
        struct staged_table_request staged_table;
        struct switch_request switch_in;
    };
};

struct reply {
    uint64_t id;
    enum message_type type;
    bool progress;      /* a keep-alive for a long request, with no body; the answer follows */
    embc_status status; /* unless EMBC_OK, `message` is the whole body */
    const char *message;
    union {
        struct {
            uint32_t version;
            char release[32];
            char device[128];       /* the back end in use, for people */
            bool device_buffers;    /* whether it can share GPU memory */
            uint8_t gpu_uuid[16];   /* and on which GPU */
            uint64_t request_bytes; /* server.request_memory */
        } hello;
        struct {
            uint32_t id;
            uint64_t bytes; /* to map: at least what was asked for */
        } buffer;
        struct {
            uint64_t scan;
            uint64_t step_count; /* the model's */
            uint32_t count;
            struct table_info *items;
        } tables;
        struct {
            uint32_t count; /* rows given, in key order; may be 0 before the end */
            bool finished;  /* the table has no more */
            uint32_t absent_count;
        } scanned;
        struct {
            struct lineage lineage; /* the model's own has no tables */
            /* These are for the model's own alone. */
            bool moved; /* it has changed since its position */
            uint64_t step_count;
            struct import_marks marks;
        } history;
        struct {
            uint32_t count;
            double *items;
        } norms;
        struct {
            uint32_t count;
            embc_stat *items;
        } stats;
        struct {
            uint32_t count;
            embc_snapshot_info *items;
        } snapshots;
        struct {
            uint32_t count;
            embc_model_info *items;
        } models;
        struct {
            uint32_t count;
            embc_advice *items;
        } advice;
        struct {
            uint32_t count;
            embc_client_info *items;
        } clients;
        struct {
            uint32_t count;
            embc_usage_info *items;
        } usage;
        struct group_starts groups;
        uint64_t handle;
    };
};

#endif
