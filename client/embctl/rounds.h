/* What publish and follow share: they work in rounds until a signal comes, outlast failures and
 * their daemon, and report their lag. */
#ifndef EMBCTL_ROUNDS_H
#define EMBCTL_ROUNDS_H

#include "client/embctl/links.h"
#include "client/embctl/run.h"

struct rounds {
    struct run *run;
    const char *folder;
    enum reach reach;
    double period; /* in seconds, from the start of one round to the start of the next */
    embc_status (*perform)(struct rounds *, embc_error *);

    /* A round sets these. */
    struct link_list links; /* as it found them */
    bool again;             /* the next round follows at once */
    bool fatal;             /* another try would not mend its failure */
    bool has_link;
    struct link_name link; /* the last that it has published, or that its model serves */
    int64_t current_ms;    /* until when that lacked nothing that it knows of */
};

/* With --once, it ends after the first round that does not ask for another. */
embc_status rounds_run(struct rounds *, embc_error *);

/* Makes `link` the last, and prints a line on it. */
void rounds_report(struct rounds *, const char *verb, const struct link_name *link, bool full,
                   const embc_transfer *, uint64_t steps_behind);

#endif
