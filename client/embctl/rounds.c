#include "client/embctl/rounds.h"

#include "protocol/base/util.h"

#include <inttypes.h>
#include <stdlib.h>
#include <string.h>

#define SECOND_NS UINT64_C(1000000000)

static double seconds_since(int64_t unix_ms) {
    int64_t ms = unix_ms_now() - unix_ms;
    return ms > 0 ? (double)ms / 1000 : 0;
}

void rounds_report(struct rounds *rounds, const char *verb, const struct link_name *link, bool full,
                   const embc_transfer *moved, uint64_t steps_behind) {
    rounds->has_link = true;
    rounds->link = *link;
    rounds->current_ms = link->unix_ms;
    double lag = seconds_since(link->unix_ms);
    json_t *value = json_pack("{so sI sI sb sI sI sf sI}", "path",
                              printable_string(link_path(rounds->folder, link).text), "chain",
                              integer(link->chain), "step_count", integer(link->step), "full", full,
                              "rows", integer(moved->rows), "bytes", integer(moved->bytes),
                              "lag_seconds", lag, "lag_steps", integer(steps_behind));
    run_report(rounds->run, value, "%s step %" PRIu64 ", %s of %s row%s (%s). Lag: %s, %s step%s.",
               verb, link->step, full ? "a full export" : "a delta", count_figure(moved->rows).text,
               moved->rows == 1 ? "" : "s", bytes_figure(moved->bytes).text,
               seconds_figure(lag).text, count_figure(steps_behind).text,
               steps_behind == 1 ? "" : "s");
    fflush(stdout);
}

/* A model's name needs no escapes. */
static void put_gauge(FILE *file, const struct run *run, const char *name, const char *help,
                      double value) {
    const char *command = run->arguments.command->name;
    fprintf(file, "# HELP embcache_%s_%s %s\n# TYPE embcache_%s_%s gauge\n", command, name, help,
            command, name);
    fprintf(file, "embcache_%s_%s{model=\"%s\"} %.15g\n", command, name, run->model, value);
}

static embc_status write_metrics(const struct rounds *rounds, const char *path, embc_error *error) {
    char draft[PATH_MAX + sizeof ".draft"];
    snprintf(draft, sizeof draft, "%s.draft", path);
    FILE *file = fopen(draft, "we");
    if (!file)
        return file_blame(draft, file_failure("create", error), error);
    put_gauge(file, rounds->run, "lag_seconds", "For how long it has not been up to date.",
              seconds_since(rounds->current_ms));
    if (rounds->has_link) {
        put_gauge(file, rounds->run, "step", "The step count of its last link.",
                  (double)rounds->link.step);
        put_gauge(file, rounds->run, "link_timestamp_seconds",
                  "When the trainer had the rows of its last link.",
                  (double)rounds->link.unix_ms / 1000);
    }
    if (fclose(file) || rename(draft, path))
        return file_blame(path, file_failure("write", error), error);
    return EMBC_OK;
}

static embc_status do_round(struct rounds *rounds, embc_error *error) {
    struct run *run = rounds->run;
    rounds->again = false;
    if (!run->client || embc_step_count(run->client, &(uint64_t){0}, NULL)) {
        embc_status status = run_connect(run, rounds->reach, error);
        rounds->fatal = status == EMBC_INVALID || status == EMBC_DENIED || status == EMBC_VERSION;
        TRY(status);
    }
    embc_status status = links_list(rounds->folder, &rounds->links, error);
    if (!status)
        status = rounds->perform(rounds, error);
    free(rounds->links.items);
    meter_stop(&run->meter);
    return status;
}

/* A failure that lasts is told once. */
static void complain(embc_error *told, const embc_error *error) {
    if (strcmp(told->message, error->message) == 0)
        return;
    *told = *error;
    fputs("embctl: ", stderr);
    put_text(stderr, error->message);
    fputs("; trying again\n", stderr);
}

static void sleep_until(uint64_t until_ns) {
    for (uint64_t now_ns; !caught_signal() && (now_ns = monotonic_ns()) < until_ns;)
        nanosleep(&(struct timespec){.tv_nsec = (long)min_u64(until_ns - now_ns, SECOND_NS / 4)},
                  NULL);
}

/* After a failure it rests for as long as that took, so a damaged link does not keep the disk busy.
 */
static uint64_t next_round_ns(const struct rounds *rounds, bool failed, uint64_t began_ns) {
    uint64_t period_ns = (uint64_t)((rounds->period < 1e9 ? rounds->period : 1e9) * 1e9);
    uint64_t now_ns = monotonic_ns();
    if (failed)
        return now_ns +
               max_u64(now_ns - began_ns, min_u64(max_u64(period_ns, SECOND_NS / 10), SECOND_NS));
    return rounds->again ? 0 : began_ns + period_ns;
}

embc_status rounds_run(struct rounds *rounds, embc_error *error) {
    const char *const *given = rounds->run->arguments.given;
    if (!*rounds->folder || strlen(rounds->folder) >= PATH_MAX / 2)
        return MISUSE(rounds->run, error, "the folder's path must have 1 to %d bytes",
                      PATH_MAX / 2 - 1);
    rounds->current_ms = unix_ms_now();
    embc_error told = {0}, told_of_metrics = {0}, cause;
    while (!caught_signal()) {
        uint64_t began_ns = monotonic_ns();
        embc_status status = do_round(rounds, error);
        if (caught_signal())
            break;
        if (status && rounds->fatal)
            return status;
        if (given[OPTION_METRICS] && write_metrics(rounds, given[OPTION_METRICS], &cause))
            complain(&told_of_metrics, &cause);
        if (given[OPTION_ONCE] && (status || !rounds->again))
            return status;
        if (status)
            complain(&told, error);
        else
            told.message[0] = '\0';
        sleep_until(next_round_ns(rounds, status, began_ns));
    }
    return EMBC_OK;
}
