/* What the daemon tells systemd. Without NOTIFY_SOCKET, nothing is sent. */
#ifndef EMBC_NOTIFY_H
#define EMBC_NOTIFY_H

#include "daemon/engine/engine.h"

/* Sends signs of life, but only while the engine is idle or getting on: the watchdog's, and during
 * a stop, requests for more time. When the engine is stuck, it has the cause logged in good time
 * before the watchdog fires. */
struct notifier {
    uv_timer_t timer;
    const struct engine *engine;
    uint64_t progress; /* the engine's, at the last tick */
    uint64_t stuck_ms; /* for which the engine has been busy and made none */
    uint64_t period_ms;
    uint64_t patience_ms; /* how long it may be stuck before the log says what it waits for */
    bool stuck;           /* for longer than that */
    bool watchdog;
    bool troubled; /* the status line shows trouble with the disk */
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
