/* What the daemon tells systemd. Without NOTIFY_SOCKET, none of it does anything. */
#ifndef EMBC_NOTIFY_H
#define EMBC_NOTIFY_H

#include "daemon/engine/engine.h"

/* Sends signs of life, but only while the engine is idle or getting on: the watchdog's, and during
 * a stop, requests for more time. */
struct notifier {
    uv_timer_t timer;
    const struct engine *engine;
    uint64_t progress; /* at the last sign */
    bool watchdog;
    bool stopping;
};

void notifier_start(struct notifier *, uv_loop_t *, const struct engine *);
void notifier_begin_stop(struct notifier *);
void notifier_close(struct notifier *);

void notify_ready(const char *status);
void notify_reloading(void);
void notify_status(const char *status);

/* Whether stderr goes to the journal, which wants priorities and no times. */
bool logs_to_journal(void);

#endif
