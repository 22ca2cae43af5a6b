#include "client/embctl/meter.h"

#include "client/embctl/terminal.h"
#include "protocol/base/util.h"

#include <unistd.h>

#define TERMINAL_PERIOD_NS UINT64_C(100000000)
#define LOG_PERIOD_NS UINT64_C(5000000000)

enum { TEXT_COLUMNS = 62, MAX_BAR_COLUMNS = 40 };

void meter_start(struct meter *meter, const char *label) {
    *meter = (struct meter){.enabled = meter->enabled,
                            .drawn = meter->drawn,
                            .label = label,
                            .started_ns = monotonic_ns()};
}

void meter_update(struct meter *meter, const embc_progress *progress) {
    static const char *const labels[] = {"exporting", "checking", "importing"};
    if (meter->label != labels[progress->phase])
        meter_start(meter, labels[progress->phase]);
    if (progress->rows == progress->total_rows && progress->rows != meter->done)
        meter->drawn_ns = 0;
    meter->done = progress->rows;
    meter->total = progress->total_rows;
    meter_tick(meter);
}

static void draw_share(const struct meter *meter, double seconds, int columns) {
    double share = (double)meter->done / (double)meter->total;
    int bar = columns - TEXT_COLUMNS;
    fprintf(stderr, " %3d%%", (int)(100 * share));
    if (bar < 0)
        return;
    put_bar(stderr, share, bar < MAX_BAR_COLUMNS ? bar : MAX_BAR_COLUMNS);
    fprintf(stderr, " %s rows", count_figure(meter->done).text);
    if (seconds > 1 && share > 0 && share < 1)
        fprintf(stderr, ", %s left", seconds_figure(seconds / share - seconds).text);
}

void meter_tick(struct meter *meter) {
    if (!meter->enabled || !meter->label)
        return;
    bool terminal = isatty(STDERR_FILENO);
    uint64_t now = monotonic_ns();
    if (meter->drawn_ns && now - meter->drawn_ns < (terminal ? TERMINAL_PERIOD_NS : LOG_PERIOD_NS))
        return;
    double seconds = (double)(now - meter->started_ns) / 1e9;
    fprintf(stderr, terminal ? "\r%s" : "%s", meter->label);
    if (meter->total)
        draw_share(meter, seconds, terminal_columns(stderr));
    else
        fprintf(stderr, " %c %s", "|/-\\"[(uint64_t)(seconds * 8) % 4],
                seconds_figure(seconds).text);
    fputs(terminal ? "\033[K" : "\n", stderr);
    fflush(stderr);
    meter->drawn = terminal;
    meter->drawn_ns = now;
}

void meter_stop(struct meter *meter) {
    if (meter->drawn) {
        fputs("\r\033[K", stderr);
        fflush(stderr);
    }
    *meter = (struct meter){.enabled = meter->enabled};
}
