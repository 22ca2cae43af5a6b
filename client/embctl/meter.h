/* One line of progress on standard error: a bar where the end is known, and else the time taken. */
#ifndef EMBCTL_METER_H
#define EMBCTL_METER_H

#include "client/embcache.h"

struct meter {
    bool enabled;
    bool drawn;
    const char *label; /* NULL while no long work is under way */
    uint64_t started_ns;
    uint64_t drawn_ns;
    uint64_t done;
    uint64_t total; /* 0 if it is not known */
};

void meter_start(struct meter *, const char *label);
void meter_update(struct meter *, const embc_progress *);

/* Draws the line again, if that is due. */
void meter_tick(struct meter *);

/* Leaves the cursor at the start of an empty line. */
void meter_stop(struct meter *);

#endif
