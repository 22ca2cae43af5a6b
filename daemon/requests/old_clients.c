#include "daemon/requests/old_clients.h"

#include "daemon/model/catalog.h"

#include <string.h>

static bool is_old(const struct job *job) {
    return job->connection->version == 1;
}

bool client_can_describe(const struct job *job, const struct table_info *table) {
    return !is_old(job) || table->spec.optimizer <= EMBC_SPARSE_ADAM;
}

struct table_info described_for_client(const struct job *job, const struct table_info *table) {
    struct table_info described = *table;
    size_t options = offsetof(struct table_spec, admit_after);
    size_t state = offsetof(struct table_info, waiting);
    if (is_old(job)) {
        memset((char *)&described.spec + options, 0, sizeof described.spec - options);
        memset((char *)&described + state, 0, sizeof described - state);
    }
    return described;
}

embc_status check_client_can_copy(struct job *job, const struct table_info *table) {
    if (!is_old(job) || fits_format_1(&table->spec))
        return EMBC_OK;
    return FAIL(&job->error, EMBC_VERSION,
                "table \"%s\" has an optimizer or options that this client's library does not "
                "know, so it cannot copy its rows; upgrade the library",
                table->name);
}
