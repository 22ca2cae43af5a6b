#include "client/lib/history.h"

#include "client/lib/client.h"

#include <stdlib.h>

embc_status request_reply(embc_client *client, struct request *request, struct reply *reply,
                          embc_error *error) {
    if (!client)
        return FAIL(error, EMBC_INVALID, "the client is NULL");
    struct call call = {0};
    embc_status status = call_run(client, &call, request, error);
    if (!status) {
        *reply = call.reply;
        call.reply = (struct reply){0};
    }
    call_end(client, &call);
    return status;
}

embc_status history_fetch(embc_client *client, uint64_t scan, const char *snapshot,
                          struct reply *reply, embc_error *error) {
    struct request request = {.type = MESSAGE_HISTORY, .history.scan = scan};
    if (snapshot)
        TRY(name_copy("snapshot", snapshot, request.history.snapshot, error));
    return request_reply(client, &request, reply, error);
}

embc_status embc_position(embc_client *client, embc_link *link, embc_error *error) {
    struct reply reply;
    TRY(history_fetch(client, 0, NULL, &reply, error));
    struct position position = lineage_position(&reply.history.lineage);
    *link = (embc_link){.source = reply.history.lineage.source,
                        .history = position.history,
                        .sequence = position.sequence,
                        .step_count = reply.history.step_count,
                        .changed = reply.history.moved};
    reply_clear(&reply);
    return EMBC_OK;
}

embc_status embc_imported(embc_client *client, embc_link **links, size_t *count,
                          embc_error *error) {
    struct reply reply;
    TRY(history_fetch(client, 0, NULL, &reply, error));
    const struct import_marks *marks = &reply.history.marks;
    *count = 0;
    *links = calloc(marks->count + 1, sizeof **links);
    for (uint32_t i = 0; *links && i < marks->count; i++) {
        const struct import_mark *mark = &marks->items[i];
        if (mark->source && !mark->table)
            (*links)[(*count)++] = (embc_link){.source = mark->source,
                                               .history = mark->position.history,
                                               .sequence = mark->position.sequence,
                                               .step_count = mark->step};
    }
    reply_clear(&reply);
    return *links ? EMBC_OK : FAIL_NO_MEMORY(error, "a list");
}
