/* status. */
#include "client/embctl/commands.h"
#include "protocol/base/util.h"

#include <inttypes.h>
#include <poll.h>
#include <stdlib.h>
#include <string.h>
#include <unistd.h>

enum { GAUGE_COLUMNS = 20, NAP_MS = 100, JSON_DIGITS = 12 };

static embc_status fetch(struct run *run, json_t **sample, embc_error *error) {
    embc_stat *stats;
    size_t count;
    embc_status status = embc_stats(run->client, &stats, &count, error);
    if (status == EMBC_STALE && !(status = run_connect(run, REACH_MODEL, error)))
        status = embc_stats(run->client, &stats, &count, error);
    TRY(status);
    const embc_daemon_info *daemon = embc_daemon(run->client);
    *sample = json_pack("{so so ss?}", "release", printable_string(daemon->release), "socket",
                        printable_string(daemon->socket_path), "model",
                        run->arguments.given[OPTION_MODEL]);
    for (const embc_stat *stat = stats; stat < stats + count; stat++)
        json_object_set_new(*sample, stat->name,
                            stat->kind == EMBC_COUNT  ? json_integer(integer(stat->count))
                            : stat->kind == EMBC_REAL ? json_real(stat->real)
                                                      : printable_string(stat->text));
    free(stats);
    return EMBC_OK;
}

static const char *text_of(const json_t *sample, const char *name) {
    const char *text = json_string_value(json_object_get(sample, name));
    return text ? text : "";
}

/* 0 if there is no sample, or no such stat. */
static double number_of(const json_t *sample, const char *name) {
    return json_number_value(json_object_get(sample, name));
}

static uint64_t count_of(const json_t *sample, const char *name) {
    return (uint64_t)json_integer_value(json_object_get(sample, name));
}

static void print_gauge(const json_t *sample, const char *label, const char *used, const char *size,
                        const char *rows) {
    if (!count_of(sample, size))
        return;
    printf("%-13s", label);
    put_bar(stdout, number_of(sample, used) / number_of(sample, size), GAUGE_COLUMNS);
    printf(" %s of %s", bytes_figure(count_of(sample, used)).text,
           bytes_figure(count_of(sample, size)).text);
    if (rows)
        printf(", %s rows", count_figure(count_of(sample, rows)).text);
    putchar('\n');
}

static void print_trouble(const json_t *now, const char *name) {
    if (*text_of(now, name))
        printf("Trouble      %s\n", text_of(now, name));
}

static void print_model(const json_t *now) {
    printf("Model        %s, at step %" PRIu64 "; %" PRIu64 " tickets held\n",
           text_of(now, "model"), count_of(now, "step_count"), count_of(now, "tickets"));
    printf("Last commit  at step %" PRIu64 ", %s ago; %s dirty rows\n",
           count_of(now, "committed_step_count"),
           seconds_figure(number_of(now, "commit_age_seconds")).text,
           count_figure(count_of(now, "dirty_rows")).text);
    if (count_of(now, "waiting_keys"))
        printf("Admission    %s keys wait\n", count_figure(count_of(now, "waiting_keys")).text);
    if (json_object_get(now, "model_cache_bytes"))
        printf("Its rows     %s in the cache, %s in the RAM tier\n",
               bytes_figure(count_of(now, "model_cache_bytes")).text,
               bytes_figure(count_of(now, "model_host_bytes")).text);
    printf("Disk         %s in %s files, for %s of live rows; %s to compact\n",
           bytes_figure(count_of(now, "disk_bytes")).text,
           count_figure(count_of(now, "sst_files")).text,
           bytes_figure(count_of(now, "live_bytes")).text,
           bytes_figure(count_of(now, "pending_compaction_bytes")).text);
    print_trouble(now, "trouble");
}

static void print_daemon(const json_t *now) {
    printf("Daemon       embcached %s at %s, up %s\n", text_of(now, "release"),
           text_of(now, "socket"), seconds_figure(number_of(now, "uptime_seconds")).text);
    printf("Back end     %s\n", text_of(now, "device"));
    printf("Storage      %s, %s%s\n", count_of(now, "io_uring") ? "io_uring" : "no io_uring",
           count_of(now, "direct_io") ? "direct I/O" : "no direct I/O",
           count_of(now, "storage_failing") ? "; FAILING: see the daemon's log" : "");
    printf("Free disk    %s\n", bytes_figure(count_of(now, "disk_free_bytes")).text);
    print_trouble(now, "storage_trouble");
}

static void print_connections(const json_t *now) {
    printf("Connections  %" PRIu64 ", with this one\n", count_of(now, "connections"));
}

static void print_gauges(const json_t *now) {
    print_gauge(now, "Cache", "cache_used_bytes", "cache_bytes", "cache_rows");
    print_gauge(now, "RAM tier", "host_used_bytes", "host_bytes", "host_rows");
    print_gauge(now, "Write buffer", "write_buffer_bytes", "write_buffer_limit_bytes", NULL);
    print_gauge(now, "Requests", "request_bytes", "request_limit_bytes", NULL);
}

enum unit { EVENTS, BYTES, SECONDS, HIT_RATE };

struct flow {
    const char *label;
    const char *name;
    enum unit unit;
    const char *misses;
};

/* These are the model's if one is named. */
static const struct flow own_flows[] = {
    {"hit rate", "hits", HIT_RATE, "misses"},
    {"RAM tier hit rate", "host_hits", HIT_RATE, "host_misses"},
    {"steps", "steps", EVENTS, NULL},
    {"lookups", "lookups", EVENTS, NULL},
    {"requests", "requests", EVENTS, NULL},
    {"refusals", "refusals", EVENTS, NULL},
    {"commits", "commits", EVENTS, NULL},
    {"failed commits", "failed_commits", EVENTS, NULL},
    {"failed compactions", "failed_compactions", EVENTS, NULL},
    {"rows prefetched", "prefetched_rows", EVENTS, NULL},
    {"evictions", "evictions", EVENTS, NULL},
    {"rows read", "rows_read", EVENTS, NULL},
    {"rows written", "rows_written", EVENTS, NULL},
    {"rows admitted", "rows_admitted", EVENTS, NULL},
    {"rows expired", "rows_expired", EVENTS, NULL},
    {"rows deleted", "rows_deleted", EVENTS, NULL},
    {"waiting for reads", "fill_seconds", SECONDS, NULL},
    {0},
};

/* These are always the whole daemon's. */
static const struct flow shared_flows[] = {
    {"waiting for writes", "back_pressure_seconds", SECONDS, NULL},
    {"disk read", "disk_read_bytes", BYTES, NULL},
    {"disk written", "disk_written_bytes", BYTES, NULL},
    {0},
};

/* Since `before`, as a rate; with NULL, the total since the daemon started. */
static struct figure flow_figure(const struct flow *flow, const json_t *now, const json_t *before) {
    double change = number_of(now, flow->name) - number_of(before, flow->name);
    double seconds = number_of(now, "uptime_seconds") - number_of(before, "uptime_seconds");
    if (flow->unit == HIT_RATE) {
        double all = change + number_of(now, flow->misses) - number_of(before, flow->misses);
        return all > 0 && change >= 0 ? percent_figure(change / all) : (struct figure){"-"};
    }
    if (change < 0 || (before && seconds <= 0)) /* the model was made anew */
        return (struct figure){"-"};
    if (flow->unit == SECONDS)
        return before ? percent_figure(change / seconds) : seconds_figure(change);
    uint64_t amount = (uint64_t)((before ? change / seconds : change) + 0.5);
    struct figure figure = flow->unit == BYTES ? bytes_figure(amount) : count_figure(amount);
    if (before)
        memcpy(strchr(figure.text, '\0'), "/s", sizeof "/s");
    return figure;
}

static void print_heading(const json_t *before) {
    printf("\n%36s%s\n", "SINCE START", before ? "             NOW" : "");
}

static void print_flows(const struct flow *flows, const json_t *now, const json_t *before) {
    for (const struct flow *flow = flows; flow->name; flow++) {
        if (!json_object_get(now, flow->name) ||
            (strcmp(flow->name, "host_hits") == 0 && !count_of(now, "host_bytes")))
            continue;
        printf("%-20s%16s", flow->label, flow_figure(flow, now, NULL).text);
        if (before)
            printf("%16s", flow_figure(flow, now, before).text);
        putchar('\n');
    }
}

static void show_daemon(const json_t *now, const json_t *before) {
    print_daemon(now);
    printf("Models       %" PRIu64 " open\n", count_of(now, "models"));
    print_connections(now);
    print_gauges(now);
    print_heading(before);
    print_flows(own_flows, now, before);
    print_flows(shared_flows, now, before);
}

static void show_model(const json_t *now, const json_t *before) {
    print_model(now);
    print_connections(now);
    print_heading(before);
    print_flows(own_flows, now, before);
    puts("\nThe whole daemon, over all models:");
    print_daemon(now);
    print_gauges(now);
    print_heading(before);
    print_flows(shared_flows, now, before);
}

static void show(const struct run *run, json_t *now, const json_t *before, bool watching) {
    if (run->json) {
        print_json(json_incref(now), JSON_DIGITS);
        return;
    }
    if (watching && isatty(STDOUT_FILENO))
        fputs("\033[H\033[J", stdout);
    else if (before)
        putchar('\n');
    if (*text_of(now, "model"))
        show_model(now, before);
    else
        show_daemon(now, before);
}

/* Gives whether to go on. */
static bool rest(double seconds) {
    uint64_t start = monotonic_ns();
    while (!caught_signal()) {
        double left_ms = seconds * 1e3 - (double)(monotonic_ns() - start) / 1e6;
        if (left_ms <= 0)
            return true;
        poll(NULL, 0, left_ms < NAP_MS ? (int)left_ms + 1 : NAP_MS);
    }
    return false;
}

embc_status command_status(struct run *run, embc_error *error) {
    const struct arguments *arguments = &run->arguments;
    const char *const *given = arguments->given;
    bool watching = given[OPTION_WATCH] || given[OPTION_INTERVAL] || given[OPTION_COUNT];
    TRY(run_connect(run, given[OPTION_MODEL] ? REACH_MODEL : REACH_DAEMON, error));
    json_t *before = NULL, *now;
    embc_status status;
    for (uint64_t looks = 1; !(status = fetch(run, &now, error)); looks++) {
        show(run, now, before, watching);
        json_decref(before);
        before = now;
        if (!watching || looks == arguments->count || fflush(stdout) || !rest(arguments->interval))
            break;
    }
    json_decref(before);
    return status;
}
