/* advise. */
#include "client/embctl/commands.h"

#include <stdlib.h>
#include <string.h>

enum { LABEL_COLUMNS = 38, MIN_BAR_COLUMNS = 10, MAX_BAR_COLUMNS = 50 };

static embc_status cache_bytes(embc_client *client, uint64_t *bytes, embc_error *error) {
    embc_stat *stats;
    size_t count;
    TRY(embc_stats(client, &stats, &count, error));
    *bytes = 0;
    for (size_t i = 0; i < count; i++)
        if (strcmp(stats[i].name, "cache_bytes") == 0)
            *bytes = stats[i].count;
    free(stats);
    return EMBC_OK;
}

static void draw(const embc_advice *points, size_t count, uint64_t present_bytes) {
    const embc_advice *present = NULL;
    for (size_t i = 0; i < count; i++)
        if (points[i].cache_bytes == present_bytes)
            present = &points[i];
    int bar = terminal_columns(stdout) - LABEL_COLUMNS;
    bar = bar < MIN_BAR_COLUMNS ? MIN_BAR_COLUMNS : bar > MAX_BAR_COLUMNS ? MAX_BAR_COLUMNS : bar;
    printf("CACHE.SIZE  HIT RATE %-*s100%%  MISSES\n", bar - 2, "0%");
    for (const embc_advice *point = points; point < points + count; point++) {
        printf("%10s  %8s ", bytes_figure(point->cache_bytes).text,
               percent_figure(point->hit_rate).text);
        put_bar(stdout, point->hit_rate, bar);
        if (point == present)
            printf("  as now");
        else if (present && present->hit_rate < 0.9995)
            printf("  %+5.0f%%", 100 * ((1 - point->hit_rate) / (1 - present->hit_rate) - 1));
        putchar('\n');
    }
}

embc_status command_advise(struct run *run, embc_error *error) {
    embc_advice *points;
    size_t count;
    uint64_t present_bytes;
    TRY(run_connect(run, REACH_DAEMON, error));
    TRY(cache_bytes(run->client, &present_bytes, error));
    TRY(embc_advise(run->client, &points, &count, error));
    if (run->json) {
        json_t *list = json_array();
        for (size_t i = 0; i < count; i++)
            json_array_append_new(list, json_pack("{sI sf}", "cache_bytes",
                                                  integer(points[i].cache_bytes), "hit_rate",
                                                  points[i].hit_rate));
        print_json(json_pack("{sI so}", "cache_bytes", integer(present_bytes), "curve", list), 6);
    } else if (count) {
        draw(points, count, present_bytes);
    } else {
        puts("There is no advice yet: too few rows were looked up at this cache.size.");
    }
    free(points);
    return EMBC_OK;
}
