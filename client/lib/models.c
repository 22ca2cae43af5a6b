/* Requests about a whole model or the daemon: commits, snapshots, lists and stats. */
#include "client/lib/client.h"
#include "protocol/validate.h"

#include <stdlib.h>
#include <string.h>

embc_status name_copy(const char *what, const char *name, char copy[EMBC_MAX_NAME + 1],
                      embc_error *error) {
    TRY(validate_name(what, name ? name : "", error));
    *stpncpy(copy, name ? name : "", EMBC_MAX_NAME) = '\0';
    return EMBC_OK;
}

embc_status request_handle(embc_client *client, struct request *request, uint64_t *handle,
                           embc_error *error) {
    struct call call = {0};
    embc_status status = call_run(client, &call, request, error);
    if (!status && handle)
        *handle =
            request->type == MESSAGE_DESCRIBE ? call.reply.tables.step_count : call.reply.handle;
    call_end(client, &call);
    return status;
}

struct list {
    const void *items;
    size_t count;
    size_t item_bytes;
};

#define LIST_OF(member) ((struct list){(member).items, (member).count, sizeof *(member).items})

static struct list list_in(const struct reply *reply) {
    switch (reply->type) {
    case MESSAGE_STATS:
        return LIST_OF(reply->stats);
    case MESSAGE_LIST_SNAPSHOTS:
        return LIST_OF(reply->snapshots);
    case MESSAGE_LIST_MODELS:
        return LIST_OF(reply->models);
    case MESSAGE_ADVISE:
        return LIST_OF(reply->advice);
    case MESSAGE_LIST_CLIENTS:
        return LIST_OF(reply->clients);
    case MESSAGE_USAGE:
        return LIST_OF(reply->usage);
    default:
        return LIST_OF(reply->tables);
    }
}

embc_status request_list(embc_client *client, struct request *request, void **items, size_t *count,
                         embc_error *error) {
    *items = NULL;
    *count = 0;
    struct call call = {0};
    embc_status status = call_run(client, &call, request, error);
    if (!status) {
        struct list list = list_in(&call.reply);
        if (!(*items = calloc(list.count + 1, list.item_bytes)))
            status = FAIL_NO_MEMORY(error, "a list");
        else if ((*count = list.count))
            memcpy(*items, list.items, list.count * list.item_bytes);
    }
    call_end(client, &call);
    return status;
}

static embc_status request_snapshot(embc_client *client, enum message_type type, const char *name,
                                    bool replace, uint64_t *step_count, embc_error *error) {
    struct request request = {.type = type, .snapshot.replace = replace};
    TRY(name_copy("snapshot", name, request.snapshot.name, error));
    return request_handle(client, &request, step_count, error);
}

embc_status embc_step_count(embc_client *client, uint64_t *step_count, embc_error *error) {
    struct request request = {.type = MESSAGE_DESCRIBE, .table.id = NO_TABLES};
    return request_handle(client, &request, step_count, error);
}

embc_status embc_commit(embc_client *client, uint64_t *step_count, embc_error *error) {
    return request_handle(client, &(struct request){.type = MESSAGE_COMMIT}, step_count, error);
}

embc_status embc_compact(embc_client *client, uint64_t *step_count, embc_error *error) {
    return request_handle(client, &(struct request){.type = MESSAGE_COMPACT}, step_count, error);
}

embc_status embc_snapshot(embc_client *client, const char *name, bool replace, uint64_t *step_count,
                          embc_error *error) {
    return request_snapshot(client, MESSAGE_SNAPSHOT, name, replace, step_count, error);
}

embc_status embc_restore(embc_client *client, const char *name, uint64_t *step_count,
                         embc_error *error) {
    return request_snapshot(client, MESSAGE_RESTORE, name, false, step_count, error);
}

embc_status embc_delete_snapshot(embc_client *client, const char *name, embc_error *error) {
    return request_snapshot(client, MESSAGE_DELETE_SNAPSHOT, name, false, NULL, error);
}

embc_status embc_snapshots(embc_client *client, embc_snapshot_info **snapshots, size_t *count,
                           embc_error *error) {
    struct request request = {.type = MESSAGE_LIST_SNAPSHOTS};
    return request_list(client, &request, (void **)snapshots, count, error);
}

embc_status embc_models(embc_client *client, embc_model_info **models, size_t *count,
                        embc_error *error) {
    struct request request = {.type = MESSAGE_LIST_MODELS};
    return request_list(client, &request, (void **)models, count, error);
}

embc_status embc_fork(embc_client *client, const char *name, const char *snapshot,
                      embc_error *error) {
    struct request request = {.type = MESSAGE_FORK};
    TRY(name_copy("model", name, request.hello.model, error));
    TRY(name_copy("snapshot", snapshot, request.hello.snapshot, error));
    return request_handle(client, &request, NULL, error);
}

embc_status embc_drop_model(embc_client *client, embc_error *error) {
    return request_handle(client, &(struct request){.type = MESSAGE_DROP_MODEL}, NULL, error);
}

embc_status embc_verify(embc_client *client, uint64_t *bytes_checked, embc_error *error) {
    return request_handle(client, &(struct request){.type = MESSAGE_VERIFY}, bytes_checked, error);
}

embc_status embc_stats(embc_client *client, embc_stat **stats, size_t *count, embc_error *error) {
    struct request request = {.type = MESSAGE_STATS};
    return request_list(client, &request, (void **)stats, count, error);
}

embc_status embc_advise(embc_client *client, embc_advice **points, size_t *count,
                        embc_error *error) {
    struct request request = {.type = MESSAGE_ADVISE};
    return request_list(client, &request, (void **)points, count, error);
}

/* A running daemon can be older than the library, and then takes a newer request for a bad frame.
 */
static embc_status explain_unknown(embc_client *client, embc_status status, embc_error *error) {
    if (status != EMBC_PROTOCOL || !embc_alive(client))
        return status;
    return FAIL(error, EMBC_VERSION,
                "the running daemon is too old for this request; upgrade it, and restart it");
}

embc_status embc_create_model(embc_client *client, const char *name, uint32_t owner_uid,
                              embc_error *error) {
    struct request request = {.type = MESSAGE_CREATE_MODEL, .hello.owner_uid = owner_uid};
    TRY(name_copy("model", name, request.hello.model, error));
    return explain_unknown(client, request_handle(client, &request, NULL, error), error);
}

embc_status embc_usage(embc_client *client, embc_usage_info **usage, size_t *count,
                       embc_error *error) {
    struct request request = {.type = MESSAGE_USAGE};
    embc_status status = request_list(client, &request, (void **)usage, count, error);
    return explain_unknown(client, status, error);
}

embc_status embc_clients(embc_client *client, embc_client_info **clients, size_t *count,
                         embc_error *error) {
    struct request request = {.type = MESSAGE_LIST_CLIENTS};
    embc_status status = request_list(client, &request, (void **)clients, count, error);
    return explain_unknown(client, status, error);
}

embc_status embc_end_client(embc_client *client, uint64_t id, embc_error *error) {
    struct request request = {.type = MESSAGE_END_CLIENT, .handle = id};
    return explain_unknown(client, request_handle(client, &request, NULL, error), error);
}
