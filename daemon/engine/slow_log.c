#include "daemon/engine/slow_log.h"

#include "daemon/engine/state.h"
#include "protocol/base/log.h"

#include <inttypes.h>
#include <stdio.h>

void log_if_slow(const struct job *job) {
    uint64_t limit_ms = job->engine->slow_request_ms, total_ns = monotonic_ns() - job->began_ns;
    if (!limit_ms || total_ns / 1000000 < limit_ms || job->request.type == MESSAGE_HOLD)
        return;
    char stages[STAGE_COUNT * 48] = "";
    size_t length = 0;
    uint64_t other_ns = total_ns;
    for (enum stage stage = 0; stage < STAGE_COUNT; stage++) {
        if (job->stage_ns[stage])
            length += (size_t)snprintf(stages + length, sizeof stages - length, "%s %.1f, ",
                                       stage_names[stage], (double)job->stage_ns[stage] / 1e6);
        other_ns -= min_u64(other_ns, job->stage_ns[stage]);
    }
    log_line(LEVEL_WARNING,
             "slow %s of model \"%s\" for client %" PRIu64 " (process %u): %.1f ms; %sother %.1f",
             job->kind->name, job->served ? job->served->model.name : "", job->connection->id,
             job->connection->caller.pid, (double)total_ns / 1e6, stages, (double)other_ns / 1e6);
}
