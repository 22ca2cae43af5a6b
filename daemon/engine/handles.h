/* What a connection holds by number: its buffers, its tickets or its scans. */
#ifndef EMBC_HANDLES_H
#define EMBC_HANDLES_H

#include "protocol/base/error.h"

struct handles {
    struct handle {
        uint64_t id;
        void *object;
    } * items; /* by rising id */
    uint32_t count;
    uint32_t capacity;
};

/* Makes room for one more, so that adding it cannot fail. `what` is a plural. */
embc_status handles_reserve(struct handles *, uint32_t limit, const char *what, embc_error *);
/* `id` is above all that it has. */
void handles_add(struct handles *, uint64_t id, void *object);

/* These three give NULL where there is none. */
void *handles_find(const struct handles *, uint64_t id);
void *handles_remove(struct handles *, uint64_t id);
void *handles_pop(struct handles *);

#endif
