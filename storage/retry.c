#include "storage/retry.h"

#include "protocol/base/log.h"
#include "protocol/base/util.h"

#define FIRST_PAUSE_NS UINT64_C(10000000)
#define LONGEST_PAUSE_NS UINT64_C(1000000000)

bool retry_note(struct retry *retry, const char *model, const char *work,
                const embc_error *outcome) {
    bool news = retry->error.status != outcome->status;
    retry->error = *outcome;
    if (outcome->status == EMBC_OK) {
        retry->pause_ns = retry->retry_ns = 0;
        if (news && model)
            log_line(LEVEL_INFO, "model \"%s\": %s works again", model, work);
        return news;
    }
    bool first = news;
    news |= ++retry->count == retry->sure_at;
    retry->pause_ns = min_u64(max_u64(2 * retry->pause_ns, FIRST_PAUSE_NS), LONGEST_PAUSE_NS);
    retry->retry_ns = monotonic_ns() + retry->pause_ns;
    if (first && model)
        log_line(LEVEL_ERROR, "model \"%s\": %s failed, and will be tried again: %s", model, work,
                 outcome->message);
    return news;
}

/* An attempt that is under way may fail of a fault that has cleared since, so it takes two. */
void retry_at_once(struct retry *retry) {
    retry->sure_at = retry->count + 2;
    retry->pause_ns = retry->retry_ns = 0;
}

bool retry_is_failing(const struct retry *retry) {
    return retry->error.status != EMBC_OK && retry->count >= retry->sure_at;
}

bool retry_is_due(const struct retry *retry, uint64_t *until_ns) {
    if (!retry->retry_ns || retry->retry_ns <= monotonic_ns())
        return true;
    *until_ns = min_u64(*until_ns, retry->retry_ns);
    return false;
}
