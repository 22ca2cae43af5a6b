#include "client/files/progress.h"

#include "client/lib/client.h"
#include "protocol/base/util.h"

embc_status watch_advance(struct watch *watch, uint64_t rows, embc_error *error) {
    watch->progress.rows += rows;
    watch->progress.total_rows = max_u64(watch->progress.total_rows, watch->progress.rows);
    if (watch->callback && watch->callback(&watch->progress, watch->context))
        return watch_stop(watch, error);
    return watch->client ? channel_check_interrupt(watch->client, error) : EMBC_OK;
}

embc_status watch_stop(struct watch *watch, embc_error *error) {
    static const embc_error cause = {EMBC_INTERRUPTED, "a call was interrupted"};
    if (watch->client && !client_lock(watch->client, NULL)) {
        channel_kill_locked(watch->client, &cause);
        client_unlock(watch->client);
    }
    return FAIL(error, EMBC_INTERRUPTED, "%s", cause.message);
}
