#include "daemon/notify.h"

#include "protocol/base/log.h"
#include "protocol/base/util.h"

#include <inttypes.h>
#include <stdarg.h>
#include <stddef.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/socket.h>
#include <sys/stat.h>
#include <sys/un.h>
#include <unistd.h>

enum { MAX_PERIOD_MS = 1000, MAX_PATIENCE_MS = 30 * 1000 };

/* A stop is ended by force once its commit has made no progress for this long. */
#define EXTENSION "EXTEND_TIMEOUT_USEC=120000000"

/* One datagram, as sd_notify(3) defines it. The protocol is stable, and libsystemd's headers are
 * not to be had wherever the daemon is built. */
__attribute__((format(printf, 1, 2))) static void notify(const char *format, ...) {
    const char *path = getenv("NOTIFY_SOCKET");
    struct sockaddr_un address = {.sun_family = AF_UNIX};
    if (!path || (*path != '/' && *path != '@') || strlen(path) >= sizeof address.sun_path)
        return;
    memcpy(address.sun_path, path, strlen(path));
    if (*path == '@') /* an abstract socket */
        address.sun_path[0] = '\0';
    char message[2048];
    va_list arguments;
    va_start(arguments, format);
    vsnprintf(message, sizeof message, format, arguments);
    va_end(arguments);
    int sender = socket(AF_UNIX, SOCK_DGRAM | SOCK_CLOEXEC, 0);
    if (sender < 0)
        return;
    sendto(sender, message, strlen(message), MSG_NOSIGNAL, (struct sockaddr *)&address,
           offsetof(struct sockaddr_un, sun_path) + strlen(path));
    close(sender);
}

/* 0 if no watchdog is meant for this process. */
static uint64_t watchdog_period_us(void) {
    const char *period = getenv("WATCHDOG_USEC"), *pid = getenv("WATCHDOG_PID");
    return period && (!pid || strtol(pid, NULL, 10) == getpid()) ? strtoull(period, NULL, 10) : 0;
}

/* A line of trouble is sent each time, since a reload replaces it. */
static void show_trouble(struct notifier *notifier) {
    embc_error cause;
    bool troubled = engine_trouble(notifier->engine, &cause);
    if (troubled || notifier->troubled)
        notify_status(troubled ? cause.message : "serving");
    notifier->troubled = troubled;
}

static void on_tick(uv_timer_t *timer) {
    struct notifier *notifier = timer->data;
    if (!notifier->stopping)
        show_trouble(notifier);
    struct engine_pulse pulse = engine_pulse(notifier->engine);
    bool advanced = pulse.progress != notifier->progress;
    notifier->progress = pulse.progress;
    bool was_stuck = notifier->stuck;
    notifier->stuck_ms = advanced || !pulse.busy ? 0 : notifier->stuck_ms + notifier->period_ms;
    notifier->stuck = notifier->stuck_ms >= notifier->patience_ms;
    if (notifier->stuck && !was_stuck) {
        log_line(LEVEL_WARNING, "no work has got on for %g s", (double)notifier->stuck_ms / 1e3);
        engine_log_waiting(notifier->engine);
    }
    if (notifier->watchdog && (advanced || !pulse.busy))
        notify("WATCHDOG=1");
    if (notifier->stopping && advanced)
        notify(EXTENSION);
}

void notifier_start(struct notifier *notifier, uv_loop_t *loop, const struct engine *engine) {
    *notifier = (struct notifier){.engine = engine, .timer.data = notifier};
    uv_timer_init(loop, &notifier->timer);
    uint64_t watchdog_us = watchdog_period_us();
    notifier->watchdog = watchdog_us > 0;
    notifier->period_ms =
        notifier->watchdog ? min_u64(divide_up(watchdog_us, 4000), MAX_PERIOD_MS) : MAX_PERIOD_MS;
    notifier->patience_ms = notifier->watchdog
                                ? min_u64(divide_up(watchdog_us, 2000), MAX_PATIENCE_MS)
                                : MAX_PATIENCE_MS;
    uv_timer_start(&notifier->timer, on_tick, notifier->period_ms, notifier->period_ms);
}

void notifier_begin_stop(struct notifier *notifier) {
    notifier->stopping = true;
    notify("STOPPING=1\nSTATUS=committing\n" EXTENSION);
}

void notifier_close(struct notifier *notifier) {
    uv_close((uv_handle_t *)&notifier->timer, NULL);
}

/* A newline would start an assignment of its own. */
static int first_line(const char *text) {
    return (int)strcspn(text, "\n");
}

void notify_ready(const char *status) {
    notify("READY=1\nSTATUS=%.*s", first_line(status), status);
}

void notify_reloading(void) {
    notify("RELOADING=1\nMONOTONIC_USEC=%" PRIu64, monotonic_ns() / 1000);
}

void notify_status(const char *status) {
    notify("STATUS=%.*s", first_line(status), status);
}

bool logs_to_journal(void) {
    /* The variable is inherited, so it counts only if it names the very stream. */
    const char *stream = getenv("JOURNAL_STREAM");
    struct stat status;
    if (!stream || fstat(STDERR_FILENO, &status) != 0)
        return false;
    char own[48];
    snprintf(own, sizeof own, "%ju:%ju", (uintmax_t)status.st_dev, (uintmax_t)status.st_ino);
    return strcmp(stream, own) == 0;
}
