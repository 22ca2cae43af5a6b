#include "daemon/service.h"

#include "daemon/metrics/endpoint.h"
#include "daemon/notify.h"
#include "daemon/server/server.h"
#include "protocol/base/util.h"
#include "protocol/base/version.h"

#include <errno.h>
#include <signal.h>
#include <sys/signalfd.h>
#include <sys/stat.h>
#include <unistd.h>

struct service {
    const struct config_source *source;
    const struct config *first; /* its storage path outlives the engine */
    struct config config;       /* in force */
    struct config pending;      /* what the engine is changing to */
    uv_loop_t loop;
    int signal_descriptor;
    uv_poll_t signals;
    uv_timer_t sequel; /* starts what had to wait for a reload */
    struct notifier notifier;
    struct engine *engine;
    struct endpoint *endpoint; /* NULL: off */
    struct server *server;
    bool reloading;
    bool reload_again; /* a SIGHUP came meanwhile */
    bool stopping;
    bool failed;
};

/* ---- Stopping ---- */

static void close_handles(struct service *service) {
    uv_close((uv_handle_t *)&service->sequel, NULL);
    uv_close((uv_handle_t *)&service->signals, NULL);
    close(service->signal_descriptor);
}

static void on_stopped(void *context, bool committed) {
    struct service *service = context;
    if (!committed)
        log_line(LEVEL_ERROR, "stopped, but a commit failed: that model opens at its last one");
    else if (!service->failed)
        log_line(LEVEL_INFO, "stopped, with every model committed");
    service->failed |= !committed;
    notifier_close(&service->notifier);
    close_handles(service);
}

static void stop(struct service *service) {
    service->stopping = true;
    if (service->server)
        server_stop(service->server);
    if (service->endpoint)
        endpoint_stop(service->endpoint);
    if (!service->reloading)
        engine_stop(service->engine, on_stopped, service);
}

/* ---- Reloading ---- */

static void reload(struct service *service);

static void end_reload(struct service *service, const embc_error *error) {
    char status[sizeof error->message + 64] = "serving";
    if (error) {
        snprintf(status, sizeof status, "reload failed, and the old config stays: %s",
                 error->message);
        log_line(LEVEL_ERROR, "%s", status);
    } else {
        /* At the more verbose of the two levels, so that turning the log down is logged. */
        log_configure(max_u64(service->config.log_level, service->pending.log_level),
                      logs_to_journal());
        log_line(LEVEL_INFO, "reloaded the config");
        service->config = service->pending;
        log_configure(service->config.log_level, logs_to_journal());
    }
    if (!service->stopping)
        notify_ready(status);
}

/* From a timer, so that the engine is never called from inside one of its own callbacks. */
static void after_reload(uv_timer_t *timer) {
    struct service *service = timer->data;
    service->reloading = false;
    if (service->stopping)
        engine_stop(service->engine, on_stopped, service);
    else if (service->reload_again)
        reload(service);
}

static void on_reconfigured(void *context, const embc_error *error) {
    struct service *service = context;
    end_reload(service, error);
    uv_timer_start(&service->sequel, after_reload, 0, 0);
}

/* A pipe would read as empty the second time, which means every default, or block the loop. */
static embc_status load_again(const struct config_source *source, struct config *config,
                              embc_error *error) {
    struct stat status;
    if (source->path && stat(source->path, &status) == 0 && !S_ISREG(status.st_mode))
        return FAIL(error, EMBC_INVALID, "%s is not a regular file, and cannot be read again",
                    source->path);
    return config_load(source, config, error);
}

static void reload(struct service *service) {
    service->reload_again = service->reloading;
    if (service->reloading)
        return;
    notify_reloading();
    embc_error error;
    if (load_again(service->source, &service->pending, &error)) {
        end_reload(service, &error);
        return;
    }
    char fixed[512];
    config_keep_fixed(&service->config, &service->pending, fixed, sizeof fixed);
    if (fixed[0])
        log_line(LEVEL_WARNING, "a change to %s needs a restart, and is not in force", fixed);
    struct engine_options options = config_engine_options(&service->pending);
    options.storage_path = service->first->storage_path;
    service->reloading = true;
    engine_reconfigure(service->engine, &options, on_reconfigured, service);
}

/* ---- Starting ---- */

static void on_signal(uv_poll_t *signals, int status, int events) {
    (void)status, (void)events;
    struct service *service = signals->data;
    struct signalfd_siginfo caught;
    if (read(service->signal_descriptor, &caught, sizeof caught) != sizeof caught)
        return;
    uint32_t number = caught.ssi_signo;
    if (service->stopping) {
        log_line(LEVEL_INFO,
                 "still committing; SIGKILL would lose the steps since the last commit");
    } else if (number == SIGHUP) {
        reload(service);
    } else {
        log_line(LEVEL_INFO, "stopping on %s", number == SIGINT ? "SIGINT" : "SIGTERM");
        notifier_begin_stop(&service->notifier);
        stop(service);
    }
}

/* They stay blocked to the end, in all threads, so this comes before the first. Closing a uv_signal
 * would bring back the default action, and a late signal would then change how we exit. */
static int watch_signals(struct service *service) {
    sigset_t handled;
    sigemptyset(&handled);
    sigaddset(&handled, SIGTERM);
    sigaddset(&handled, SIGINT);
    sigaddset(&handled, SIGHUP);
    pthread_sigmask(SIG_BLOCK, &handled, NULL);
    service->signal_descriptor = signalfd(-1, &handled, SFD_NONBLOCK | SFD_CLOEXEC);
    if (service->signal_descriptor < 0)
        return uv_translate_sys_error(errno);
    int status = uv_poll_init(&service->loop, &service->signals, service->signal_descriptor);
    service->signals.data = service;
    return status ? status : uv_poll_start(&service->signals, UV_READABLE, on_signal);
}

static void fail_to_start(struct service *service, const embc_error *error) {
    log_line(LEVEL_ERROR, "%s", error->message);
    notify_status(error->message);
    service->failed = true;
}

/* The engine comes first: it locks the store, so a second daemon never touches the socket. */
static void start(struct service *service) {
    const struct config *config = service->first;
    struct engine_options options = config_engine_options(config);
    embc_error error;
    if (engine_create(&service->loop, &options, &service->engine, &error)) {
        fail_to_start(service, &error);
        close_handles(service);
        return;
    }
    notifier_start(&service->notifier, &service->loop, service->engine);
    if ((config->metrics.host[0] &&
         endpoint_start(&service->loop, service->engine, &service->notifier.stuck, &config->metrics,
                        &service->endpoint, &error)) ||
        server_start(&service->loop, service->engine, config, &service->server, &error)) {
        fail_to_start(service, &error);
        stop(service);
        return;
    }
    log_line(LEVEL_INFO, "embcached %s is listening on %s", EMBC_RELEASE, config->socket);
    notify_ready("serving");
}

bool service_run(const struct config_source *source, const struct config *config) {
    struct service service = {.source = source, .first = config, .config = *config};
    int status = uv_loop_init(&service.loop);
    if (status == 0)
        status = watch_signals(&service);
    if (status != 0) {
        log_line(LEVEL_ERROR, "cannot make the event loop: %s", uv_strerror(status));
        return false;
    }
    uv_timer_init(&service.loop, &service.sequel);
    service.sequel.data = &service;
    start(&service);
    uv_run(&service.loop, UV_RUN_DEFAULT);
    uv_loop_close(&service.loop);
    return !service.failed;
}
