/* The limits that docs/protocol.md states. A request beyond one is refused at once. */
#ifndef EMBC_LIMITS_H
#define EMBC_LIMITS_H

enum {
    MAX_FRAME_BYTES = 8 << 20,
    MAX_KEYS = 1 << 28,     /* in one request, over all features */
    MAX_BAGS = 1 << 28,     /* likewise */
    MAX_FEATURES = 1 << 16, /* in one lookup, or over all tickets of one step */
    MAX_TABLES = 1 << 14,   /* in one model */
    MAX_ADMIT_AFTER = 1000000,
    MAX_OPEN_MODELS = 1024,       /* in one daemon */
    MAX_CONNECTIONS = 2048,       /* to one daemon; one process may have half of them */
    MAX_TICKETS = 1 << 14,        /* held by one connection */
    MAX_BUFFERS = 1024,           /* held by one connection */
    MAX_SCANS = 8,                /* held by one connection */
    MAX_STAGES = 8,               /* held by one connection */
    MAX_PREFETCHES = 2048,        /* kept for one connection; any more are ignored */
    MAX_BRANCHES = 1024,          /* of its history, that a model remembers */
    MAX_IMPORT_MARKS = 1 << 16,   /* in one model */
    MAX_REQUESTS_IN_FLIGHT = 128, /* the daemon reads no more from a connection until one ends */
};

/* Leaves room for every step that could ever follow. */
#define MAX_STEP (UINT64_C(1) << 62)

#endif
